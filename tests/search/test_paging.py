"""Pages neither repeat nor skip a hit, and the first re-ranked hits do not depend on k."""

from itertools import accumulate

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import cbir
from cbir.errors import UsageError
from tests import stored
from tests.data import require_dataset


@pytest.fixture(scope="module")
def index(wang_index):
    return cbir.Index(wang_index)


@pytest.fixture(scope="module")
def paths(index):
    return sorted(index.paths())[::26]


def list_hit_paths(hits):
    paths_by_query = {}
    for hit in hits.to_pylist():
        paths_by_query.setdefault(hit["query"], []).append(hit["path"])
    return paths_by_query


@pytest.mark.parametrize("options", [{}, {"recall": 0.5}, {"where": "label != food"}])
def test_first_hits_do_not_depend_on_k(index, paths, options):
    longest = list_hit_paths(index.search(indexed=paths, k=700, **options))
    for k in (1, 20, 40, 101, 250, 251):
        hits = list_hit_paths(index.search(indexed=paths, k=k, **options))
        assert hits == {query: each[:k] for query, each in longest.items()}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 30) | st.integers(1, 200), min_size=2, max_size=5),
    rerank=st.sampled_from(["auto", "none"]),
    probes=st.sampled_from([{"recall": 0.5}, {}, {"probes": 3}]),
    max_distance=st.sampled_from([None, 1.2]),
    like=st.sampled_from([(), "buses/301.jpg"]),
)
def test_pages_of_any_sizes_partition_one_list(
    index, paths, sizes, rerank, probes, max_distance, like
):
    options = {
        "indexed": paths[::4],
        "rerank": rerank,
        "max_distance": max_distance,
        "like": like,
    } | probes
    pages = [
        index.search(k=k, offset=offset, **options)
        for k, offset in zip(sizes, accumulate(sizes, initial=0), strict=False)
    ]
    for query, expected in list_hit_paths(index.search(k=sum(sizes), **options)).items():
        hits = [hit for page in pages for hit in page.to_pylist() if hit["query"] == query]
        assert sorted(hit["path"] for hit in hits) == sorted(set(expected))
        assert [hit["rank"] for hit in hits] == list(range(1, len(hits) + 1))


def test_deeper_search_finds_rows_that_the_first_page_missed(index, paths):
    """This is what would make a page repeat a hit, so the test above must meet it."""
    options = {"indexed": paths[::4], "rerank": "none", "recall": 0.5}
    first, second = (index.search(offset=offset, **options)["distance"] for offset in (0, 20))
    assert (second.to_numpy()[::20] < first.to_numpy()[19::20]).any()


def test_page_without_reranking_is_sorted_by_distance(index, paths):
    distances = index.search(indexed=paths, k=300, rerank="none", recall=0.5)["distance"]
    assert (np.diff(distances.to_numpy().reshape(len(paths), 300)) >= 0).all()


def test_regions_pages_equal_one_search(index, paths):
    options = {"indexed": paths[0], "rerank": "regions"}
    pages = [index.search(k=60, offset=offset, **options)["path"].to_pylist() for offset in (0, 60)]
    assert pages[0] + pages[1] == index.search(k=120, **options)["path"].to_pylist()


@pytest.mark.parametrize("rerank", ["auto", "none"])
@pytest.mark.parametrize("max_distance", [-1, 0, 0.9, 1.45, np.inf])
def test_max_distance_matches_brute_force(index, wang_index, rerank, max_distance):
    all_paths, vectors = stored.read_vectors(wang_index)
    distances = cdist(vectors[:1], vectors)[0]
    hits = index.search(
        indexed=all_paths[0], k=2000, probes="all", rerank=rerank, max_distance=max_distance
    )
    assert sorted(hits["path"].to_pylist()) == [
        p for p, d in zip(all_paths, distances, strict=True) if d <= max_distance
    ]


def test_max_distance_keeps_the_order_and_fills_the_page(index):
    all_hits = index.search(indexed="beach/137.jpg", k=250).to_pylist()
    max_distance = np.median([hit["distance"] for hit in all_hits[:20]])
    expected = [hit["path"] for hit in all_hits if hit["distance"] <= max_distance][:10]
    assert expected != [hit["path"] for hit in all_hits[:10]]
    hits = index.search(indexed="beach/137.jpg", k=10, max_distance=max_distance)
    assert hits["path"].to_pylist() == expected


def test_offset_past_the_end_gives_no_hits(index, wang_index, cli):
    assert index.search(indexed="beach/137.jpg", offset=990)["rank"].to_pylist() == [
        *range(991, 1001)
    ]
    result = cli("search", wang_index, "--indexed", "beach/137.jpg", "--offset", 1000)
    assert (result.exit_code, result.stderr) == (0, "There are no hits after the first 1,000.\n")


def test_batch_beyond_the_reranked_hits_equals_search(
    index, wang_index, paths, tmp_path, inline_tasks
):
    queries = [str(require_dataset("wang") / path) for path in paths[:6]]
    (tmp_path / "queries.csv").write_text("\n".join(["path", *queries]))
    cbir.batch(wang_index, tmp_path / "queries.csv", tmp_path / "out", k=300, recall=0.5)
    actual = pq.read_table(tmp_path / "out").sort_by(
        [("query", "ascending"), ("rank", "ascending")]
    )
    assert actual.to_pylist() == index.search(queries, k=300, recall=0.5).to_pylist()


@pytest.mark.parametrize(
    "options",
    [
        {"offset": -1},
        {"offset": 1.5},
        {"offset": True},
        {"max_distance": "1"},
        {"max_distance": np.nan},
    ],
)
def test_invalid_page_is_rejected(index, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))} is"):
        index.search(indexed="beach/137.jpg", **options)
