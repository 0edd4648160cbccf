"""How each command handles corruption that the Parquet checksums do not detect."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.config import IndexOptions
from cbir.errors import CorruptIndexFileError, UsageError
from cbir.filesystem import open_directory
from cbir.pipelines.indexing.plan import create_plan
from cbir.store import history, manifest
from cbir.store.layout import Run
from tests import stored
from tests.photos import generate_photo, write_photos
from tests.store.faults import assert_one_line_error
from tests.store.indexes import edit_manifest, get_snapshot_file, overwrite_file, read_live_files


def replace_names(table, old, new):
    return table.set_column(0, "name", pc.replace_substring(table["name"], old, new))


def drop_table(table, name):
    return table.filter(pc.field("table") != name)


LIST_EDITS = {
    "binary names": lambda table: table.set_column(0, "name", table["name"].cast(pa.binary())),
    "null names": lambda table: table.set_column(0, "name", pa.nulls(len(table), pa.string())),
    "no rows": lambda table: table[:0],
    "missing vector file": lambda table: table[1:],
    "duplicate row": lambda table: pa.concat_tables(
        [table, table.filter(pc.field("table") == "images")]
    ),
    "no images": lambda table: drop_table(table, "images"),
    "no model": lambda table: drop_table(table, "models"),
    "no skipped": lambda table: drop_table(table, "skipped"),
    "path outside index": lambda table: replace_names(table, "images/", "../images/"),
    "wrong cluster": lambda table: replace_names(table, "cluster=0", "cluster=1"),
    "nonexistent file": lambda table: replace_names(table, "images/1", "images/2"),
}


def assert_vacuum_fails_without_changes(cli, index):
    files_before = stored.read_tree(index)
    assert_one_line_error(cli("vacuum", index, "--keep-days", 0))
    assert stored.read_tree(index) == files_before


@pytest.mark.parametrize("edit", LIST_EDITS.values(), ids=LIST_EDITS)
def test_invalid_list_stops_vacuum(index, cli, edit):
    path = get_snapshot_file(index, 3, "files")
    pq.write_table(edit(stored.read_parquet(path)), path, store_schema=False)
    assert_vacuum_fails_without_changes(cli, index)


@pytest.mark.parametrize("key", ["files", "model", "snapshot", "parent"])
def test_manifest_with_a_value_of_its_parent_stops_vacuum(index, cli, key):
    parent = stored.read_manifest(index, 2)
    key = stored.get_file_list_key(parent) if key == "files" else key
    edit_manifest(index, 3, **{key: parent[key]})
    assert_vacuum_fails_without_changes(cli, index)


@pytest.mark.parametrize(
    "values",
    [
        {"keep_days": -7.0},
        {"keep_days": "7"},
        {"created": "2027-01-04T23:01:39"},
        {"images": 7},
        {"skipped": 0},
        {"clusters": 3},
        {"dimensions": 97},
        {"probes": {"20": 0, "100": 2}},
        {"columns": [["stars", "int65"]]},
        {"descriptors": []},
    ],
    ids=str,
)
def test_inconsistent_manifest_is_reported(index, cli, values):
    edit_manifest(index, 3, **values)
    assert_vacuum_fails_without_changes(cli, index)
    assert "snapshots/3.json" in cli("info", index, "--verify").stderr


def test_plausible_edit_of_a_manifest_fails_its_checksum(mutable_collection):
    path = mutable_collection[1] / "snapshots/1.json"
    path.write_text(path.read_text().replace('"churn": 0', '"churn": 1'))
    with pytest.raises(CorruptIndexFileError, match=r"1\.json.*fails its checksum"):
        cbir.Index(mutable_collection[1])


def test_renamed_metadata_column_is_reported(index):
    edit_manifest(index, 3, columns=[["stirs", "int64"]])
    with pytest.raises(CorruptIndexFileError, match=r"stars.*3\.json.*stirs"):
        cbir.Index(index).search(generate_photo(0), where="stirs > 3")


def test_missing_data_file_keeps_the_older_snapshots(index, cli):
    stored.list_table_files(index, "vectors")[0].unlink()
    assert_vacuum_fails_without_changes(cli, index)


@pytest.mark.parametrize("values", [{"keep_days": 3.0}, {"created": "2001-01-01T00:00:00+00:00"}])
def test_single_corrupt_value_expires_no_snapshot_early(index, values):
    edit_manifest(index, 3, **values)
    history.vacuum_snapshots(open_directory(index))
    assert manifest.list_snapshot_numbers(open_directory(index)) == [2, 3]


def test_creation_time_in_the_future_does_not_block_expiry(index):
    edit_manifest(index, 3, created="3027-01-01T00:00:00+00:00")
    assert history.vacuum_snapshots(open_directory(index), 0).snapshot_count == 2


@pytest.mark.parametrize(
    ("key", "content"), [("manifest", b"{"), ("manifest", b'{"format": 3}'), ("files", b"PAR1")]
)
def test_corrupt_older_snapshot_protects_its_files_until_it_expires(index, cli, key, content):
    names, path = read_live_files(index, [2]).keys(), get_snapshot_file(index, 2, key)
    overwrite_file(path, content)
    directory = open_directory(index)
    directory.write(Run(directory, 3).generate_file_name("journal"), b"unused")

    history_result = cli("history", index, "--format", "json")
    assert [row["snapshot"] for row in history_result.rows] == (
        [1, 2, 3] if key == "files" else [1, 3]
    )
    assert (path.name in history_result.stderr) == (key == "manifest")
    vacuum = cli("vacuum", index, "--format", "json")
    assert vacuum.rows == [{"snapshots": 1, "files": 1, "bytes": 6}]
    assert path.name in vacuum.stderr
    assert names <= stored.read_tree(index).keys()

    assert cli("vacuum", index, "--keep-days", 6).stderr == ""
    expired_manifests = {"snapshots/1.json": b"", "snapshots/2.json": b""}
    assert stored.read_tree(index) == read_live_files(index, [3]) | expired_manifests


def test_rollback_recovers_from_a_corrupt_newest_manifest(index, cli):
    overwrite_file(index / "snapshots/3.json", b"")
    history_result = cli("history", index)
    assert_one_line_error(history_result)
    assert len(history_result.stdout.splitlines()) == 3
    assert cli("rollback", index, 2).exit_code == 0
    assert cli("vacuum", index, "--keep-days", 0).exit_code == 0
    assert cli("info", index, "--verify").exit_code == 0


def test_corrupt_uncommitted_list_stops_deletion(index, cli):
    directory, names = open_directory(index), stored.read_tree(index).keys()
    directory.write(name := Run(directory, 4).generate_file_name("lists"), b"PAR1")
    assert name in cli("vacuum", index).stderr
    assert names <= stored.read_tree(index).keys()


def test_rollback_fails_if_a_vacuum_expires_its_target_first(index, monkeypatch):
    directory = open_directory(index)

    def vacuum_then_write(*arguments, write=history.write_file_list):
        history.vacuum_snapshots(directory, 0)
        write(*arguments)

    monkeypatch.setattr(history, "write_file_list", vacuum_then_write)
    with pytest.raises(UsageError, match="snapshot 2 has expired"):
        history.roll_back_snapshot(directory, 2)
    assert list(index.glob("lists/*")) == [get_snapshot_file(index, 3, "files")]


def test_snapshot_that_expires_while_it_is_opened_is_not_corrupt(index, monkeypatch):
    def expire_then_read(directory, number):
        monkeypatch.undo()
        history.roll_back_snapshot(directory, 2)
        history.vacuum_snapshots(directory, 0)
        return manifest.read_manifest(directory, number)

    monkeypatch.setattr(manifest, "read_manifest", expire_then_read)
    assert cbir.Index(index).info()["snapshot"] == 4


def test_rebuild_over_a_corrupt_manifest_inherits_settings_or_raises(index, tmp_path):
    write_photos(source := tmp_path / "photos", 1)
    edit_manifest(index, 2, features="hsv", keep_days=90.0)
    overwrite_file(index / "snapshots/3.json", b"{")
    options = IndexOptions(rebuild=True)
    plan = create_plan(source, index, options)
    assert (plan.settings.features, plan.settings.keep_days) == ("hsv", 90)
    assert plan.previous_manifest.image_count == 6
    assert "3.json" in plan.warning
    assert "snapshot 2" in plan.warning

    for number in (1, 2):
        manifest.expire_snapshot(open_directory(index), number)
    explicit_options = replace(options, features="lbp", keep_days=1, allow_removals=True)
    for omitted_option in ({"features": None}, {"keep_days": None}, {"allow_removals": False}):
        with pytest.raises(CorruptIndexFileError, match="no other snapshot records the settings"):
            create_plan(source, index, replace(explicit_options, **omitted_option))
    assert create_plan(source, index, explicit_options).settings.features == "lbp"
