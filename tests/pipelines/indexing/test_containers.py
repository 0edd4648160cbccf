"""Building and updating an index of containers."""

import errno
import logging
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.errors import CbirError
from cbir.filesystem.local import LocalDirectory
from cbir.pipelines import decoding
from cbir.pipelines.indexing import pipeline
from tests import stored
from tests.containers import (
    ARCHIVE_NAMES,
    CONTAINER_NAMES,
    create_photo_members,
    encode_photo,
    get_member_path,
    write_container,
)
from tests.photos import write_photo

pytestmark = pytest.mark.usefixtures("inline_tasks")

PHOTOS = create_photo_members(range(12))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def build(source, tmp_path, monkeypatch):
    """A function that indexes `source`. Its attributes record the last run's work."""

    def record_decoding(data, **options):
        run_build.decoded_count += 1
        return decode_image(data, **options)

    def record_opening(method):
        def open_file(directory, name, *arguments, **keywords):
            if directory.location == str(source):
                run_build.opened_names.add(name)
            return method(directory, name, *arguments, **keywords)

        return open_file

    def run_build(location=source, **options):
        run_build.decoded_count, run_build.opened_names = 0, set()
        options = {"features": "moments", "containers": True, "workers": 2} | options
        return cbir.build(location, run_build.index, **options)

    decode_image = decoding.decode_image
    monkeypatch.setattr(decoding, "decode_image", record_decoding)
    for name in ("open", "open_stream", "read"):
        monkeypatch.setattr(LocalDirectory, name, record_opening(getattr(LocalDirectory, name)))
    run_build.index = tmp_path / "index"
    return run_build


def read_annotations(index):
    rows = stored.read_vector_rows(index).to_pylist()
    return {
        row["path"]: (
            row["label"],
            {k: v for k, v in row.get("metadata", {}).items() if v is not None},
        )
        for row in rows
    }


def get_counts(summary):
    return summary.added, summary.changed, summary.removed, summary.unchanged


@pytest.mark.parametrize("name", ARCHIVE_NAMES)
def test_sidecars_anywhere_in_an_archive_annotate_their_samples(name, source, build):
    members = {
        "1.json": b'{"url": "u", "score": 1, "label": "loses to cls"}',
        "1.jpg": encode_photo(1),
        "cats/2.jpg": encode_photo(2),
        "3.left.jpg": encode_photo(3),
        "4.a.jpg": encode_photo(4),
        "4.b.jpg": encode_photo(5),
        "dataset_info.json": b'{"unused": 1}',
        "4.a.txt": b"a caption\n",
        "3.json": b'{"score": 0.5, "label": "three"}',
        "1.cls": b"7",
    }
    write_container(source / "train" / name, members)
    write_photo(source / "dogs.zip/loose.jpg", 9)
    summary = build()
    assert (summary.images, summary.skipped, summary.ignored) == (6, 0, 0)
    assert read_annotations(build.index) == {
        "dogs.zip/loose.jpg": ("dogs.zip", {}),
        f"train/{name}/1.jpg": ("7", {"url": "u", "score": 1.0}),
        f"train/{name}/cats/2.jpg": ("cats", {}),
        f"train/{name}/3.left.jpg": ("three", {"score": 0.5}),
        f"train/{name}/4.a.jpg": (None, {"txt": "a caption"}),
        f"train/{name}/4.b.jpg": (None, {}),
    }
    assert [name for name, _ in stored.read_manifest(build.index)["columns"]] == [
        "score",
        "txt",
        "url",
    ]
    hits = cbir.Index(build.index).search(encode_photo(1), where="score < 1")
    assert hits["path"].to_pylist() == [f"train/{name}/3.left.jpg"]
    cbir.Index(build.index).snapshot.verify_files()


def test_metadata_table_overrides_samples_until_it_is_dropped(source, build, tmp_path):
    write_container(source / "a.tar", PHOTOS | {"000.cls": b"cat", "000.json": b'{"n": 1, "m": 2}'})
    (tmp_path / "table.csv").write_text("path,label,n\na.tar/000.jpg,dog,five\n")
    build(metadata=tmp_path / "table.csv")
    assert read_annotations(build.index)["a.tar/000.jpg"] == ("dog", {"m": 2, "n": "five"})
    build(metadata="")
    assert read_annotations(build.index)["a.tar/000.jpg"] == ("cat", {"m": 2, "n": 1})
    assert build.opened_names == set()


