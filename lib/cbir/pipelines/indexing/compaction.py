"""Rewrite the files of the images table that hold mostly dead rows, or are small and many."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import iterate_runs
from cbir.executors.base import Tables
from cbir.pipelines.indexing.diff import TOUCHED, UNCHANGED, SnapshotDiff
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.job import Job
from cbir.pipelines.operations import count_values, filter_rows, has_value, map_tables, set_columns
from cbir.store import layout
from cbir.store.file_list import ListedFile
from cbir.store.journal import get_image_schema, write_images
from cbir.store.layout import Run
from cbir.store.rows import read_image_rows
from cbir.store.snapshot import Snapshot

TARGET_ROW_COUNT = 4096
SMALL_FILE_ROW_COUNT = 256
MAX_SMALL_FILE_COUNT = 32


def compact_images(job: Job, plan: IndexPlan, base: Snapshot, diff: SnapshotDiff) -> SnapshotDiff:
    """Copy the live rows of such files to new ones, and return `diff` with their new positions."""
    run, files = plan.run, base.get_table_files("images")
    part_tag = layout.KEYPOINTS_TAG if plan.settings.keypoints_version else ""
    groups = group_parts([file for file in files if part_tag in file.name], diff.part_counts)
    if not groups:
        return diff
    job.start_stage("compact", "Compacting")
    executor = job.executor
    # The driver names the new files and tasks sort their rows, so a retry writes the same files.
    new_parts = [run.generate_file_name("images", tag=part_tag) for _ in groups]
    old_parts = pa.array([part for group in groups for part in group])
    group_indices = pa.array(np.repeat(np.arange(len(groups)), list(map(len, groups))))

    def select_rows_to_compact(rows: pa.Table) -> pa.Table:
        indices = group_indices.take(pc.index_in(rows["part"], old_parts))
        return set_columns(rows, group=indices).filter(indices.is_valid())

    def rewrite_group(rows: pa.Table) -> Tables:
        yield _copy_rows(run, new_parts[rows["group"][0].as_py()], rows)

    grouped_schema = diff.rows.schema.append(pa.field("group", pa.int64()))
    rows_to_compact = map_tables(executor, diff.rows, select_rows_to_compact, grouped_schema)
    moved_rows = executor.cogroup(
        [rows_to_compact], "group", len(groups), rewrite_group, diff.rows.schema
    )
    other_rows = filter_rows(
        executor, diff.rows, lambda rows: pc.invert(pc.is_in(rows["part"], old_parts))
    )
    rows = executor.concatenate([other_rows, executor.materialize(moved_rows)])
    state_counts = count_values(executor, rows, "state")  # unchanged rows have become touched
    part_counts = diff.part_counts.copy()
    for new_part, group in zip(new_parts, groups, strict=True):
        part_counts[new_part] = sum(map(part_counts.pop, group))
    return replace(diff, rows=rows, state_counts=state_counts, part_counts=part_counts)


def group_parts(files: Sequence[ListedFile], live_counts: Counter[str]) -> list[list[str]]:
    """Return the names of the `files` to compact, in groups that each become one file."""
    live_files = [file for file in files if live_counts[file.name]]
    small_names = {
        file.name for file in live_files if live_counts[file.name] < SMALL_FILE_ROW_COUNT
    }
    names = {file.name for file in live_files if live_counts[file.name] < file.row_count / 2}
    if len(small_names) > MAX_SMALL_FILE_COUNT:
        names |= small_names
    groups: list[list[str]] = []
    row_count = TARGET_ROW_COUNT
    for name in sorted(names):
        if row_count >= TARGET_ROW_COUNT:
            groups.append([])
            row_count = 0
        groups[-1].append(name)
        row_count += live_counts[name]
    return groups


def _copy_rows(run: Run, new_part: str, rows: pa.Table) -> pa.Table:
    rows = rows.sort_by([("part", "ascending"), ("row", "ascending"), ("path", "ascending")])
    parts, row_indices = rows["part"].to_numpy(), rows["row"].to_numpy()
    names = get_image_schema(new_part).names
    images = (
        read_image_rows(run.directory, parts[start], row_indices[start:stop], names)
        for start, stop in iterate_runs(parts)
    )
    write_images(run, new_part, pa.concat_tables(images))
    state = pc.if_else(has_value(rows["state"], UNCHANGED), TOUCHED, rows["state"])
    return set_columns(rows, part=new_part, row=np.arange(len(rows)), state=state)
