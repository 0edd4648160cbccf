"""A flipped bit in a manifest, a file list or a model deletes no live file and causes no crash.

CBIR_FLIPS=N tries N seeded bits of each file. An exception that escapes `main` fails the test.
"""

import os
import random

import pytest
from PIL import Image

import cbir
from cbir.config import IndexOptions
from cbir.errors import CbirError
from cbir.pipelines.indexing.plan import create_plan
from tests import stored
from tests.photos import generate_photo
from tests.store.faults import assert_one_line_error
from tests.store.indexes import get_snapshot_file, overwrite_file, read_live_files, restore_index

FLIP_COUNT = int(os.environ.get("CBIR_FLIPS", "12"))


def select_bits(data, key):
    """Sample bit offsets. In a model, half are in the headers, which its CRCs do not all cover."""
    rng, bits = random.Random(11), range(8 * len(data))
    if key != "model":
        return rng.sample(bits, min(FLIP_COUNT, len(bits)))
    header_offsets = [offset for offset in range(len(data)) if data.startswith(b"PK\3\4", offset)]
    header_bits = [bit for start in header_offsets for bit in bits[8 * start : 8 * (start + 200)]]
    header_bits += bits[8 * data.index(b"PK\1\2", -1000) :]
    count = min(FLIP_COUNT // 2, len(header_bits))
    return rng.sample(header_bits, count) + rng.sample(bits, count)


def flip_bit(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    overwrite_file(path, data)
    return bytes(data)


@pytest.fixture
def query(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(generate_photo(1)).save(tmp_path / "photos/query.bmp")
    return tmp_path / "photos/query.bmp"


@pytest.mark.parametrize("key", ["manifest", "files", "model"])
def test_bit_flip_in_newest_snapshot_is_detected_or_harmless(template, index, query, cli, key):
    path, live_files = get_snapshot_file(index, 3, key), read_live_files(index, [2, 3])
    expected_hits = cli("search", index, query).stdout
    assert "a/1.bmp" in expected_hits
    features, detected_count = cbir.Index(index).info()["features"], 0
    for bit in select_bits(path.read_bytes(), key):
        restore_index(template, index)
        live_files[str(path.relative_to(index))] = flip_bit(path, bit)
        search, verify = cli("search", index, query), cli("info", index, "--verify")
        assert search.stdout == ("" if search.exit_code else expected_hits), bit
        assert verify.exit_code or not search.exit_code, bit
        detected_count += verify.exit_code

        try:
            plan = create_plan(query.parent, index, IndexOptions(rebuild=True))
            assert (plan.settings.features, plan.previous_manifest.image_count) == (features, 6), (
                bit
            )
        except CbirError:
            assert key == "manifest", bit

        files_before, vacuum = stored.read_tree(index), cli("vacuum", index)
        files_after = stored.read_tree(index)
        assert live_files.items() <= files_after.items(), bit
        assert not vacuum.exit_code or files_after == files_before, bit
        for result in (search, verify, vacuum):
            if result.exit_code:
                assert_one_line_error(result)
    assert detected_count


@pytest.mark.parametrize("key", ["manifest", "files", "model"])
def test_bit_flip_in_older_snapshot_does_not_affect_newest(template, index, cli, key):
    path, live_files = get_snapshot_file(index, 2, key), read_live_files(index, [2, 3])
    expected_paths = cbir.Index(index).paths()
    for bit in select_bits(path.read_bytes(), key):
        restore_index(template, index)
        live_files[str(path.relative_to(index))] = flip_bit(path, bit)
        assert cli("history", index).exit_code == cli("vacuum", index).exit_code == 0, bit
        assert live_files.items() <= stored.read_tree(index).items(), bit

        rollback = cli("rollback", index, 2)
        if rollback.exit_code:
            assert_one_line_error(rollback)
        assert cli("vacuum", index, "--keep-days", 0).exit_code == 0, bit
        newest = cbir.Index(index)
        assert newest.snapshot.manifest.snapshot_number == (3 if rollback.exit_code else 4), bit
        newest.snapshot.verify_files()
        assert newest.paths() == expected_paths, bit