def test_containers_are_passed_over_without_the_flag(source, cli, tmp_path):
    for name in CONTAINER_NAMES:
        write_container(source / name, PHOTOS)
    pq.write_table(pa.table({"url": ["u"]}), source / "metadata.parquet")
    arguments = "index", source, tmp_path / "index", "--features", "moments", "--format", "json"
    assert "4 containers, which --containers reads" in cli(*arguments).stderr
    write_photo(source / "loose.jpg", 99)
    result = cli(*arguments)
    assert "Passed over 4 containers (tar, zip or Parquet); --containers reads" in result.stderr
    assert [result.rows[0][key] for key in ("images", "ignored", "ignored_containers")] == [1, 5, 4]
    assert cli(*arguments, "--containers").rows[0]["images"] == 49
    assert cli(*arguments).rows[0]["action"] == "none"
    assert "--containers is not missing" in cli(*arguments, "--no-containers").stderr
    assert cli(*arguments, "--no-containers", "--allow-removals").rows[0]["images"] == 1


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_reruns_open_and_decode_only_what_changed(name, source, build):
    path = write_container(source / name, PHOTOS)
    assert (build(path, containers=None).images, build.decoded_count) == (12, 12)
    assert (build(path, containers=None).action, build.opened_names) == ("none", set())

    write_container(source / "other.tar", {"x.jpg": encode_photo(50)})
    assert (get_counts(build()), build.opened_names) == ((1, 0, 0, 12), {"other.tar"})

    write_container(path, PHOTOS | {"003.jpg": encode_photo(60), "new.jpg": encode_photo(61)})
    assert (get_counts(build()), build.decoded_count) == ((1, 1, 0, 12), 2)
    assert build.opened_names == {name}

    os.utime(path, (0, 0))
    assert (get_counts(build()), build.decoded_count) == ((0, 0, 0, 14), 0)
    path.rename(source / f"renamed-{name}")
    assert (get_counts(build()), build.decoded_count) == ((13, 0, 13, 1), 0)
    assert (build(keep_days=0).images, build.opened_names) == (14, set())
    assert set((build.index / "members").iterdir()) == set(
        stored.list_table_files(build.index, "members")
    )
    (source / f"renamed-{name}").unlink()
    assert get_counts(build()) == (0, 0, 13, 1)


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_corrupt_member_is_skipped_with_its_reason(name, source, build):
    members = PHOTOS | {"005.jpg": PHOTOS["005.jpg"][:700]}
    write_container(source / name, members)
    assert build().images == 11
    (row,) = cbir.Index(build.index).skipped().to_pylist()
    assert (row["path"], row["reason"][:9]) == (
        get_member_path(name, members, "005.jpg"),
        "truncated",
    )
    assert (build().action, build.opened_names) == ("none", set())


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_truncated_container_keeps_its_rows(name, source, build, caplog):
    labels = {} if name == "a.parquet" else {f"{seed:03}.cls": b"x" for seed in range(12)}
    path = write_container(source / name, dict(sorted((PHOTOS | labels).items())))
    build()
    expected = read_annotations(build.index)
    os.truncate(path, path.stat().st_size // 2)
    for expected_action in ("update", "none"):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            summary = build()
        assert (summary.action, get_counts(summary), summary.skipped) == (
            expected_action,
            (0, 0, 0, 12),
            1,
        )
        assert f"{name} was not read in full: truncated or corrupt" in caplog.text
        assert read_annotations(build.index) == expected
    assert build.opened_names == set()
    assert cbir.Index(build.index).skipped()["path"].to_pylist() == [name]

    assert get_counts(build(exclude=["010.jpg", "10"])) == (0, 0, 1, 11)

    write_container(path, dict(list(PHOTOS.items())[:11]))
    summary = build()
    assert (summary.removed, summary.skipped, build.decoded_count) == (1, 0, 0)


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_read_error_keeps_rows_and_is_retried(name, source, build, monkeypatch):
    def fail_to_open(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    path = write_container(source / name, PHOTOS)
    build()
    write_container(path, PHOTOS | {"new.jpg": encode_photo(70)})
    with monkeypatch.context() as patch:
        patch.setattr(LocalDirectory, "open_stream", fail_to_open)
        assert get_counts(build()) == (0, 0, 0, 12)
    assert cbir.Index(build.index).skipped()["reason"].to_pylist() == [
        "could not be read: Input/output error"
    ]
    assert (get_counts(build()), build.decoded_count) == ((1, 0, 0, 12), 1)


def test_container_on_an_unmounted_disk_keeps_its_labels(source, build, tmp_path):
    write_container(tmp_path / "disk/a.tar", PHOTOS | {"000.cls": b"cat"})
    write_photo(source / "loose.jpg", 99)
    (source / "link").symlink_to(tmp_path / "disk")
    build()
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    assert get_counts(build()) == (0, 0, 0, 13)
    (tmp_path / "unmounted").rename(tmp_path / "disk")
    assert (get_counts(build()), build.decoded_count) == ((0, 0, 0, 13), 0)


def test_interrupted_run_resumes_without_decoding(source, build, monkeypatch):
    def fail_to_commit(*_):
        raise CbirError("interrupted")

    write_container(source / "a.tar.gz", PHOTOS)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "commit_snapshot", fail_to_commit)
        with pytest.raises(CbirError, match="interrupted"):
            build()
    assert (build().images, build.decoded_count) == (12, 0)


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_members_of_an_unchanged_container_are_fetched_when_needed(name, source, build):
    write_container(source / name, PHOTOS)
    assert build(exclude=["003.jpg", "3"]).images == build.decoded_count == 11
    assert (get_counts(build(exclude="")), build.decoded_count) == ((1, 0, 0, 11), 1)
    assert (get_counts(build(keypoints=True)), build.decoded_count) == ((0, 0, 0, 12), 12)
    path = get_member_path(name, PHOTOS, "003.jpg")
    assert cbir.Index(build.index).match(source / path)["path"][0].as_py() == path


def test_other_ways_to_name_shards_are_explained(source, build):
    path = write_container(source / "a.tar", PHOTOS)
    (source / "list.csv").write_text("path\na.tar/000.jpg\n")
    for location, message in [
        (source / "list.csv", "a list cannot name a member"),
        (source / "*.tar", "patterns are not expanded"),
        ([path], "`source` is a list"),
    ]:
        with pytest.raises(CbirError, match=message):
            build(location)


def test_spark_directory_of_parquet_is_a_source(source, build):
    for index, label in enumerate(["cat", "dog"]):
        (directory := source / f"photos.parquet/label={label}").mkdir(parents=True)
        table = pa.table({"path": [f"file:/{index}.jpg"], "content": [encode_photo(index)]})
        pq.write_table(table, directory / "part-0.parquet")
    (source / "photos.parquet/_SUCCESS").touch()
    build(source / "photos.parquet", containers=None)
    assert read_annotations(build.index) == {
        "label=cat/part-0.parquet/0": ("cat", {"source_path": "file:/0.jpg"}),
        "label=dog/part-0.parquet/0": ("dog", {"source_path": "file:/1.jpg"}),
    }


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_container_of_queries_gives_the_hits_of_search(name, small_collection, source, tmp_path):
    members = PHOTOS | {"corrupt.jpg": b"text"}
    path, index = write_container(source / name, members), cbir.Index(small_collection[1])
    paths = [get_member_path(name, members, member) for member in members]
    for queries, options in [(path, {}), (source, {"containers": True})]:
        summary = cbir.batch(small_collection[1], queries, tmp_path / "hits", k=3, **options)
        assert summary.skipped.to_pylist() == [{"path": paths[-1], "reason": "not an image"}]
        hits = pq.read_table(tmp_path / "hits").to_pylist()
        hits.sort(key=lambda hit: (paths.index(hit["query"]), hit["rank"]))
        expected = index.search(list(PHOTOS.values()), 3)
        assert [hit["path"] for hit in hits] == expected["path"].to_pylist()
    assert index.search(source / paths[4], 3)["path"] == expected["path"][12:15]
    with pytest.raises(CbirError, match=r"cannot read .*/99"):
        index.search(path / "99")

    os.truncate(path, path.stat().st_size // 2)
    write_photo(source / "loose.jpg", 1)
    summary = cbir.batch(small_collection[1], source, tmp_path / "hits", containers=True)
    assert summary.skipped["path"].to_pylist() == [name]
