"""The files of the keypoints table. Each has a row for every visual word of its cluster."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbir.arrays import Ints, bytes_to_matrix, matrix_to_bytes, to_contiguous
from cbir.filesystem import Directory
from cbir.matching.keypoints.codes import Codes
from cbir.matching.keypoints.postings import Postings
from cbir.store import layout, parquet, schema
from cbir.store.file_list import ListedFile
from cbir.store.layout import Run

WORDS_PER_ROW_GROUP = 64
POSTING_BYTES = 28

_KEY_ID_BIT_COUNT = 43  # a cluster number takes the other 20 bits of a positive int64
_COLUMN_TYPES: dict[str, Any] = {"codes": np.dtype(("<u8", 2)), "frames": "<u4", "keys": "<i8"}


def compute_keys(clusters: NDArray[np.integer] | int, ids: Ints) -> Ints:
    """Return the keys of rows of the vectors table. A key names the cluster that has its row."""
    return np.asarray(clusters, np.int64) << _KEY_ID_BIT_COUNT | ids >> 63 - _KEY_ID_BIT_COUNT


def get_key_cluster(key: int) -> int:
    return key >> _KEY_ID_BIT_COUNT


def write_postings(run: Run, cluster: int, words: Codes, postings: Postings) -> ListedFile:
    columns = [matrix_to_bytes(words)]
    for values in postings[1:]:
        offsets = postings.offsets * (values.nbytes // len(values))
        buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(values.reshape(-1))]
        columns.append(pa.Array.from_buffers(pa.binary(), len(words), buffers))
    name = run.generate_file_name(layout.get_cluster_directory("keypoints", cluster))
    table = pa.table(columns, schema=schema.KEYPOINTS)
    file = parquet.write_table(run.directory, name, table, cluster, WORDS_PER_ROW_GROUP)
    return ListedFile(*file, segment=0)


def read_words(directory: Directory, file: ListedFile) -> Codes:
    return _parse_words(parquet.read_table(directory, file.name, ["centroid"], file.row_count))


def read_cluster(directory: Directory, files: Sequence[ListedFile]) -> tuple[Codes, Postings]:
    """Return the words and the postings of `files`, which are of one cluster, oldest first."""
    base = parquet.read_table(directory, files[0].name, None, files[0].row_count)
    postings = _parse_postings(base, np.arange(len(base)), len(base))
    return _parse_words(base), add_deltas(directory, postings, files[1:])


def add_deltas(directory: Directory, postings: Postings, files: Sequence[ListedFile]) -> Postings:
    """Return `postings`, which are those of a whole cluster, with those of its later `files`."""
    word_count = len(postings.offsets) - 1
    tables = (parquet.read_table(directory, file.name, None, word_count) for file in files)
    deltas = [_parse_postings(table, np.arange(word_count), word_count) for table in tables]
    return Postings.merge_parts([postings, *deltas])


def read_word_postings(
    directory: Directory, files: Sequence[ListedFile], word_indices: Ints
) -> Postings:
    """Read only the row groups that hold `word_indices`. The other words get no postings."""
    word_count, row_groups = files[0].row_count, np.unique(word_indices // WORDS_PER_ROW_GROUP)
    read_indices = np.flatnonzero(np.isin(np.arange(word_count) // WORDS_PER_ROW_GROUP, row_groups))
    tables = (
        parquet.read_table(
            directory, file.name, list(_COLUMN_TYPES), word_count, row_groups.tolist()
        )
        for file in files
    )
    return Postings.merge_parts(
        [_parse_postings(each, read_indices, word_count) for each in tables]
    )


def count_files_to_merge(files: Sequence[ListedFile], posting_count: int) -> int:
    """Return how many of a cluster's newest `files` a delta of `posting_count` replaces.

    Each remaining file is over twice the size of the next, so their number is logarithmic.
    """
    sizes = [posting_count * POSTING_BYTES, *(file.byte_count for file in reversed(files))]
    # A file with no postings would still have its words.
    sizes[0] += sum(file.row_count for file in files[:1]) * POSTING_BYTES + 1024
    for count, (merged_size, size) in enumerate(zip(accumulate(sizes), sizes[1:], strict=False)):
        if size > 2 * merged_size:
            return count
    return len(files)


def _parse_words(table: pa.Table) -> Codes:
    return np.array(bytes_to_matrix(table["centroid"], np.uint64))


def _parse_postings(table: pa.Table, word_indices: Ints, word_count: int) -> Postings:
    counts = np.zeros(word_count + 1, np.int64)
    counts[word_indices + 1] = pc.binary_length(table["keys"]).to_numpy() // 8
    offsets = counts.cumsum()
    columns = (
        np.frombuffer(to_contiguous(table[name]).buffers()[2], dtype, offsets[-1])
        for name, dtype in _COLUMN_TYPES.items()
    )
    return Postings(offsets, *columns)
