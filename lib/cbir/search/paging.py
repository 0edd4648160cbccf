"""Pages of hits that neither overlap nor leave gaps, whatever their sizes.

A search for more hits probes more clusters, and may find a row that an earlier page missed. That
would push a hit of the earlier page onto the next one. So all pages are slices of one list: the
hits of a search to each of `iterate_depths` in turn, less those that are already listed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isnan
from numbers import Integral, Real

import numpy as np

from cbir.config import SearchOptions
from cbir.errors import UsageError
from cbir.knn.calibration import iterate_depths
from cbir.search.hits import Hits, append_new_hits
from cbir.search.searcher import Queries, Searcher

_MAX_OFFSET = 2**30

type SearcherFactory = Callable[[SearchOptions], Searcher]


@dataclass(frozen=True)
class Page:
    """Skips the first `offset` of the hits that are within `max_distance` of their query."""

    offset: int = 0
    max_distance: float | None = None

    def __post_init__(self) -> None:
        offset, distance = self.offset, self.max_distance
        is_integer = isinstance(offset, Integral) and not isinstance(offset, bool)
        if not is_integer or not 0 <= offset <= _MAX_OFFSET:
            raise UsageError(f"offset is {offset!r}; give a whole number from 0 to {_MAX_OFFSET:,}")
        if distance is not None and (not isinstance(distance, Real) or isnan(distance)):
            raise UsageError(f"max_distance is {distance!r}; give a number")


def search_page(
    get_searcher: SearcherFactory,
    options: SearchOptions,
    page: Page,
    queries: Queries,
    refined_queries: Queries | None = None,
) -> Hits:
    """Return `page` of each query's hits, with `options.k` as the page size.

    With `refined_queries`, those decide the order, and the distances are to `queries`.
    """
    searcher, end = get_searcher(options), page.offset + options.k
    ranking_queries = queries if refined_queries is None else refined_queries
    listed, pending = None, np.arange(len(queries))
    for depth in _iterate_search_depths(searcher, end):
        k = min(depth, end) if page.max_distance is None else depth
        rerank = options.rerank if listed is None else "none"
        hits = get_searcher(replace(options, k=k, rerank=rerank)).search_on_threads(
            ranking_queries[pending]
        )
        hits = hits._replace(query_indices=pending[hits.query_indices])
        previous_count = 0 if listed is None else int(listed.ranks.max())
        near_hits = listed = hits if listed is None else append_new_hits(listed, hits, k)
        needs_more = np.bincount(listed.query_indices, minlength=len(queries)) == depth
        if page.max_distance is not None:
            measured = listed if refined_queries is None else searcher.measure_hits(queries, listed)
            is_near = measured.distances <= page.max_distance
            near_hits = listed.take_rows(is_near)
            if refined_queries is None:  # then a deeper hit is farther still
                needs_more[listed.query_indices[~is_near]] = False
            else:
                new_queries = near_hits.query_indices[near_hits.ranks > previous_count]
                needs_more &= np.bincount(new_queries, minlength=len(queries)) > 0
        needs_more &= np.bincount(near_hits.query_indices, minlength=len(queries)) < end
        if not len(pending := np.flatnonzero(needs_more)):
            break
    hits = _slice_page(near_hits, page.offset, end, searcher.reranked_count)
    return hits if refined_queries is None else searcher.measure_hits(queries, hits)


def _iterate_search_depths(searcher: Searcher, end: int) -> Iterator[int]:
    """If the probes are the same at any depth, the first search can go all the way to `end`."""
    first_depth = max(searcher.reranked_count, next(iterate_depths()))
    first_depth = first_depth if searcher.probes_depend_on_k else max(first_depth, end)
    yield first_depth
    yield from (depth for depth in iterate_depths() if depth > first_depth)


def _slice_page(hits: Hits, offset: int, end: int, reranked_count: int) -> Hits:
    """Return each query's `hits[offset:end]`, with those that were not re-ranked by distance."""
    positions = hits.renumber_ranks().ranks
    hits = hits.take_rows((offset < positions) & (positions <= end))
    sort_keys = np.where(hits.ranks > reranked_count, hits.distances, -np.inf)
    return hits.take_rows(np.lexsort((sort_keys, hits.query_indices))).renumber_ranks(offset + 1)
