"""Apply a diff to the vectors table: mark deleted rows, and write deltas and merged files."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbir.executors.base import Dataset, Executor, Tables, pad_columns
from cbir.pipelines.indexing import vector_files
from cbir.pipelines.indexing.diff import (
    RELABELLED,
    REMOVED,
    REPLACED,
    TOUCHED,
    UNCHANGED,
    SnapshotDiff,
)
from cbir.pipelines.indexing.merge_policy import choose_files_to_merge
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.job import Job
from cbir.pipelines.operations import (
    choose_partition_count,
    count_values,
    filter_by_value,
    has_value,
    map_tables,
    set_columns,
)
from cbir.store.file_list import ListedFile, encode_deletion_vector
from cbir.store.manifest import FORMAT
from cbir.store.segments import SegmentKey, get_segment_key, group_by_segment
from cbir.store.snapshot import Snapshot

# A row in one of these states is deleted from its file, and written again to its segment.
_REWRITTEN_STATES = (RELABELLED, TOUCHED)
_DELETED_STATES = (REPLACED, REMOVED, *_REWRITTEN_STATES)
_DELETION = pa.schema(
    [("file_index", pa.int32()), ("deletion_vector", pa.binary()), ("rewritten_count", pa.int64())]
)


def update_vector_files(
    job: Job, plan: IndexPlan, base: Snapshot, diff: SnapshotDiff, new_rows: Dataset
) -> list[ListedFile]:
    """Return the files of the updated table. `new_rows` have their `vector` and `cluster`."""
    executor, manifest = job.executor, base.manifest
    files, new_counts = _mark_deleted_rows(executor, base.vector_files, diff)
    segments = group_by_segment(file for file in files if file.live_count)
    live_counts = new_counts.copy()
    for key, segment_files in segments.items():
        live_counts[key] += sum(file.live_count for file in segment_files)

    cluster_counts = count_values(executor, new_rows, "cluster")
    max_row_count = vector_files.get_max_row_count(manifest.dimension_count)
    open_segments = np.zeros(manifest.cluster_count, np.int32)
    for key in choose_open_segments(live_counts, cluster_counts, max_row_count):
        open_segments[key.cluster] = key.number
        new_counts[key] += cluster_counts[key.cluster]

    # All files have the same columns, and format 1 has another function for `digest`.
    if diff.metadata_columns != manifest.metadata_columns or manifest.format_version < FORMAT:
        merged_files = [file for file in files if file.live_count]
    else:
        change_count = diff.state_counts.total() - diff.state_counts[UNCHANGED]
        merged_files = choose_files_to_merge(segments, new_counts, change_count)
    merged_names = {file.name for file in merged_files}
    retained_files = [file for file in files if file.live_count and file.name not in merged_names]

    expected_counts = _count_by_cluster(merged_files)
    for key, count in new_counts.items():
        expected_counts[key.cluster] += count
    if not expected_counts.total():
        return retained_files
    rows = _select_rows_to_write(executor, diff, new_rows, open_segments, files, merged_names)
    written_files = vector_files.write_vector_files(
        job, plan.run, rows, expected_counts.total(), manifest.dimension_count, base
    )
    if _count_by_cluster(written_files) != expected_counts:
        raise plan.create_unstable_source_error()
    return [*retained_files, *written_files]


def choose_open_segments(
    live_counts: Mapping[SegmentKey, int], new_counts: Mapping[int, int], max_row_count: int
) -> list[SegmentKey]:
    """Return the segment that takes each cluster's new rows: its smallest, or else a new one."""
    keys_by_cluster: dict[int, list[SegmentKey]] = {cluster: [] for cluster in new_counts}
    for key in sorted(live_counts):
        if key.cluster in keys_by_cluster:
            keys_by_cluster[key.cluster].append(key)
    open_keys = []
    for cluster, keys in keys_by_cluster.items():
        smallest = min(keys, key=live_counts.__getitem__, default=None)
        if smallest and live_counts[smallest] + new_counts[cluster] <= max_row_count:
            open_keys.append(smallest)
        else:
            open_keys.append(SegmentKey(cluster, keys[-1].number + 1 if keys else 0))
    return open_keys


def _mark_deleted_rows(
    executor: Executor, files: list[ListedFile], diff: SnapshotDiff
) -> tuple[list[ListedFile], Counter[SegmentKey]]:
    """Return `files` with their new deletion vectors, and each segment's rewritten row count."""
    files, rewritten_counts = list(files), Counter[SegmentKey]()
    if not (row_count := sum(diff.state_counts[state] for state in _DELETED_STATES)):
        return files, rewritten_counts
    file_row_counts = np.array([file.row_count for file in files])

    def build_deletion_vectors(rows: pa.Table) -> Tables:
        rows = set_columns(rows, is_rewritten=has_value(rows["state"], *_REWRITTEN_STATES))
        groups = rows.group_by("file_index", use_threads=False).aggregate(
            [("file_row", "list"), ("is_rewritten", "sum")]
        )
        vectors = [
            encode_deletion_vector(file_row_counts[index.as_py()], row_indices.values.to_numpy())
            for index, row_indices in zip(
                groups["file_index"], groups["file_row_list"], strict=True
            )
        ]
        yield pa.table([groups["file_index"], vectors, groups["is_rewritten_sum"]], _DELETION.names)

    rows = executor.select_columns(diff.rows, ["state", "file_index", "file_row"])
    rows = filter_by_value(executor, rows, "state", *_DELETED_STATES)
    partition_count = choose_partition_count(executor, row_count)
    deletions = executor.collect(
        executor.cogroup([rows], "file_index", partition_count, build_deletion_vectors, _DELETION)
    )
    for index, vector, rewritten_count in zip(*deletions.to_pydict().values(), strict=True):
        files[index] = files[index].delete_rows(vector)
        if rewritten_count:
            rewritten_counts[get_segment_key(files[index])] += rewritten_count
    return files, rewritten_counts


def _select_rows_to_write(
    executor: Executor,
    diff: SnapshotDiff,
    new_rows: Dataset,
    open_segments: NDArray[np.int32],
    files: list[ListedFile],
    merged_names: set[str],
) -> Dataset:
    """Return `new_rows`, and the stored rows to write again, each with its `segment`."""
    is_merged = np.array([file.name in merged_names for file in files], bool)
    file_segments = np.array([file.segment for file in files], np.int32)
    row_schema = new_rows.schema.append(vector_files.SEGMENT)

    def assign_new_rows(rows: pa.Table) -> pa.Table:
        return set_columns(rows, segment=open_segments[rows["cluster"].to_numpy()])

    def select_stored_rows(rows: pa.Table) -> pa.Table:
        is_copied = pc.and_kleene(
            has_value(rows["state"], UNCHANGED), pc.take(is_merged, rows["file_index"])
        )
        rows = rows.filter(pc.or_kleene(is_copied, has_value(rows["state"], *_REWRITTEN_STATES)))
        rows = set_columns(rows, segment=pc.take(file_segments, rows["file_index"]))
        return pad_columns(rows, row_schema)

    names = [name for name in new_rows.schema.names if name != "vector"]
    stored_rows = executor.select_columns(diff.rows, names)
    return executor.concatenate(
        [
            map_tables(executor, new_rows, assign_new_rows, row_schema),
            map_tables(executor, stored_rows, select_stored_rows, row_schema),
        ]
    )


def _count_by_cluster(files: list[ListedFile]) -> Counter[int]:
    counts = Counter[int]()
    for file in files:
        counts[file.cluster or 0] += file.live_count
    return counts
