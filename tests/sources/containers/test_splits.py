"""Members as the readers yield them, against what the standard library and pyarrow wrote."""

import gzip
import io
import json
import random
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.filesystem import open_directory
from cbir.sources.containers import members as limits
from cbir.sources.containers.members import DamagedContainerError, Split
from cbir.sources.containers.reading import read_member, read_members
from cbir.sources.containers.splits import divide_container, read_split
from cbir.sources.containers.tar_headers import iterate_headers
from tests.containers import (
    ARCHIVE_NAMES,
    CONTAINER_NAMES,
    create_photo_members,
    encode_photo,
    write_container,
)

PHOTOS = create_photo_members(range(12))
PHOTO = encode_photo(0)


def read_container(path, split_count=1):
    """Return the members, and the message of any damage."""
    directory, members = open_directory(path.parent), []
    try:
        for split in divide_container(
            directory, Split(path.name, path.stat().st_size, 0), split_count
        ):
            for member in read_split(directory, split):
                members.append(member)
    except DamagedContainerError as error:
        return members, str(error)
    return members, None


def get_contents(members):
    return [member.content for member in members if member.status == "image"]


@pytest.mark.parametrize("split_count", [1, 2, 5, 40])
@pytest.mark.parametrize("name", [*CONTAINER_NAMES, "a.tar.bz2", "a.tar.xz", "a.tar.zst"])
def test_splits_cover_each_member_once(name, split_count, tmp_path):
    members, damage = read_container(write_container(tmp_path / name, PHOTOS), split_count)
    assert (get_contents(members), damage) == (list(PHOTOS.values()), None)
    directory = open_directory(tmp_path)
    assert read_member(directory, members[7].locator) == PHOTOS["007.jpg"]
    results = read_members(directory, [members[i].locator for i in (9, 2, 3, 9)])
    assert [content for _, content in results] == [PHOTOS[f"00{i}.jpg"] for i in (2, 3, 9)]


@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.parquet"])
def test_seekable_formats_are_divided(name, tmp_path):
    path, directory = write_container(tmp_path / name, PHOTOS), open_directory(tmp_path)
    splits = divide_container(directory, Split(name, path.stat().st_size, 0), 3)
    counts = [len(list(read_split(directory, split))) for split in splits]
    assert len(counts) == 3
    assert min(counts) > 0


