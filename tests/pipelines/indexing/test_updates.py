"""Running `index` again."""

import os
import random
import shutil
from functools import partial

import numpy as np
import pytest

import cbir
from cbir.errors import CbirError
from cbir.pipelines.indexing import compaction, source_state
from tests import stored
from tests.data import require_dataset
from tests.messy import encode_image
from tests.photos import generate_photo, write_photo, write_photos


def get_counts(summary):
    return summary.added, summary.changed, summary.removed, summary.unchanged


def list_images(source):
    return sorted(str(file.relative_to(source)) for file in source.rglob("*.jpg"))


def test_random_edits_give_the_rows_of_a_fresh_build(mutable_collection, monkeypatch):
    source, index = mutable_collection
    monkeypatch.setattr("cbir.pipelines.operations.ROWS_PER_PARTITION", 25)
    monkeypatch.setattr(compaction, "MAX_SMALL_FILE_COUNT", 2)
    rng, seeds, actions = random.Random(5), iter(range(100, 999)), []
    for edits in (10, 16, 36, 12):
        before = stored.read_tree(source)
        for _ in range(edits):
            file, other = (source / rng.choice(list_images(source)) for _ in range(2))
            new = source / rng.choice("abcd") / f"{next(seeds)}.jpg"
            new.parent.mkdir(exist_ok=True)
            match rng.choice(["add", "edit", "rename", "delete", "copy", "touch", "overwrite"]):
                case "add":
                    write_photo(new, next(seeds))
                case "edit":
                    write_photo(file, next(seeds))
                case "rename":
                    file.rename(new)
                case "delete":
                    file.unlink()
                case "copy":
                    shutil.copy2(file, new)
                case "touch":
                    file.touch()
                case "overwrite":
                    file.rename(other)
        after, summary = stored.read_tree(source), cbir.build(source, index, keep_days=0)
        unchanged_count = sum(before.get(name) == data for name, data in after.items())
        added, removed = len(after.keys() - before), len(before.keys() - after)
        assert get_counts(summary) == (
            added,
            len(after) - added - unchanged_count,
            removed,
            unchanged_count,
        )
        table, descriptors = stored.read_vector_rows(index), stored.read_descriptors(index)
        assert table["path"].to_pylist() == sorted(after)
        assert table["label"].to_pylist() == [name[0] for name in sorted(after)]
        assert all(
            np.array_equal(descriptors[name], cbir.describe(data)) for name, data in after.items()
        )
        hits = cbir.Index(index).search(list(after.values()), k=1, probes=1)
        assert set(hits["distance"].to_pylist()) == {0}
        row_count = sum(len(stored.read_parquet(file)) for file in (index / "images").iterdir())
        assert row_count <= 2 * len(after)
        actions.append(summary.action)
    assert actions == ["update", "update", "retrain", "update"]


def test_copied_source_is_unchanged_and_is_read_only_once(
    mutable_collection, tmp_path, monkeypatch
):
    source, index = mutable_collection
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(source)
    summary = cbir.build(copy, index)
    assert (summary.snapshot, summary.action, get_counts(summary)) == (1, "none", (0, 0, 0, 60))
    assert cbir.Index(index).locate("a/000.jpg") == str(copy / "a/000.jpg")
    monkeypatch.setattr(source_state, "match_moved_files", None)
    monkeypatch.setattr(source_state, "describe_files", None)
    before = stored.read_tree(index)
    assert cbir.build(copy, index) == summary
    assert stored.read_tree(index) == before


def test_update_decodes_and_rewrites_only_changed_rows(tmp_path):
    source, index = tmp_path / "photos", tmp_path / "index"
    # Not `mutable_collection`: a copy has other ctimes, so every row would be written again.
    write_photos(source, 60)
    cbir.build(source, index)
    before = (
        set(stored.list_table_files(index, "vectors")),
        set(stored.list_table_files(index, "images")),
    )
    write_photo(source / "new.jpg", 77)
    assert get_counts(cbir.build(source, index)) == (1, 0, 0, 60)
    assert len(set(stored.list_table_files(index, "vectors")) - before[0]) == 1
    (part,) = set(stored.list_table_files(index, "images")) - before[1]
    assert stored.read_parquet(part)["path"].to_pylist() == ["new.jpg"]
    assert (len(cbir.Index(index, 1)), len(cbir.Index(index))) == (60, 61)


