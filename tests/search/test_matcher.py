"""`Index.match`, `cbir match` and `--crop`."""

import csv
import io
import json
import shutil

import pytest
from PIL import ExifTags, Image, ImageOps

import cbir
from cbir.errors import CbirError, UsageError
from cbir.matching.keypoints import vocabulary
from cbir.store import keypoint_reader, posting_files
from tests import edits
from tests.data import require_dataset
from tests.edits import encode_jpeg, generate_textured_photo, save_image


@pytest.fixture(scope="module")
def index(keypoint_collection):
    return cbir.Index(keypoint_collection[1])


def test_each_query_gets_its_source_or_one_empty_row(index):
    mirrored = ImageOps.mirror(generate_textured_photo(3))
    rows = index.match([mirrored, generate_textured_photo(500)]).to_pylist()
    assert [(row["query"], row["rank"], row["path"], row["label"]) for row in rows] == [
        ("0", 1, "b/003.jpg", "b"),
        ("1", None, None, None),
    ]
    assert (rows[0]["mirrored"], rows[0]["match_box"]) == (
        True,
        pytest.approx([0, 0, 320, 240], abs=1),
    )
    assert set(rows[1].values()) == {"1", None}
    assert index.match([]).schema.names == list(rows[0])


def test_k_and_where_select_among_copies(index):
    query = generate_textured_photo(0)
    rows = index.match(query).to_pylist()
    assert [row["path"] for row in rows] == ["a/000.jpg", "crops/000.jpg"]
    assert rows[0]["inliers"] > rows[1]["inliers"]
    assert index.match(query, 1).to_pylist() == rows[:1]
    assert index.match(query, 1, where="label = crops")["path"].to_pylist() == ["crops/000.jpg"]
    assert index.match(query, where=["label = b"])["path"].to_pylist() == [None]


def test_image_without_texture_finds_its_plain_copy(index):
    queries = [encode_jpeg(Image.new("RGB", (90, 60), colour)) for colour in ("teal", "olive")]
    assert index.match(queries)["path"].to_pylist() == ["flat/teal.png", None]


def test_originals_are_not_needed(keypoint_collection, tmp_path):
    source = shutil.copytree(keypoint_collection[0] / "b", tmp_path / "photos")
    cbir.build(source, tmp_path / "index", keypoints=True, workers=2)
    shutil.rmtree(source)
    assert cbir.Index(tmp_path / "index").match(generate_textured_photo(5))["path"].to_pylist() == [
        "005.jpg"
    ]


def test_reading_only_the_probed_words_gives_the_same_rows(
    keypoint_collection, tmp_path, monkeypatch, inline_tasks
):
    monkeypatch.setattr(vocabulary, "POSTINGS_PER_WORD", 1)
    monkeypatch.setattr(vocabulary, "choose_cluster_count", lambda _: 2)
    monkeypatch.setattr(posting_files, "WORDS_PER_ROW_GROUP", 1)
    cbir.build(keypoint_collection[0], tmp_path / "index", keypoints=True)
    query = edits.add_logo(generate_textured_photo(0))
    expected = cbir.Index(tmp_path / "index").match(query)
    monkeypatch.setattr(keypoint_reader, "MAX_WHOLE_CLUSTER_BYTES", 0)
    monkeypatch.delattr(posting_files, "read_cluster")
    assert cbir.Index(tmp_path / "index").match(query) == expected
    assert expected["path"][0].as_py() == "a/000.jpg"