@pytest.mark.parametrize("method", [0, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_every_zip_compression_is_read(method, tmp_path):
    members, _ = read_container(write_container(tmp_path / "a.zip", PHOTOS, compression=method))
    assert get_contents(members) == list(PHOTOS.values())


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ARCHIVE_NAMES)
def test_names_stay_under_the_container(name, tmp_path):
    expected = {
        "./a.jpg": "a.jpg",
        "a.jpg": "a#2.jpg",
        "/etc//b.jpg": "etc/b.jpg",
        "../../c.jpg": "%2E%2E/%2E%2E/c.jpg",
        "é/<b>$(x)\n.jpg": "é/<b>$(x)\n.jpg",
        "d" * 300 + ".jpg": "d" * 300 + ".jpg",
    }
    members, _ = read_container(write_container(tmp_path / name, dict.fromkeys(expected, PHOTO)))
    assert [member.path for member in members] == [f"{name}/{path}" for path in expected.values()]
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_names_in_other_encodings(tmp_path):
    path = write_container(
        tmp_path / "a.tar", {"é.jpg": PHOTO}, format=tarfile.GNU_FORMAT, encoding="latin-1"
    )
    assert read_container(path)[0][0].path == r"a.tar/\xe9.jpg"
    path = write_container(tmp_path / "a.zip", {"xx\\a.jpg": PHOTO})
    path.write_bytes(path.read_bytes().replace(b"xx\\a.jpg", "é\\a.jpg".encode()))  # with no flag
    assert read_container(path)[0][0].path == "a.zip/é/a.jpg"


@pytest.mark.parametrize("name", ARCHIVE_NAMES)
def test_members_are_classified_as_files_are(name, tmp_path):
    expected = {
        "a.JPG": (PHOTO, "image"),
        "no-extension": (PHOTO, "image"),
        "__MACOSX/._a.JPG": (b"x", "ignored"),
        "a.mp4": (PHOTO, "ignored"),
        "a.npy": (b"numbers", "ignored"),
        "inner.tar": (PHOTO, "ignored"),
        "a.cr2": (b"raw", "skipped"),
        "a.cls": (b"7\n", "sidecar"),
        "a.json": (b'{"a": ', "skipped"),
        "b.json": (b"[" * 500_000, "skipped"),
        "large.txt": (bytes(2 << 20), "skipped"),
    }
    path = write_container(tmp_path / name, {key: value[0] for key, value in expected.items()})
    assert [member.status for member in read_container(path)[0]] == [
        s for _, s in expected.values()
    ]


def test_links_are_not_followed(tmp_path):
    (tmp_path / "private.jpg").write_bytes(PHOTO)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for link_type in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            info = tarfile.TarInfo("link.jpg")
            info.type, info.linkname = link_type, str(tmp_path / "private.jpg")
            archive.addfile(info)
    assert [member.status for member in read_container(tmp_path / "a.tar")[0]] == ["ignored"] * 2


def test_concatenated_and_empty_tars_are_whole(tmp_path):
    parts = [
        write_container(tmp_path / "a.tar", members).read_bytes()
        for members in ({}, PHOTOS, {"z.jpg": PHOTO})
    ]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    members, damage = read_container(tmp_path / "a.tar")
    assert (len(members), damage) == (13, None)
    assert read_container(write_container(tmp_path / "b.tar", {})) == ([], None)


@pytest.mark.parametrize("split_count", [1, 3])
@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_every_truncation_is_reported(name, split_count, tmp_path):
    path = write_container(tmp_path / name, PHOTOS)
    data = path.read_bytes()
    end = len(data.rstrip(b"\0")) if name == "a.tar" else len(data)
    for size in [*range(0, end, 512), *random.Random(0).sample(range(end), 30)]:
        path.write_bytes(data[:size])
        members, damage = read_container(path, split_count if size else 1)
        assert damage, size
        assert get_contents(members) == list(PHOTOS.values())[: len(members)]


def test_preallocated_tar_is_reported(tmp_path):
    path = write_container(tmp_path / "a.tar", PHOTOS)
    path.write_bytes(path.read_bytes()[:20_000] + bytes(5 << 20))
    assert "only zeros follow" in read_container(path)[1]


def test_members_after_a_corrupt_tar_header_are_read(tmp_path):
    path = write_container(tmp_path / "a.tar", PHOTOS)
    path.write_bytes(path.read_bytes().replace(b"003.jpg", b"XXX.jpg"))
    members, damage = read_container(path)
    assert get_contents(members) == [value for key, value in PHOTOS.items() if key != "003.jpg"]
    assert "invalid header at byte" in damage


def test_corrupt_zip_member_is_skipped(tmp_path):
    path = write_container(tmp_path / "a.zip", PHOTOS, compression=0)
    path.write_bytes(path.read_bytes().replace(PHOTOS["003.jpg"][-40:], bytes(40)))
    members, damage = read_container(path)
    assert (damage, len(get_contents(members)), members[3].status) == (None, 11, "skipped")
    assert "CRC" in members[3].reason


@pytest.mark.parametrize("name", CONTAINER_NAMES)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1 << 30), split_count=st.integers(1, 3))
def test_random_corruption_raises_nothing_else(name, tmp_path_factory, seed, split_count):
    path = tmp_path_factory.getbasetemp() / "corrupt" / name
    contents = {f"{i}.jpg": PHOTO[: 10 + i] for i in range(6)}  # so that most bytes are structure
    data, rng = bytearray(write_container(path, contents).read_bytes()), random.Random(seed)
    for _ in range(3):
        data[rng.randrange(len(data.rstrip(b"\0")))] = rng.randrange(256)
    path.write_bytes(data)
    members, _ = read_container(path, split_count)
    paths = [member.path for member in members]
    assert len(set(paths)) == len(paths)
    assert all(path.split("/")[0] == name for path in paths)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.parquet"])
