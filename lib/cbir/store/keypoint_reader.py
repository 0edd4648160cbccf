"""Read a snapshot's postings and its images' keypoints, through the cache of a `RowReader`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Ints
from cbir.matching.keypoints.codes import Codes
from cbir.matching.keypoints.features import ImageKeypoints
from cbir.matching.keypoints.postings import Postings, select_words
from cbir.store import layout, posting_files
from cbir.store.file_list import ListedFile
from cbir.store.read_ahead import read_ahead
from cbir.store.rows import RowReader, read_image_rows

# Above this size, a cluster is not read whole for the few words that some queries probe.
MAX_WHOLE_CLUSTER_BYTES = 16 << 20

type Selection = tuple[Ints, Ints]  # of `select_words`


class _Cluster(NamedTuple):
    words: Codes
    postings: Postings
    files: list[ListedFile]  # that were read, perhaps for an earlier snapshot

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.postings.nbytes


class KeypointReader:
    """Set `reads_whole_clusters` if many blocks of queries will probe the same clusters."""

    def __init__(self, row_reader: RowReader) -> None:
        self._row_reader, self._cache = row_reader, row_reader.cache
        self._snapshot = snapshot = row_reader.snapshot
        self.reads_whole_clusters = False
        self._files = snapshot.keypoint_files_by_cluster
        self.cluster_bytes = {
            cluster: sum(file.byte_count for file in files)
            for cluster, files in self._files.items()
        }

    def iterate_postings(
        self, probes_by_cluster: dict[int, NDArray[Any]]
    ) -> Iterator[tuple[NDArray[Any], Selection, Postings]]:
        """Yield each cluster's probes, the words that they select, and postings for those."""

        def read_postings(cluster: int) -> tuple[NDArray[Any], Selection, Postings]:
            return self._read_postings(cluster, probes_by_cluster[cluster])

        clusters = [cluster for cluster in probes_by_cluster if cluster in self._files]
        if not self._row_reader.is_remote:
            return map(read_postings, clusters)
        return read_ahead(
            read_postings,
            clusters,
            lambda cluster: ("postings", cluster) in self._cache,
            lambda cluster: 2 * min(self.cluster_bytes[cluster], MAX_WHOLE_CLUSTER_BYTES),
            self._cache,
        )

    def find_addresses(self, key: int) -> Iterator[int]:
        """Yield the live rows that have `key`. A removed image keeps its postings, and has none."""
        snapshot, cluster = self._snapshot, posting_files.get_key_cluster(key)
        for segment_index in snapshot.segment_indices_by_cluster[cluster]:
            keys = self._cache.get(
                (segment_index, "keys"), partial(self._read_keys, segment_index, cluster)
            )
            yield from (
                snapshot.segment_offsets[segment_index] + (keys == key).nonzero()[0]
            ).tolist()

    def read_values(self, address: int, columns: list[str]) -> list[Any]:
        segment_index, row_index = self._snapshot.locate_address(address)
        arrays = self._row_reader.read_columns(segment_index, columns)
        return [array[row_index].as_py() for array in arrays]

    def read_keypoints(self, address: int) -> ImageKeypoints | None:
        """Return None for an image that has been unreachable since before `--keypoints`."""
        part, row = self.read_values(address, ["part", "row"])
        if not layout.has_keypoints(part):
            return None

        def load_record() -> memoryview:
            table = read_image_rows(self._snapshot.directory, part, np.array([row]), ["keypoints"])
            return memoryview(table[0][0].as_py())

        return ImageKeypoints.from_bytes(bytes(self._cache.get((part, row), load_record)))

    def _read_keys(self, segment_index: int, cluster: int) -> Ints:
        # One read brings the columns that a match needs next.
        columns = ["id", "part", "row", "path", "label"]
        ids = self._row_reader.read_columns(segment_index, columns)[0]
        return posting_files.compute_keys(cluster, ids.to_numpy())

    def _read_postings(
        self, cluster: int, probes: NDArray[Any]
    ) -> tuple[NDArray[Any], Selection, Postings]:
        directory, files, key = (
            self._snapshot.directory,
            self._files[cluster],
            ("postings", cluster),
        )
        is_sparse = (
            not self.reads_whole_clusters
            and self.cluster_bytes[cluster] > MAX_WHOLE_CLUSTER_BYTES
            and len(probes) * posting_files.WORDS_PER_ROW_GROUP < files[0].row_count
            and key not in self._cache
        )
        if is_sparse:
            read_words = partial(posting_files.read_words, directory, files[0])
            selection = select_words(probes, self._cache.get(("words", cluster), read_words))
            return (
                probes,
                selection,
                posting_files.read_word_postings(directory, files, selection[1]),
            )
        cached: _Cluster | None = self._cache.find(key)
        if cached is None or cached.files != files:
            if cached and cached.files == files[: len(cached.files)]:
                deltas = files[len(cached.files) :]
                postings = posting_files.add_deltas(directory, cached.postings, deltas)
                cached = _Cluster(cached.words, postings, files)
            else:
                cached = _Cluster(*posting_files.read_cluster(directory, files), files)
            self._cache.put(key, cached)
        return probes, select_words(probes, cached.words), cached.postings
