"""The distributions on the info page, for a collection whose counts are known."""

import pyarrow as pa
from PIL import ExifTags, Image

import cbir
from cbir.report import collection
from tests.photos import generate_photo


def test_distributions_count_the_live_images(inline_tasks, tmp_path):
    source = tmp_path / "photos"
    for seed, (path, size, date) in enumerate(
        [
            ("cats/0.jpg", (120, 90), "2019:12:31 23:59:59"),
            ("cats/1.jpg", (120, 90), "2021:01:01 00:00:00"),
            ("dogs/2.bmp", (400, 250), None),
            ("3.bmp", (120, 90), None),
            ("removed/4.png", (10, 10), None),
        ]
    ):
        exif = Image.Exif()
        if date:
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = date
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_photo(seed, size)).save(source / path, exif=exif)
    cbir.build(source, tmp_path / "index")
    (source / "removed/4.png").unlink()
    cbir.build(source, tmp_path / "index")

    distributions = collection.describe_collection(cbir.Index(tmp_path / "index").snapshot)
    assert {each.title: each.bars + each.remainders for each in distributions} == {
        "Labels": [("cats", 2), ("dogs", 1), ("no label", 1)],
        "Width × height": [("120 × 90", 3), ("400 × 250", 1)],
        "Megapixels": [
            ("0.01 MP to 0.05 MP", 3),
            ("0.05 MP to 0.1 MP", 0),
            ("0.1 MP to 0.5 MP", 1),
        ],
        "File sizes": [
            ("1 kB to 3 kB", 1),
            ("3 kB to 10 kB", 1),
            ("10 kB to 30 kB", 0),
            ("30 kB to 100 kB", 1),
            ("100 kB to 300 kB", 0),
            ("300 kB to 1 MB", 1),
        ],
        "Formats": [("BMP", 2), ("JPEG", 2)],
        "Dates taken": [("2019-12", 1), ("2021-01", 1), ("no date", 2)],
    }


def test_many_months_are_grouped_by_year():
    months = collection.ValueCounter()
    months.add_values(pa.array(range(2020 * 12 + 2, 2022 * 12 + 1)))
    distribution = collection.list_periods(months)
    assert distribution.bars == [("2020", 10), ("2021", 12), ("2022", 1)]
    assert distribution.summary == "2020-03 to 2022-01"


def test_counter_forgets_rare_values_and_says_so(monkeypatch):
    monkeypatch.setattr(collection, "MAX_TRACKED_VALUE_COUNT", 40)
    counter = collection.ValueCounter()
    for start in range(0, 300, 30):
        counter.add_values(pa.array(["common"] * 5 + list(map(str, range(start, start + 30)))))
        assert len(counter.counts) <= 40
    distribution = counter.list_most_common("Labels")
    assert distribution.bars[0] == ("common", 50)
    assert sum(count for _, count in distribution.bars + distribution.remainders) == 350
    assert "lower bounds" in distribution.summary