def test_index_without_keypoints_names_the_flag(small_collection, cli, tmp_path):
    source, index = small_collection
    for arguments in (
        ["match", index, source / "a/000.jpg"],
        ["batch", index, source, tmp_path / "out", "--match"],
        ["duplicates", index, tmp_path / "out", "--edited"],
    ):
        result = cli(*arguments)
        assert (result.exit_code, "--keypoints" in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()


def test_command_prints_boxes_and_reports_no_match(keypoint_collection, cli, tmp_path):
    source, index = keypoint_collection
    absent = save_image(generate_textured_photo(500), tmp_path / "absent.jpg")
    result = cli("match", index, absent)
    assert (result.exit_code, result.stdout, result.stderr) == (0, "", f"No match for {absent}.\n")
    assert cli("match", index, absent, "--format", "json").rows[0]["path"] is None
    assert "  0,0,320,240  0,0,320,240" in cli("match", index, source / "b/001.jpg").stdout
    output = cli("match", index, source / "b/001.jpg", absent, "--format", "csv").stdout
    first, second = csv.DictReader(io.StringIO(output))
    assert (json.loads(first["match_box"]), second["path"]) == ([0, 0, 320, 240], "")


def test_crop_selects_a_region_of_the_upright_image(index, tmp_path):
    collage = Image.new("RGB", (2560, 960))
    for position, seed in enumerate((5, 7)):
        collage.paste(ImageOps.scale(generate_textured_photo(seed), 4), (1280 * position, 0))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    collage.rotate(90, expand=True).save(path := tmp_path / "collage.jpg", exif=exif)
    assert sorted(index.match(path)["path"].to_pylist()) == ["b/005.jpg", "b/007.jpg"]
    (row,) = index.match(path, crop=(1280, 0, 2560, 960)).to_pylist()
    assert (row["path"], row["query_box"]) == (
        "b/007.jpg",
        pytest.approx([1280, 0, 2560, 960], abs=6),
    )
    assert index.search(path, 1, crop="0, 0, 1280, 960")["path"].to_pylist() == ["b/005.jpg"]


def test_cropped_search_equals_a_search_for_the_cropped_image(keypoint_collection, cli, tmp_path):
    edits.paste_into_page(generate_textured_photo(9)).save(page := tmp_path / "page.png")
    generate_textured_photo(9).save(photo := tmp_path / "photo.png")
    crop, flags = ",".join(map(str, edits.INSET_BOX)), ["-k", 1, "--format", "json"]
    (hit,) = cli("search", keypoint_collection[1], page, "--crop", crop, *flags).rows
    (expected,) = cli("search", keypoint_collection[1], photo, *flags).rows
    assert (hit["path"], hit["distance"]) == (
        "b/009.jpg",
        pytest.approx(expected["distance"], abs=0.1),
    )


@pytest.mark.parametrize(
    ("crop", "message"),
    [
        ("1,2,3", "give LEFT,TOP,RIGHT,BOTTOM in pixels"),
        ("a,b,c,d", "give LEFT,TOP,RIGHT,BOTTOM in pixels"),
        ("0,0,nan,inf", "give LEFT,TOP,RIGHT,BOTTOM in pixels"),
        (5, "give LEFT,TOP,RIGHT,BOTTOM in pixels"),
        ("0.1,0.1,0.9,0.9", "not fractions"),
        ((50, 0, 50, 90), "LEFT < RIGHT"),
        ((-1, 0, 50, 90), "0 ≤ LEFT"),
        ((0, 0, 321, 240), "has 320 × 240 pixels"),
    ],
)
def test_invalid_crop_is_a_usage_error(index, crop, message):
    for method in (index.match, index.search):
        with pytest.raises(UsageError, match=message):
            method(generate_textured_photo(0), crop=crop)


def test_unreadable_query_is_named(index, tmp_path):
    (tmp_path / "text.jpg").write_text("text")
    with pytest.raises(CbirError, match=r"cannot read .*text\.jpg"):
        index.match(tmp_path / "text.jpg")


def test_phone_photos_find_their_book_covers(tmp_path):
    covers = require_dataset("covers")
    cbir.build(
        covers / "reference", tmp_path / "index", keypoints=True, features="moments", workers=2
    )
    queries = sorted((covers / "query").iterdir())
    paths = cbir.Index(tmp_path / "index").match(queries, 1)["path"].to_pylist()
    assert sum(path == query.name for path, query in zip(paths, queries, strict=True)) >= 95
