"""The three steps of a query: route, scan, rank.

`Index` runs them in sequence. `batch` runs each in its own set of tasks, so both return the same
rows.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbir.arrays import Floats, Ints, Pixels, iterate_runs
from cbir.config import SearchOptions
from cbir.errors import UsageError
from cbir.knn.calibration import (
    CALIBRATED_K_VALUES,
    DEFAULT_RECALL,
    Calibration,
    get_min_row_count,
    iterate_depths,
)
from cbir.knn.candidates import Candidates
from cbir.knn.metrics import COVARIANCE_METRIC_NAMES, create_metric
from cbir.knn.routing import (
    ROUTED_METRIC_NAMES,
    TEXT_ROUTING_NAME,
    ProbeRule,
    Router,
    Routes,
    concatenate_routes,
    create_router,
)
from cbir.knn.scan import DEFAULT_CHUNK_BYTES, group_probes_by_cluster, scan_partitions
from cbir.ranking.feedback import adapt_to_text, refine_query
from cbir.ranking.rerankers import (
    DiffusionReranker,
    IdentityReranker,
    RegionsReranker,
    create_reranker,
)
from cbir.search.columns import Column, append_columns, read_columns
from cbir.search.filters import parse_condition
from cbir.search.hits import Hits, append_new_hits, concatenate_hits
from cbir.search.partitions import PartitionLoader
from cbir.store.rows import RowReader

HIT = pa.schema(
    [
        ("query", pa.string()),
        ("rank", pa.int32()),
        ("path", pa.string()),
        ("label", pa.string()),
        ("distance", pa.float64()),
    ]
)

_HIT_NAMES = HIT.names
_RERANKED_DEPTH = CALIBRATED_K_VALUES[-1]

# The peak memory of route, scan and rank.
_BYTES_PER_CANDIDATE = 160
_BYTES_PER_PROBE = 100
_BYTES_PER_COLUMN = 16  # a metric may transform a query, in float64
_MIN_BUFFER_BYTES = 8 << 20
_MIN_QUERIES_PER_THREAD = 256  # below this, starting a thread costs more than it saves


@dataclass(frozen=True)
class GraphSearchOptions(SearchOptions):
    """A search for the k-nearest-neighbour graph of an index.

    Of the rows of a segment that have one `hash`, only the first is a candidate, so that copies do
    not fill the top k. The caller reads the vectors of the hits.
    """


@dataclass(frozen=True)
class TextSearchOptions(SearchOptions):
    """A search whose queries are embedded texts, which lie apart from all the indexed vectors.

    They have their own routing. They are not re-ranked, as a text has no mutual neighbours.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rerank == "regions":
            raise UsageError("rerank 'regions' compares pixels, so it needs images, not text")
        if self.metric.lower() not in ROUTED_METRIC_NAMES:
            raise UsageError(
                f"metric {self.metric!r} does not compare a text with an image; choose from "
                + ", ".join(ROUTED_METRIC_NAMES)
            )
        object.__setattr__(self, "rerank", "none")


@dataclass(frozen=True)
class Queries:
    """One row per query. `descriptors` and `thumbnails` are None unless the searcher reads them."""

    vectors: Floats
    descriptors: Floats | None = None
    thumbnails: Pixels | None = None

    def __len__(self) -> int:
        return len(self.vectors)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: array for name, array in arrays.items() if array is not None}

    def __getitem__(self, indices: slice | Ints) -> Queries:
        return Queries(**{name: array[indices] for name, array in self.to_arrays().items()})


