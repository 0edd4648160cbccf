"""WANG gives the same index however it is stored, on a disk and in a bucket."""

import numpy as np
import pytest

import cbir
from cbir import report
from scripts.tools import training_sets
from tests import stored
from tests.data import require_dataset

SHARD_SIZE = 250


@pytest.fixture(scope="module")
def files():
    return sorted(require_dataset("wang").glob("*/*.jpg"))


@pytest.fixture(scope="module", params=["shards", "wang.parquet", "wang.zip"])
def source(request, files, tmp_path_factory):
    """The location, and the path of each of `files` in it."""
    location = tmp_path_factory.mktemp("stored") / request.param
    if request.param == "shards":
        training_sets.write_webdataset(files, location, SHARD_SIZE)
        return location, [f"{i // SHARD_SIZE:05}.tar/{i:06}.jpg" for i in range(len(files))]
    if request.param == "wang.parquet":
        training_sets.write_huggingface(files, location)
        return location, [f"wang.parquet/{i}" for i in range(len(files))]
    training_sets.write_zip(files, location)
    return location, [f"wang.zip/{file.parent.name}/{file.name}" for file in files]


def assert_same_index(index, paths, reference, files):
    loose_paths = [f"{file.parent.name}/{file.name}" for file in files]
    descriptors, expected = stored.read_descriptors(index), stored.read_descriptors(reference)
    assert np.array_equal([descriptors[p] for p in paths], [expected[p] for p in loose_paths])
    rows = stored.read_vector_rows(index)
    labels = dict(zip(rows["path"].to_pylist(), rows["label"].to_pylist(), strict=True))
    assert labels == {path: file.parent.name for path, file in zip(paths, files, strict=True)}
    hits, expected_hits = (
        cbir.Index(each).search(files[::50], probes="all", rerank="none")
        for each in (index, reference)
    )
    loose_by_path = dict(zip(paths, loose_paths, strict=True))
    assert (
        list(map(loose_by_path.get, hits["path"].to_pylist())) == expected_hits["path"].to_pylist()
    )
    assert hits["distance"].to_numpy() == pytest.approx(
        expected_hits["distance"].to_numpy(), abs=1e-5
    )


def test_on_a_disk(source, files, wang_index, tmp_path):
    cbir.build(source[0], tmp_path / "index", containers=True, workers=2)
    assert_same_index(tmp_path / "index", source[1], wang_index, files)


@pytest.mark.usefixtures("inline_tasks")
def test_in_a_bucket(source, files, wang_index, tmp_path, measure_requests):
    location, paths = source
    size = sum(path.stat().st_size for path in location.parent.rglob("*") if path.is_file())

    def build_index(url):
        return cbir.build(url, tmp_path / "index", containers=True, workers=2)

    _, counters = measure_requests(location, build_index)
    assert_same_index(tmp_path / "index", paths, wang_index, files)
    assert size <= counters["bytes"] < 1.03 * size
    assert counters["requests"] < 50

    summary, counters = measure_requests(location, build_index)
    assert (summary.action, counters["bytes"] < 2000) == ("none", True)

    index = cbir.Index(tmp_path / "index")
    hits = index.search(files[0], k=1)
    page, counters = measure_requests(location, lambda _: report.render_search_page(index, hits))
    assert "could not be shown" not in page
    if location.suffix != ".parquet":
        assert counters["requests"] == 2  # the first tests the new connection
        assert counters["bytes"] < files[0].stat().st_size + 2000
