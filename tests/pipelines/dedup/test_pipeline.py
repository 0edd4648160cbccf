import json
import os
import runpy
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import cbir
from cbir.pipelines.dedup import groups, self_join
from tests.data import DATASETS_DIRECTORY, REPOSITORY_ROOT, require_dataset
from tests.photos import generate_photo, write_photo, write_photos


def resave_image(source, target, scale=1, **options):
    target.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(source) as image:
        image.resize((int(image.width * scale), int(image.height * scale))).save(target, **options)
    return target


def read_groups(output):
    """Map each keeper to its copies."""
    rows = pq.read_table(output).to_pylist()
    keepers = {row["group"]: row["path"] for row in rows if row["keep"]}
    assert len(keepers) == sum(row["keep"] for row in rows)
    copies_by_keeper = {path: [] for path in keepers.values()}
    for row in rows:
        if not row["keep"]:
            copies_by_keeper[keepers[row["group"]]].append(row["path"])
    return copies_by_keeper


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    """Forty photos, some with copies, as (source, index)."""
    root = tmp_path_factory.mktemp("album")
    source = root / "photos"
    files = write_photos(source, 40)
    Image.fromarray(generate_photo(0, (320, 240))).save(files[0], quality=90)
    shutil.copy(files[0], source / "a" / "<b>same.jpg")
    resave_image(files[0], source / "b" / "small.jpg", 0.5, quality=90)
    os.utime(resave_image(files[1], source / "b" / "older.png"), (1, 1))
    shutil.copy(files[2], source / "c" / "twin.jpg")
    os.utime(shutil.copy(files[3], root / "outside.jpg"), (1, 1))
    (source / "link.jpg").symlink_to(root / "outside.jpg")
    cbir.build(source, root / "index")
    return source, root / "index"


EXPECTED_GROUPS = {
    "a/000.jpg": ["a/<b>same.jpg", "b/small.jpg"],
    "b/001.jpg": ["b/older.png"],
    "c/002.jpg": ["c/twin.jpg"],
    "a/003.jpg": ["link.jpg"],
}


def test_groups_do_not_depend_on_the_task_count(album, cli, tmp_path, monkeypatch):
    (source, index), output, page = album, tmp_path / "out", tmp_path / "page.html"
    (summary,) = cli("duplicates", index, output, "--html", page, "--format", "json").rows
    assert read_groups(output) == EXPECTED_GROUPS
    table = pq.read_table(output)
    identical = table.filter(table["identical"])["path"].to_pylist()
    assert sorted(identical) == ["a/<b>same.jpg", "c/twin.jpg", "link.jpg"]
    assert {row["path"]: (row["label"], row["relation"]) for row in table.to_pylist()}.items() >= {
        "a/000.jpg": ("a", "keeper"),
        "b/small.jpg": ("b", "copy"),
        "link.jpg": (None, "identical"),
    }.items()
    savings = table["saving"].to_pylist()
    assert savings == sorted(savings, reverse=True)
    assert table["group"].unique().to_pylist() == [1, 2, 3, 4]
    saving = sum(
        (source / path).stat().st_size for copies in EXPECTED_GROUPS.values() for path in copies
    )
    assert (summary["groups"], summary["copies"], summary["saving"]) == (4, 5, saving)
    assert "&lt;b&gt;same.jpg" in page.read_text()

    monkeypatch.setattr(self_join, "IMAGES_PER_TASK", 12)
    monkeypatch.setattr("cbir.pipelines.operations.ROWS_PER_PARTITION", 12)
    cbir.duplicates(index, output)
    assert pq.read_table(output) == table


def test_filter_applies_to_keepers_and_copies(album, tmp_path):
    cbir.duplicates(album[1], tmp_path, where="label = a")
    assert read_groups(tmp_path) == {"a/000.jpg": ["a/<b>same.jpg"]}
    assert cbir.duplicates(album[1], tmp_path, where="label = nothing").groups == 0
    assert pq.read_table(tmp_path) == groups.GROUP_ROW.empty_table()


def test_against_lists_copies_in_other_but_never_an_indexed_file(album, cli, tmp_path):
    (source, index), other, output = album, tmp_path / "other", tmp_path / "out"
    resave_image(source / "b/004.jpg", other / "lossy.jpg", quality=70)
    shutil.copy(source / "b/older.png", other / "same.png")
    write_photo(other / "new.jpg", 999)
    (other / "broken.jpg").write_bytes(b"not an image")
    (other / "overlap").symlink_to(source / "c")  # two copies, which must not mark each other
    shutil.copy(source / "c/005.jpg", other / "again.jpg")
    page = tmp_path / "page.html"
    result = cli(
        "duplicates", index, output, "--against", other, "--html", page, "--format", "json"
    )
    assert result.rows[0]["skipped"] == 1
    assert "Skipped broken.jpg" in result.stderr
    assert json.loads((output / "_cbir_skipped.jsonl").read_text())["path"] == "broken.jpg"
    assert read_groups(output) == {
        "b/older.png": ["same.png"],
        "b/004.jpg": ["lossy.jpg"],
        "c/005.jpg": ["again.jpg"],
    }
    table = pq.read_table(output)
    assert table["side"].to_pylist() == ["index", "other"] * 3
    assert table.filter(table["path"].to_numpy() == "same.png")["identical"].to_pylist() == [True]
    assert table.filter(table["path"].to_numpy() == "lossy.jpg")["identical"].to_pylist() == [False]
    assert "lossy.jpg" in page.read_text()

    cbir.duplicates(index, output, against=source / "b")
    assert read_groups(output) == {"a/000.jpg": ["small.jpg"]}


