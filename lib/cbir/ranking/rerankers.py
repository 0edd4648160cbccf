"""The re-rankers that `SearchOptions.rerank` selects, behind one protocol."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from cbir.arrays import Doubles, Floats, Ints, Pixels
from cbir.config import SearchOptions
from cbir.errors import UsageError
from cbir.knn.candidates import Candidates
from cbir.ranking import diffusion, regions

REGIONS_CANDIDATE_COUNT = 100
_VECTOR_BATCH_SIZE = 1 << 16
_THUMBNAIL_BATCH_SIZE = 4096


class QueryFeatures(Protocol):
    """One row per query. `thumbnails` is None unless the re-ranker reads thumbnails."""

    @property
    def vectors(self) -> Floats: ...

    @property
    def thumbnails(self) -> Pixels | None: ...


class CandidateReader(Protocol):
    """Returns the stored data of candidates by address."""

    def read_vectors(self, addresses: Ints) -> Floats: ...

    def read_thumbnails(self, addresses: Ints) -> Pixels: ...

    def get_storage_order(self, addresses: Ints) -> Ints: ...


class Reranker(Protocol):
    def get_reranked_count(self, image_count: int) -> int:
        """Return how many of the nearest candidates it reorders. That may exceed `image_count`."""

    def order_candidates(
        self, queries: QueryFeatures, candidates: Candidates, reader: CandidateReader
    ) -> Ints:
        """Return a permutation of `candidates` that puts each query's slice in rank order."""


class IdentityReranker:
    """Keeps the order by distance."""

    def get_reranked_count(self, image_count: int) -> int:
        return 0

    def order_candidates(
        self, queries: QueryFeatures, candidates: Candidates, reader: CandidateReader
    ) -> Ints:
        return np.arange(len(candidates.addresses))


class DiffusionReranker:
    """Orders by diffusion over the mutual k-nearest-neighbour graph of the candidates."""

    def get_reranked_count(self, image_count: int) -> int:
        return diffusion.MAX_RERANKED_COUNT

    def order_candidates(
        self, queries: QueryFeatures, candidates: Candidates, reader: CandidateReader
    ) -> Ints:
        order = np.arange(len(candidates.addresses))
        # One read fetches the candidate vectors of many queries.
        batch_start = batch_stop = 0
        batch: Floats = np.empty((0, 0), np.float32)
        for query_index, span in _iterate_spans(candidates):
            if span.stop > batch_stop:
                batch_start = span.start
                batch_stop = max(span.stop, span.start + _VECTOR_BATCH_SIZE)
                batch = reader.read_vectors(candidates.addresses[batch_start:batch_stop])
            order[span] = span.start + diffusion.rerank_candidates(
                queries.vectors[query_index],
                batch[span.start - batch_start : span.stop - batch_start],
                candidates.distances[span],
            )
        return order


@dataclass(frozen=True)
class RegionsReranker:
    """Orders by the CBIRC distance between thumbnails, with `thread_count` threads per query."""

    options: SearchOptions
    thread_count: int

    def get_reranked_count(self, image_count: int) -> int:
        return image_count if self.options.probes == "all" else REGIONS_CANDIDATE_COUNT

    def order_candidates(
        self, queries: QueryFeatures, candidates: Candidates, reader: CandidateReader
    ) -> Ints:
        order = np.arange(len(candidates.addresses))
        if (thumbnails := queries.thumbnails) is not None:
            for query_index, span in _iterate_spans(candidates):
                stop = span.start + self.get_reranked_count(span.stop - span.start)
                span = slice(span.start, min(span.stop, stop))
                addresses = candidates.addresses[span]
                distances = self._compute_distances(thumbnails[query_index], addresses, reader)
                order[span] = span.start + np.argsort(distances, kind="stable")
        return order

    def _compute_distances(
        self, thumbnail: Pixels, addresses: Ints, reader: CandidateReader
    ) -> Doubles:
        distances = np.empty(len(addresses))

        def compute_batch(positions: Ints) -> None:
            distances[positions] = regions.compute_distances(
                thumbnail,
                reader.read_thumbnails(addresses[positions]),
                alpha=self.options.alpha,
                threshold=self.options.threshold,
                split=self.options.split,
            )

        batch_count = -(-len(addresses) // _THUMBNAIL_BATCH_SIZE)
        batches = np.array_split(reader.get_storage_order(addresses), batch_count)
        with ThreadPoolExecutor(self.thread_count) as pool:
            list(pool.map(compute_batch, batches))
        return distances


def create_reranker(options: SearchOptions, has_images: bool, thread_count: int) -> Reranker:
    """Return the re-ranker for `options.rerank`. `has_images` is false for an index of vectors."""
    if options.rerank == "regions":
        if not has_images:
            raise UsageError("an index of vectors has no pixels for rerank 'regions'; use 'none'")
        return RegionsReranker(options, thread_count)
    return DiffusionReranker() if options.rerank == "auto" and has_images else IdentityReranker()


def _iterate_spans(candidates: Candidates) -> Iterator[tuple[int, slice]]:
    """Yield the index of each query that has candidates, with its slice of `candidates`."""
    for query_index, (start, stop) in enumerate(pairwise(candidates.offsets.tolist())):
        if stop > start:
            yield query_index, slice(start, stop)