def test_edit_that_keeps_size_and_mtime_is_detected(tmp_path):
    source, index = tmp_path / "photos", tmp_path / "index"
    source.mkdir()
    path, skipped_path = source / "a.bmp", source / "corrupt.jpg"
    path.write_bytes(encode_image(generate_photo(1), "BMP"))
    skipped_path.write_bytes(b"text")
    cbir.build(source, index)
    skipped_path.chmod(0o600)
    assert cbir.build(source, index).action == "none"

    status = path.stat()
    path.write_bytes(encode_image(generate_photo(2), "BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_counts(cbir.build(source, index)) == (0, 1, 0, 0)


def test_mass_removal_stops_the_run_but_a_renamed_directory_does_not(mutable_collection):
    source, index = mutable_collection
    for label in "ab":
        (source / label).rename(source / f"{label}2")
    parts = stored.list_table_files(index, "images")
    assert get_counts(cbir.build(source, index)) == (40, 0, 40, 20)
    assert stored.list_table_files(index, "images") == parts

    shutil.rmtree(source / "a2")
    (source / "c/002.jpg").unlink()
    before = stored.read_tree(index)
    with pytest.raises(CbirError, match=r"lost 21 of the index's 60.*--allow-removals"):
        cbir.build(source, index)
    assert stored.read_tree(index) == before


def test_index_can_be_emptied_on_request_and_refilled(mutable_collection, tmp_path):
    source, index = mutable_collection
    (tmp_path / "empty").mkdir()
    assert get_counts(cbir.build(tmp_path / "empty", index, allow_removals=True)) == (0, 0, 60, 0)
    assert len(cbir.Index(index).search(source / "a/000.jpg")) == 0
    assert cbir.build(source, index).action == "retrain"
    assert len(cbir.Index(index).search(source / "a/000.jpg")) == 20


def test_unreadable_file_is_not_removed(mutable_collection, monkeypatch, caplog):
    from cbir.filesystem.local import LocalDirectory
    from cbir.pipelines import inputs
    from cbir.sources import listing

    class FailingDirectory(LocalDirectory):  # root, who runs CI, is never denied permission
        def read(self, name, limit=None):
            if name in ("b/001.jpg", "new.jpg"):
                raise OSError(5, "Input/output error")
            return super().read(name, limit)

    def list_partition(*arguments, list_partition=listing.list_partition, **options):
        yield listing.ListingEntry("a", "unreachable", reason="could not be listed")
        yield from (
            row for row in list_partition(*arguments, **options) if not row.path.startswith("a/")
        )

    source, index = mutable_collection
    write_photo(source / "b/001.jpg", 88)
    write_photo(source / "new.jpg", 89)
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "open_directory", partial(FailingDirectory, open_parent=None))
        patch.setattr("cbir.pipelines.listing.list_partition", list_partition)
        assert get_counts(cbir.build(source, index)) == (0, 0, 0, 60)
    assert cbir.Index(index).skipped()["path"].to_pylist() == ["a", "new.jpg"]
    assert "21 indexed images cannot be read" in caplog.text
    summary = cbir.build(source, index)
    assert (get_counts(summary), summary.skipped) == ((1, 1, 0, 59), 0)


def test_mostly_unreadable_source_is_not_committed(tmp_path):
    source, index = tmp_path / "photos", tmp_path / "index"
    for file in write_photos(source, 30)[1:]:
        file.write_bytes(file.read_bytes()[:700])
    with pytest.raises(CbirError, match=r"29 of the 30 images.*truncated.*--allow-failures"):
        cbir.build(source, index)
    with pytest.raises(CbirError, match="not a cbir index"):
        cbir.Index(index)
    summary = cbir.build(source, index, allow_failures=True)
    assert (summary.images, summary.skipped) == (1, 29)
    assert cbir.build(source, index).action == "none"
    index = cbir.Index(index)
    assert (
        index.search([source / "a/000.jpg", np.zeros((9, 9, 3), np.uint8)])["distance"][1].as_py()
        > 0
    )


def test_settings_and_metadata_persist_across_runs(mutable_collection, tmp_path, caplog):
    source, index = mutable_collection
    table = tmp_path / "Meta [1].csv"
    rows = "\ufeffPath;Label;Shot.On;Stars\r\n\r\n"
    rows += "a\\000.jpg;cat;30.06.2024;4,5\r\nphotos/b/001.jpg;;;1\r\n"
    table.write_text(rows + "Total;;;5,5\r\n", newline="")
    first = cbir.build(source, index, metadata=table, features="hsv", clusters=3, rebuild=True)
    assert "1 row of" in caplog.text
    assert "such as Total" in caplog.text

    def search_rows(where):
        hits = cbir.Index(index).search(source / "a/000.jpg", where=where)
        return [(hit["path"], hit["label"]) for hit in hits.to_pylist()]

    assert search_rows("stars >= 1") == [("a/000.jpg", "cat"), ("b/001.jpg", "b")]
    assert search_rows("shot.on = 2024-06") == [("a/000.jpg", "cat")]

    table.write_text(rows.replace("cat", "dog"), newline="")
    second = cbir.build(source, index)
    assert (second.snapshot, get_counts(second)) == (first.snapshot + 1, (0, 1, 0, 59))
    assert search_rows("stars > 4") == [("a/000.jpg", "dog")]
    assert cbir.Index(index).info().items() >= {"features": "hsv", "clusters": 3}.items()

    table.write_text(rows + "./a/000.jpg;bird;;\r\n", newline="")
    with pytest.raises(CbirError, match=r"2 rows that disagree about a/000\.jpg"):
        cbir.build(source, index)
    table.unlink()
    with pytest.raises(CbirError, match=r"Meta \[1\]\.csv.*an earlier run gave it as --metadata"):
        cbir.build(source, index)
    assert get_counts(cbir.build(source, index, metadata="")) == (0, 2, 0, 58)
    assert "metadata" not in stored.read_vector_rows(index).column_names


def test_incrementally_built_index_ranks_as_well_as_a_fresh_one(wang_index, tmp_path):
    wang, source = require_dataset("wang"), tmp_path / "photos"
    for label in sorted(wang.iterdir()):  # a new subject each time is the hardest order
        (source / label.name).mkdir(parents=True)
        for file in label.iterdir():
            shutil.copyfile(file, source / label.name / file.name)
        summary = cbir.build(source, tmp_path / "index")
    assert (summary.snapshot, summary.images, summary.action) == (10, 1000, "update")
    grown, fresh = (
        cbir.Index(i).evaluate([20]).precision[20] for i in (tmp_path / "index", wang_index)
    )
    assert grown == pytest.approx(fresh, abs=0.01)


def test_unmounted_link_target_is_not_removed(mutable_collection, tmp_path):
    source, index = mutable_collection
    write_photos(tmp_path / "disk", 2, first_seed=70)
    (source / "disk").symlink_to(tmp_path / "disk")
    (source / "link.jpg").symlink_to(write_photo(tmp_path / "target.jpg", 80))
    assert cbir.build(source, index).added == 3
    (tmp_path / "disk").rename(tmp_path / "unplugged")
    (tmp_path / "target.jpg").unlink()
    assert get_counts(cbir.build(source, index)) == (0, 0, 1, 62)
    assert cbir.Index(index).skipped()["path"].to_pylist() == ["disk", "link.jpg"]
