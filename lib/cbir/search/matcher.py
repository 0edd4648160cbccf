"""The steps of a match: route, scan, vote, verify.

`Index` runs them in sequence, and a job runs each in its own tasks. Both return the same rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbir.arrays import iterate_runs
from cbir.config import SearchOptions
from cbir.images.crop import Crop
from cbir.matching.keypoints.features import QUERY_DECODE_SIZE, ImageKeypoints, extract_keypoints
from cbir.matching.keypoints.postings import (
    VOTE,
    choose_max_distance,
    list_terms,
    route_codes,
    scan_words,
)
from cbir.matching.keypoints.verification import Match, verify_match
from cbir.matching.keypoints.voting import rank_candidates
from cbir.search.columns import Column, append_columns, read_columns
from cbir.search.indexed import IndexedImage, QueryImage, open_query_image, require_addresses
from cbir.search.searcher import Searcher
from cbir.store.keypoint_reader import KeypointReader
from cbir.store.rows import RowReader

_BOX = pa.list_(pa.int32())
MATCH = pa.schema(
    [
        ("query", pa.string()),
        ("rank", pa.int32()),
        ("path", pa.string()),
        ("label", pa.string()),
        ("inliers", pa.int32()),
        ("coverage", pa.float64()),
        ("mirrored", pa.bool_()),
        ("rotation", pa.float64()),
        ("query_box", _BOX),
        ("match_box", _BOX),
    ]
)

QUERIES_PER_BLOCK = 128  # which share each pass over the postings

_KEYPOINT_STRIDE = 1024  # in a block, keypoint `i` of query `q` has the number `q * stride + i`
_MAX_REJECTION_COUNT = 5  # of a query's candidates, in the order of their votes
_MIN_VERIFIED_COUNT = 8  # so that the best match is the same for any small k
_MIN_VOTES_PER_WORD = 24
_FILTERED_VOTES_PER_WORD = 1024  # since the filter applies after the scan

type AddressedMatch = tuple[int, Match]


class Matcher:
    """Finds up to `k` matches for each query, among the images that meet `where`."""

    def __init__(self, row_reader: RowReader, k: int, where: str | tuple[str, ...] = ()) -> None:
        self.row_reader, self.snapshot = row_reader, row_reader.snapshot
        self.centroids = self.snapshot.keypoint_centroids  # raises if there are no keypoints
        self._searcher = Searcher(row_reader, SearchOptions(k, rerank="none", where=where))
        self.k, self.where = k, self._searcher.options.where
        self.reader = KeypointReader(row_reader)
        self._max_distance = choose_max_distance(self.snapshot.manifest.image_count)
        self._vote_count = max(
            2 * k, _FILTERED_VOTES_PER_WORD if self.where else _MIN_VOTES_PER_WORD
        )

    def route_block(self, queries: Sequence[ImageKeypoints]) -> NDArray[Any]:
        """Return the `PROBE` records of `queries`, of which there is at least one, by cluster."""
        codes = [list_terms(query)[0] for query in queries]
        numbers = [
            index * _KEYPOINT_STRIDE + np.arange(len(each)) for index, each in enumerate(codes)
        ]
        probes = route_codes(np.concatenate(codes), self.centroids)
        probes["keypoint"] = np.concatenate(numbers)[probes["keypoint"]]
        return probes

    def scan_clusters(self, probes: NDArray[Any]) -> NDArray[Any]:
        """Return the `VOTE` records of `probes`, in their order."""
        clusters = probes["cluster"]
        runs = {int(clusters[start]): probes[start:stop] for start, stop in iterate_runs(clusters)}
        votes = [
            scan_words(*each, self._max_distance, self._vote_count)
            for each in self.reader.iterate_postings(runs)
        ]
        return np.frombuffer(b"".join(votes), VOTE)  # `np.concatenate` copies field by field

    def verify_block(
        self, queries: Sequence[ImageKeypoints], votes: NDArray[Any]
    ) -> Iterator[list[AddressedMatch]]:
        """Yield the matches of each query, with the most inliers first."""
        for query, addresses in zip(queries, self.list_candidates(queries, votes), strict=True):
            yield self.verify_candidates(query, addresses)

    def list_candidates(
        self, queries: Sequence[ImageKeypoints], votes: NDArray[Any]
    ) -> Iterator[Iterator[int]]:
        """Yield the addresses that the votes nominate for each query, best first."""
        query_indices = (votes["keypoint"] // _KEYPOINT_STRIDE).astype(np.uint16)
        order = query_indices.argsort(kind="stable")
        offsets = np.searchsorted(query_indices[order], np.arange(len(queries) + 1))
        for index, query in enumerate(queries):
            query_votes = votes.take(order[offsets[index] : offsets[index + 1]])
            query_votes["keypoint"] %= _KEYPOINT_STRIDE
            keys = rank_candidates(list_terms(query)[1], query_votes, self._max_distance).tolist()
            addresses = (address for key in keys for address in self.reader.find_addresses(key))
            yield filter(self._meets_conditions, addresses)

    def verify_candidates(
        self, query: ImageKeypoints, addresses: Iterable[int], allows_views: bool = True
    ) -> list[AddressedMatch]:
        matches, rejection_count = [], 0
        for address in addresses:
            stored = self.reader.read_keypoints(address)
            if match := stored and verify_match(query, stored, allows_views):
                matches.append((address, match))
            rejection_count += not match
            if rejection_count == _MAX_REJECTION_COUNT or len(matches) == max(
                self.k, _MIN_VERIFIED_COUNT
            ):
                break
        return sorted(matches, key=lambda each: -each[1].inlier_count)[: self.k]

    def build_match_table(
        self,
        names: Iterable[str],
        results: Iterable[list[AddressedMatch]],
        columns: Sequence[Column] = (),
    ) -> pa.Table:
        """Return `MATCH` rows. A query with no match has one row, with only its name."""
        rows: list[dict[str, Any]] = []
        addresses_by_row = {}
        for name, matches in zip(names, results, strict=True):
            rows += [] if matches else [{"query": name}]
            for rank, (address, match) in enumerate(matches, 1):
                path, label = self.reader.read_values(address, ["path", "label"])
                addresses_by_row[len(rows)] = address
                rows.append(dict(zip(MATCH.names, (name, rank, path, label, *match), strict=True)))
        table = pa.Table.from_pylist(rows, MATCH)
        if not columns:
            return table
        addresses = np.fromiter(addresses_by_row.values(), np.int64)
        is_match = np.isin(np.arange(len(rows)), list(addresses_by_row))
        indices = pa.array(is_match.cumsum() - 1, mask=~is_match)
        return append_columns(
            table, read_columns(self.row_reader, addresses, columns).take(indices)
        )

    def read_query(self, image: QueryImage, crop: Crop | None) -> ImageKeypoints:
        """Return the keypoints of `image`. Those of a whole indexed image are already stored."""
        if isinstance(image, IndexedImage) and not crop:
            address = int(require_addresses(self.row_reader, [image.path])[0])
            if stored := self.reader.read_keypoints(address):
                return stored
        decoded = open_query_image(self.row_reader, image, QUERY_DECODE_SIZE, crop)
        return extract_keypoints(decoded, is_query=True)

    def _meets_conditions(self, address: int) -> bool:
        if not self.where:
            return True
        segment_index, row_index = self.snapshot.locate_address(address)
        return row_index in self._searcher.partition_loader.get_matching_rows(segment_index)


def match_images(
    matcher: Matcher, images: Iterable[QueryImage], crop: Crop | None
) -> Iterator[list[AddressedMatch]]:
    """Yield the matches of each of `images`. A `query_box` is in the whole image, not in `crop`."""
    for block in batched(images, QUERIES_PER_BLOCK):
        queries = [matcher.read_query(image, crop) for image in block]
        votes = matcher.scan_clusters(matcher.route_block(queries))
        for matches in matcher.verify_block(queries, votes):
            yield [(address, _shift_query_box(match, crop)) for address, match in matches]


def _shift_query_box(match: Match, crop: Crop | None) -> Match:
    x, y = crop[:2] if crop else (0, 0)
    left, top, right, bottom = match.query_box
    return match._replace(query_box=(left + x, top + y, right + x, bottom + y))