class Searcher:
    """Searches the snapshot of `row_reader` with `options`.

    `thread_count` threads share the cache for their buffers, and `regions` re-ranks on that many.
    """

    def __init__(
        self, row_reader: RowReader, options: SearchOptions, thread_count: int = 1
    ) -> None:
        self.row_reader = row_reader
        self.options = options
        self._thread_count = thread_count
        self.snapshot = snapshot = row_reader.snapshot
        self.reads_texts = isinstance(options, TextSearchOptions)
        if self.reads_texts:
            snapshot.extractor.get_text_encoder()  # raises if there is none
        row_reader.prefetch_layout()
        needs_covariance = options.metric.lower() in COVARIANCE_METRIC_NAMES
        covariance = snapshot.covariance if needs_covariance else None
        self.metric = create_metric(options.metric, p=options.p, covariance=covariance)
        # The buffers of all the threads of a search take at most a quarter of the cache.
        self._buffer_bytes = max(row_reader.cache.max_bytes // 4 // thread_count, _MIN_BUFFER_BYTES)
        metadata_types = {column[0]: column[1] for column in snapshot.manifest.metadata_columns}
        self.conditions = tuple(parse_condition(text, metadata_types) for text in options.where)
        self.skips_copies = isinstance(options, GraphSearchOptions)
        self.partition_loader = PartitionLoader(
            row_reader, self.metric, self.conditions, self.skips_copies
        )
        if any(condition.comparison.ambiguous_values for condition in self.conditions):
            self.partition_loader.check_conditions()
            # Tasks receive `self.options`. With its values quoted, they do not repeat the check.
            where = tuple(condition.comparison.format_quoted() for condition in self.conditions)
            self.options = replace(options, where=where)
        self.reranker = create_reranker(options, snapshot.has_images, thread_count)
        self.uses_diffusion = isinstance(self.reranker, DiffusionReranker)
        self.reranked_count = self.reranker.get_reranked_count(snapshot.manifest.image_count)
        self.reads_thumbnails = isinstance(self.reranker, RegionsReranker)
        self.reads_descriptors = self.partition_loader.reads_descriptors

    @cached_property
    def candidate_count(self) -> int:
        """The number of candidates per query that the scan passes to the re-ranker."""
        image_count = max(self.snapshot.manifest.image_count, 1)
        return min(max(self.options.k, self.reranked_count), image_count)

    @cached_property
    def depth(self) -> int:
        """The k that the probes are chosen for. All re-ranked hits come from the same probes."""
        if self.options.k <= self.reranked_count:
            return _RERANKED_DEPTH
        return next(depth for depth in iterate_depths() if depth >= self.options.k)

    @cached_property
    def probes_depend_on_k(self) -> bool:
        rule = self._get_probe_rule(CALIBRATED_K_VALUES[0])
        return self.options.probes is None and rule.count < self.snapshot.manifest.cluster_count

    @cached_property
    def head_searcher(self) -> Searcher | None:
        """For a k above `reranked_count`, the search whose hits come first, as with a small k."""
        if not 0 < self.reranked_count < self.options.k or not self.probes_depend_on_k:
            return None
        options = replace(self.options, k=self.reranked_count)
        return Searcher(self.row_reader, options, self._thread_count)

    @cached_property
    def reads_candidate_vectors(self) -> bool:
        return self.skips_copies or (self.uses_diffusion and not self.head_searcher)

    @cached_property
    def probe_rule(self) -> ProbeRule:
        return self._get_probe_rule(self.depth)

    def _get_probe_rule(self, depth: int) -> ProbeRule:
        manifest, options = self.snapshot.manifest, self.options
        metric_name = TEXT_ROUTING_NAME if self.reads_texts else self.metric.name
        rule = None
        if options.probes is None:
            if metric_name == "cosine" and self.snapshot.has_images and not manifest.probe_margins:
                metric_name = "euclidean"  # which orders unit vectors in the same way
            calibration = Calibration(manifest.probe_counts, manifest.probe_margins)
            rule = calibration.get_probe_rule(metric_name, depth, options.recall or DEFAULT_RECALL)
        elif options.probes != "all":
            rule = ProbeRule(min(int(options.probes), manifest.cluster_count))
        return rule or ProbeRule(manifest.cluster_count)

    @cached_property
    def min_row_count(self) -> int:
        """A query probes more clusters than `probe_rule` selects until they have this many rows."""
        if self.options.probes is not None:
            return 0
        return max(self.candidate_count, get_min_row_count(self.depth))

    @cached_property
    def query_batch_size(self) -> int:
        """The number of queries whose candidates fill the buffers."""
        return max(self._buffer_bytes // 2 // self._query_bytes, 1)

    @cached_property
    def _query_bytes(self) -> int:
        column_bytes = _BYTES_PER_COLUMN * self.snapshot.manifest.dimension_count
        return _BYTES_PER_CANDIDATE * self.candidate_count + column_bytes

    @cached_property
    def _router(self) -> Router:
        name = self.metric.name if self.metric.name in ROUTED_METRIC_NAMES else "euclidean"
        name = TEXT_ROUTING_NAME if self.reads_texts else name
        loader = self.partition_loader
        return self.row_reader.cache.get(
            f"router {name}",
            lambda: create_router(self.snapshot.model.centroids, loader.get_cluster_sizes(), name),
        )

    def search_on_threads(self, queries: Queries) -> Hits:
        def search_span(bounds: tuple[int, int]) -> Hits:
            hits = self.search_queries(queries[slice(*bounds)])
            return hits._replace(query_indices=hits.query_indices + bounds[0])

        thread_count = min(self._thread_count, len(queries) // _MIN_QUERIES_PER_THREAD)
        if thread_count < 2:
            return self.search_queries(queries)
        offsets = np.linspace(0, len(queries), thread_count + 1, dtype=int).tolist()
        with ThreadPoolExecutor(thread_count) as pool:
            return concatenate_hits(list(pool.map(search_span, pairwise(offsets))))

    def search_queries(self, queries: Queries) -> Hits:
        batches, cache = [], self.row_reader.cache
        for span, routes in self.iterate_routes(queries):
            batch = queries if span.stop - span.start == len(queries) else queries[span]
            byte_count = self._query_bytes * len(batch) + _BYTES_PER_PROBE * len(routes.clusters)
            is_reserved = cache.reserve_bytes(byte_count)
            try:
                hits = self.rank(batch, self.scan(batch, routes))
            finally:
                cache.release_bytes(byte_count * is_reserved)
            if batch is queries:
                return hits
            batches.append(hits._replace(query_indices=hits.query_indices + span.start))
        return concatenate_hits(batches)

    def iterate_routes(self, queries: Queries) -> Iterator[tuple[slice, Routes]]:
        """Split `queries` into one or more batches that fit the buffers, and route each.

        A query may probe any number of clusters, so they are routed a few at a time.
        """
        max_probe_count = self._buffer_bytes // 2 // _BYTES_PER_PROBE
        probes_per_query = self.snapshot.manifest.cluster_count
        if self.probe_rule.margin is None and not self.conditions:
            probes_per_query = self.probe_rule.count
        step = max(min(max_probe_count // 2 // probes_per_query, self.query_batch_size), 1)
        if len(queries) <= step:
            yield slice(0, len(queries)), self.route(queries)
            return
        batch_start, parts, probe_count = 0, [], 0
        for start in range(0, len(queries), step):
            stop = min(start + step, len(queries))
            query_indices, clusters = self.route(queries[start:stop])
            parts.append(Routes(query_indices + (start - batch_start), clusters))
            probe_count += len(clusters)
            if (
                stop == len(queries)
                or stop + step - batch_start > self.query_batch_size
                or probe_count + step * probes_per_query > max_probe_count
            ):
                routes, parts, probe_count = concatenate_routes(parts), [], 0
                yield slice(batch_start, stop), routes
                batch_start = stop

    def refine_queries(self, queries: Queries, positives: Floats, negatives: Floats) -> Queries:
        """Return each of `queries` moved toward `positives` and away from `negatives`."""
        if self.reads_descriptors or self.reads_thumbnails:
            raise UsageError(
                "`like` and `unlike` adjust the query vector, which jaccard and regions do not "
                "rank by; choose another metric or re-ranker"
            )
        if self.reads_texts:
            mean = self.snapshot.model.centroids.mean(0)
            positives, negatives = (adapt_to_text(each, mean) for each in (positives, negatives))
        refined = [refine_query(vector, positives, negatives) for vector in queries.vectors]
        return replace(queries, vectors=np.array(refined).reshape(queries.vectors.shape))

    def measure_hits(self, queries: Queries, hits: Hits) -> Hits:
        """Return `hits` with their distances to `queries`."""
        distances = np.empty_like(hits.distances)
        for start, stop in iterate_runs(hits.query_indices):
            vectors = self.row_reader.read_vectors(hits.addresses[start:stop])
            query = queries.vectors[hits.query_indices[start]]
            distances[start:stop] = self.metric.compute_distances(query, vectors)
        return hits._replace(distances=distances)

    def route(self, queries: Queries) -> Routes:
        """Return the clusters to probe for each of `queries`."""
        if not self.snapshot.manifest.image_count or not queries:
            return Routes(np.empty(0, np.int64), np.empty(0, np.int64))
        count_matching = None
        if self.conditions:
            count_matching = partial(
                self.partition_loader.count_matching,
                list_later_clusters=partial(self._list_nearest_clusters, queries),
            )
        return self._router.route_queries(
            queries.vectors, self.probe_rule, self.min_row_count, count_matching
        )

    def _list_nearest_clusters(self, queries: Queries, total_count: int) -> Ints:
        return self._router.find_nearest_clusters(queries.vectors, total_count // len(queries))

    def scan(self, queries: Queries, routes: Routes) -> Candidates:
        """Return the nearest rows to each of `queries` in the clusters of `routes`."""
        manifest, segment_indices = self.snapshot.manifest, self.snapshot.segment_indices_by_cluster
        # `nearest_first` scans a cluster twice, which is faster only if it stays in the cache.
        required_bytes = 8 * manifest.image_count * manifest.dimension_count
        fits_in_cache = required_bytes < self.row_reader.cache.max_bytes
        cluster_probes = group_probes_by_cluster(
            *routes, nearest_first=fits_in_cache and not self.reads_descriptors
        )
        segment_probes = (
            (segment_index, query_indices)
            for cluster, query_indices in cluster_probes
            for segment_index in segment_indices[cluster]
        )
        query_matrix = self.partition_loader.select_metric_columns(
            queries.vectors if queries.descriptors is None else queries.descriptors
        )
        partition_probes = self.partition_loader.iterate_partitions(segment_probes)
        chunk_bytes = min(self._buffer_bytes // 4, DEFAULT_CHUNK_BYTES)
        return scan_partitions(
            query_matrix, self.candidate_count, self.metric, partition_probes, chunk_bytes
        )

    def rank(self, queries: Queries, candidates: Candidates) -> Hits:
        """Break ties in `candidates` by path, re-rank them, and keep each query's top k."""
        candidates = candidates.take_top_k(self.candidate_count, self.row_reader.read_paths)
        query_indices = candidates.query_indices
        ranks = np.arange(len(query_indices)) - candidates.offsets[query_indices] + 1
        is_hit = ranks <= self.options.k
        reranker = IdentityReranker() if self.head_searcher else self.reranker
        order = reranker.order_candidates(queries, candidates, self.row_reader)[is_hit]
        addresses, distances = candidates.addresses[order], candidates.distances[order]
        hits = Hits(query_indices[is_hit], ranks[is_hit], addresses, distances)
        if self.head_searcher:
            return append_new_hits(self.head_searcher.search_queries(queries), hits, self.options.k)
        return hits

    def build_hit_table(
        self, hits: Hits, query_names: pa.Array | Ints, columns: Sequence[Column] = ()
    ) -> pa.Table:
        """Return `hits` as the public result table. `query_names` has one name per query."""
        paths, labels = self.row_reader.take_columns(hits.addresses, "path", "label")
        arrays = [query_names.take(hits.query_indices), hits.ranks.astype(np.int32), paths, labels]
        table = pa.table([*arrays, hits.distances], _HIT_NAMES)
        if not columns:
            return table
        return append_columns(table, read_columns(self.row_reader, hits.addresses, columns))

    def read_stored_queries(self, addresses: Ints) -> Queries:
        """Return the rows at `addresses` as queries, without reading their source files."""
        return Queries(
            self.row_reader.read_vectors(addresses),
            self.row_reader.read_descriptors(addresses) if self.reads_descriptors else None,
            self.row_reader.read_thumbnails(addresses) if self.reads_thumbnails else None,
        )