def test_member_that_expands_past_the_limit_is_skipped(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCHECKED_MEMBER_BYTES", 1 << 20)
    contents = {"a.jpg": PHOTO, "bomb.jpg": PHOTO[:4] + bytes(8 << 20), "b.jpg": PHOTO}
    options = {"compression": "zstd"} if name == "a.parquet" else {}
    members, damage = read_container(write_container(tmp_path / name, contents, **options))
    assert ([member.status for member in members], damage) == (["image", "skipped", "image"], None)
    assert "over the limit of expansion" in members[1].reason


@pytest.mark.parametrize(
    ("member_type", "message"), [(tarfile.REGTYPE, "over the limit"), (tarfile.XHDTYPE, "has size")]
)
def test_tar_stops_before_a_huge_member_or_header(member_type, message, tmp_path):
    info = tarfile.TarInfo("bomb.jpg")
    info.size, info.type = 7 << 30, member_type
    (tmp_path / "a.tgz").write_bytes(gzip.compress(info.tobuf(tarfile.GNU_FORMAT) + bytes(1 << 20)))
    assert message in read_container(tmp_path / "a.tgz")[1]


def test_repeated_parquet_value_stops_at_the_total_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCHECKED_TOTAL_BYTES", 0)
    pq.write_table(
        pa.table({"image": [bytes(100_000)] * 100}), tmp_path / "a.parquet", compression="zstd"
    )
    members, damage = read_container(tmp_path / "a.parquet")
    assert len(members) < 5
    assert "over the limit of expansion" in damage


def test_parquet_columns_and_class_names(tmp_path):
    features = {"Fine": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    columns = {
        "digest": [b"a", b"b", b"c"],
        "photo": [PHOTO, PHOTO, None],
        "Fine": [1, -1, 0],
        "score": pa.array([0.1, None, 1], pa.float32()),
        "embedding": [[1.0]] * 3,
    }
    table = pa.table(columns).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    members, _ = read_container(tmp_path / "a.parquet")
    assert [member.values for member in members[:2]] == [
        {"Fine": "dog", "score": 0.1, "label": "dog"},
        {"Fine": None, "score": None, "label": None},
    ]
    assert (members[2].status, members[2].reason) == ("skipped", "the row has no image bytes")


@pytest.mark.parametrize("column", [["a.jpg"], [b"RIFF"], [{"bytes": b"RIFF", "path": "a.wav"}]])
def test_parquet_without_images_is_ignored(column, tmp_path):
    pq.write_table(pa.table({"value": column}), tmp_path / "a.parquet")
    assert [member.status for member in read_container(tmp_path / "a.parquet", 2)[0]] == ["ignored"]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.lists(
        st.tuples(
            st.text("aé/ \udce9", min_size=1, max_size=130),
            st.sampled_from([0, 1, 511, 512, 513]),
            st.sampled_from([0, 1e9, 1e9 + 0.25, 10**12]),
        ),
        max_size=6,
    ),
)
def test_headers_agree_with_tarfile(tar_format, files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, size, modified_time in files:
            info = tarfile.TarInfo(name + "x")
            info.size, info.mtime = size, modified_time
            archive.addfile(info, io.BytesIO(b"x" * size))
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue())) as archive:
        expected = [(info.name, info.offset_data, info.size, info.mtime) for info in archive]
    headers = iterate_headers(io.BufferedReader(io.BytesIO(buffer.getvalue())), can_rewind=True)
    assert [header[:4] for header in headers] == expected
