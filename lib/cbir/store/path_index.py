"""A hash index from a path to its address."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints

BYTES_PER_ROW = 16


def _hash_paths(paths: Sequence[str]) -> Ints:
    return np.fromiter(map(hash, paths), np.int64, len(paths))


class PathIndex:
    """Covers `segment_indices`. `segments` yields the first address and the paths of each."""

    def __init__(
        self, segment_indices: Iterable[int], segments: Iterable[tuple[int, pa.Array]]
    ) -> None:
        self.segment_indices = frozenset(segment_indices)
        chunks = [np.empty((2, 0), np.int64)]
        for offset, paths in segments:
            chunks.append(
                np.stack([_hash_paths(paths.to_pylist()), offset + np.arange(len(paths))])
            )
        entries = np.concatenate(chunks, axis=1)
        self._hashes, self._addresses = entries.take(entries[0].argsort(), axis=1)
        self.nbytes = entries.nbytes

    def find_candidates(self, paths: Sequence[str]) -> Ints:
        """Return the addresses of the rows that have the hash of one of `paths`."""
        hashes = _hash_paths(paths)
        spans = (self._hashes.searchsorted(hashes, side) for side in ("left", "right"))
        return np.concatenate(
            [
                self._addresses[:0],
                *map(self._addresses.__getitem__, map(slice, *spans, strict=True)),
            ]
        )
