import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.errors import CbirError
from tests import stored
from tests.photos import write_photo


def test_mass_replacement_needs_confirmation(mutable_collection):
    source, index = mutable_collection
    paths = sorted(source.rglob("*.jpg"))
    for seed, path in enumerate(paths[:15], 100):
        write_photo(path, seed)
    for path in paths[15:21]:
        path.unlink()
    contents = [path.read_bytes() for path in paths[21:]]
    for path, content in zip(paths[21:], contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)  # renumbered files are moved, not lost

    message = r"other content for 15 of the index's 60 images, and has lost 6.*--allow-removals"
    for options in ({}, {"rebuild": True, "features": "hsv"}):
        with pytest.raises(CbirError, match=message):
            cbir.build(source, index, **options)
    assert stored.read_manifest(index)["snapshot"] == 1
    assert cbir.build(source, index, allow_removals=True).changed == 54


def test_rebuild_does_not_need_the_old_rows(mutable_collection):
    source, index = mutable_collection
    stored.list_table_files(index, "vectors")[0].write_bytes(b"corrupt")
    assert cbir.build(source, index, rebuild=True, features="hsv").images == 60


def test_vectors_may_all_change_only_in_the_same_location(tmp_path):
    def write_vectors(name, seed):
        vectors = np.random.default_rng(seed).random((30, 4))
        pq.write_table(pa.table({"id": range(30), "vector": list(vectors)}), tmp_path / name)
        return tmp_path / name

    index = tmp_path / "index"
    cbir.build(write_vectors("a.parquet", 0), index, vectors=True, clusters=1)
    with pytest.raises(CbirError, match="other content for 30 of the index's 30 vectors"):
        cbir.build(write_vectors("b.parquet", 1), index)
    assert cbir.build(write_vectors("a.parquet", 1), index).changed == 30


def test_previously_skipped_files_do_not_hide_new_failures(tmp_path):
    source, index = tmp_path / "photos", tmp_path / "index"
    write_photo(source / "valid.jpg", 0)
    for number in range(25):
        (source / f"{number}.nef").write_bytes(b"raw")
        (source / f"accepted {number}.jpg").write_bytes(b"text")
    assert cbir.build(source, index, allow_failures=True).skipped == 50
    for number in range(21):
        shutil.copy(source / "accepted 0.jpg", source / f"new {number}.jpg")
    with pytest.raises(CbirError, match=r"21 of the 22 images .*\(new 0.jpg: not an image\)"):
        cbir.build(source, index)
