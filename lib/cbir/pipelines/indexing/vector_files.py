"""Write files of the vectors table, under `vectors/cluster=N/`."""

from collections import Counter

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, bytes_to_matrix, iterate_runs, lists_to_matrix, matrix_to_lists
from cbir.executors.base import Dataset, SortKeys, Tables
from cbir.pipelines.job import Job
from cbir.pipelines.operations import choose_partition_count
from cbir.store import layout, parquet, schema
from cbir.store.file_list import ListedFile, build_file_table, parse_file_table
from cbir.store.layout import Run
from cbir.store.segments import SegmentKey
from cbir.store.snapshot import Snapshot

# A larger cluster is split into segments of this size, since a scan holds one segment at a time.
MAX_FILE_ROW_COUNT = 65_536
MAX_FILE_BYTES = 64 << 20
SEGMENT = schema.FILE_LIST.field("segment")

_BYTES_PER_TASK = 128 << 20


def get_max_row_count(dimension_count: int) -> int:
    """Return the limit on the live rows of a segment."""
    return max(min(MAX_FILE_ROW_COUNT, MAX_FILE_BYTES // (4 * dimension_count)), 1)


def write_vector_files(
    job: Job, run: Run, rows: Dataset, row_count: int, dimension_count: int, base: Snapshot | None
) -> list[ListedFile]:
    """Write `rows` to a file for each `cluster` and `segment`, in path order.

    Rows beyond the size of a segment go to the next segment numbers. A null `vector` is read from
    the row's `STORED_POSITION` in `base`.
    """
    executor, max_row_count = job.executor, get_max_row_count(dimension_count)
    names = [*schema.VECTOR_ROW.names, *(["metadata"] if "metadata" in rows.schema.names else [])]
    with job.track_stage("write", "Writing vectors", row_count) as counter:

        def write_partition(tables: Tables) -> Tables:
            files, file_counts = [], Counter[SegmentKey]()
            for table in split_into_files(tables, max_row_count):
                key = _get_first_key(table)
                vectors = matrix_to_lists(_get_vectors(table, base))
                name = run.generate_file_name(layout.get_cluster_directory("vectors", key.cluster))
                stored = table.select(names).add_column(2, "vector", vectors)
                file = parquet.write_table(run.directory, name, stored, key.cluster)
                files.append(ListedFile(*file, segment=key.number + file_counts[key]))
                file_counts[key] += 1
                counter.add(len(table))
            yield build_file_table(files)

        rows_per_task = _BYTES_PER_TASK // (4 * dimension_count + 200)
        task_count = choose_partition_count(executor, row_count, rows_per_task, 1000)
        position_names = ["file_index", "file_row"] if base else []
        rows = executor.select_columns(
            rows, [*names, "vector", "cluster", "segment", *position_names]
        )
        sort_keys: SortKeys = [(name, "ascending") for name in ("cluster", "segment", "path")]
        rows = executor.repartition(rows, "cluster", task_count, sort_keys)
        files = executor.map_partitions(rows, write_partition, schema.FILE_LIST)
        return parse_file_table(executor.collect(files))


def split_into_files(tables: Tables, max_row_count: int) -> Tables:
    """Regroup sorted rows into tables of one `cluster` and `segment`, up to `max_row_count`."""
    buffered = None
    for table in tables:
        keys = table["cluster"].to_numpy().astype(np.int64) << 32 | table["segment"].to_numpy()
        for start, stop in iterate_runs(keys):
            rows = table[start:stop]
            if buffered and _get_first_key(buffered) != _get_first_key(rows):
                yield buffered
                buffered = None
            buffered = pa.concat_tables([buffered, rows]) if buffered else rows
            while len(buffered) >= max_row_count:
                yield buffered[:max_row_count]
                buffered = buffered[max_row_count:]
    if buffered:
        yield buffered


def _get_first_key(rows: pa.Table) -> SegmentKey:
    return SegmentKey(rows["cluster"][0].as_py(), rows["segment"][0].as_py())


def _get_vectors(table: pa.Table, base: Snapshot | None) -> Floats:
    column = table["vector"]
    if not base or not column.null_count:
        return bytes_to_matrix(column)  # type: ignore[no-any-return]
    vectors = np.empty((len(table), base.manifest.dimension_count), np.float32)
    is_new = column.is_valid().to_numpy()
    if is_new.any():
        vectors[is_new] = bytes_to_matrix(column.drop_null())
    file_indices = np.where(is_new, -1, table["file_index"].fill_null(-1))
    file_rows = table["file_row"].fill_null(-1).to_numpy()
    for file_index in np.unique(file_indices[~is_new]).tolist():
        stored = lists_to_matrix(base.read_file(base.vector_files[file_index], ["vector"])[0])
        is_in_file = file_indices == file_index
        vectors[is_in_file] = stored[file_rows[is_in_file]]
    return vectors