def test_against_keeps_a_better_file_and_counts_no_bytes_for_a_hard_link(album, tmp_path):
    (source, index), other, output = album, tmp_path / "other", tmp_path / "out"
    (other / "trip").mkdir(parents=True)
    (other / "trip/motion.jpg").write_bytes((source / "a/006.jpg").read_bytes() + b"ftypmp42" * 99)
    os.link(source / "b/007.jpg", other / "linked.jpg")
    shutil.copy(source / "c/008.jpg", other / "live.jpg")
    (other / "live.mov").write_bytes(b"video")
    os.link(shutil.copy(source / "a/009.jpg", other / "first.jpg"), other / "second.jpg")
    result = cbir.duplicates(index, output, against=other)
    rows = [row for row in pq.read_table(output).to_pylist() if row["side"] == "other"]
    assert {row["path"]: (row["keep"], row["relation"], row["label"]) for row in rows} == {
        "trip/motion.jpg": (True, "keeper", "trip"),
        "live.jpg": (True, "keeper", None),
        "linked.jpg": (False, "identical", None),
        "first.jpg": (False, "identical", None),
        "second.jpg": (False, "identical", None),
    }
    expected = 4, 3, (other / "first.jpg").stat().st_size
    assert (result.groups, result.copies, result.saving) == expected


def test_no_receipt_is_marked_and_every_generated_copy_is(tmp_path):
    source, output = tmp_path / "images", tmp_path / "out"
    shutil.copytree(require_dataset("receipts"), source / "receipts")
    runpy.run_path(str(DATASETS_DIRECTORY.parent / "cases" / "generate.py"))["write_cases"](source)
    cbir.build(source, tmp_path / "index")
    cbir.duplicates(tmp_path / "index", output)
    actual = sorted(sorted([keeper, *copies]) for keeper, copies in read_groups(output).items())
    assert actual == [
        sorted(path.relative_to(source).as_posix() for path in directory.iterdir())
        for directory in sorted([*source.glob("decode/*"), *source.glob("keeper/*")])
    ]


def test_stale_files_and_aliases_are_never_the_only_keeper(tmp_path):
    source, index, output = tmp_path / "photos", tmp_path / "index", tmp_path / "out"
    files = [write_photo(source / "real" / f"{seed}.jpg", seed) for seed in range(5)]
    (source / "alias").symlink_to(source / "real")
    (source / "1.jpg").symlink_to(files[1])
    copies = [shutil.copy(files[seed], source / f"copy{seed}.jpg") for seed in (2, 3)]
    paths = [*files, *copies, source / "alias" / "0.jpg", source / "1.jpg"]
    (source / "list.csv").write_text("\n".join(["path", *map(str, paths)]))
    cbir.build(source / "list.csv", index)
    files[2].unlink()
    write_photo(copies[1], 99)
    assert cbir.duplicates(index, output).stale == 2
    assert read_groups(output) == {"real/1.jpg": ["1.jpg"], "copy2.jpg": ["real/2.jpg"]}

    (tmp_path / "moved").mkdir()
    files[4].rename(tmp_path / "moved" / "4.jpg")
    with pytest.raises(cbir.CbirError, match="no longer in"):
        cbir.duplicates(index, output, against=tmp_path / "moved")


def test_many_copies_that_span_clusters_form_one_group(tmp_path):
    """Each brightness gets centroids of its own, so its images probe no other's clusters."""
    source, output = tmp_path / "photos", tmp_path / "out"
    write_photos(source, 10)
    rng, pixels = np.random.default_rng(0), generate_photo(77, (160, 120))
    Image.fromarray(pixels).save(source / "master.bmp")
    os.utime(source / "master.bmp", (1, 1))
    for number in range(600):
        noisy = pixels * (0.88, 0.94, 1)[number % 3] + rng.normal(0, 0.5, pixels.shape)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(source / f"{number}.jpeg")
        shutil.copy(source / "a" / "000.jpg", source / f"{number}.jpg")
    cbir.build(source, tmp_path / "index", clusters=60)
    result = cbir.duplicates(tmp_path / "index", output)
    assert sorted(map(len, read_groups(output).values())) == [600, 600]
    assert len(result.preview) == 2 * groups.PREVIEW_MEMBER_COUNT


@pytest.mark.parametrize("name", ["wang", "scenes"])
def test_edited_copies_are_found(name, tmp_path):
    for path in sorted(require_dataset(name).rglob("*.jpg"))[::3]:
        shutil.copy2(path, tmp_path)
    bench = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "bench" / "duplicates.py"))
    metrics = bench["measure_quality"](tmp_path)
    assert metrics["recall"] >= 0.99
    assert metrics["precision"] >= 0.99
    assert metrics["originals_kept"] >= 0.99


def test_invalid_arguments_are_rejected_before_any_work(album, cli, tmp_path):
    (source, index), output = album, tmp_path / "out"
    pq.write_table(pa.table({"id": [1], "vector": [[1.0, 2.0]]}), tmp_path / "rows.parquet")
    cbir.build(tmp_path / "rows.parquet", tmp_path / "vectors", vectors=True)
    for arguments, exit_code, message in [
        ((tmp_path / "vectors", output), 1, "give an index of images"),
        ((index, source), 1, "holds other files"),
        ((index, output, "--against", tmp_path / "absent"), 1, "does not exist"),
        ((index, output, "--where", "colour = red"), 2, "label"),
        ((index, output, "--html", output / "page.html"), 2, "inside OUT"),
    ]:
        result = cli("duplicates", *arguments)
        assert (result.exit_code, message in result.stderr) == (exit_code, True), result.stderr
    assert not output.exists()
