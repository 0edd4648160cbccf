"""Number the groups of copies by their saving, and stage them as the files of OUT."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Ints
from cbir.executors.base import Tables
from cbir.filesystem.output import JobOutput
from cbir.pipelines.dedup.members import MEMBER, Members
from cbir.pipelines.job import Job
from cbir.pipelines.operations import Column, build_table, join_keys, set_columns

PREVIEW_GROUP_COUNT = 300
PREVIEW_MEMBER_COUNT = 36

_TOTAL_FIELDS = [("members", pa.int64()), ("saving", pa.int64())]
GROUP_ROW = pa.schema(
    [
        ("group", pa.int64()),
        *map(MEMBER.field, ("path", "keep", "identical", "width", "height", "file_size", "side")),
        *_TOTAL_FIELDS,
        *map(MEMBER.field, ("label", "relation")),
    ]
)
_PREVIEW_ROW = GROUP_ROW.append(MEMBER.field("locator"))
_NUMBERED_ROW = _PREVIEW_ROW.append(MEMBER.field("is_first"))
_STAGED_FILE = pa.schema(
    [
        ("name", pa.string()),
        ("group_count", pa.int64()),
        ("copy_count", pa.int64()),
        ("edited_count", pa.int64()),
        ("other_count", pa.int64()),
        ("saved_bytes", pa.int64()),
    ]
)
_ROWS_PER_FILE = 1_000_000


@dataclass(frozen=True)
class StagedGroups:
    file_names: list[str]
    group_count: int
    copy_count: int
    edited_count: int
    other_count: int
    saved_bytes: int
    preview: pa.Table  # the first members of the first groups


def stage_groups(job: Job, members: Members, output: JobOutput) -> StagedGroups:
    job.start_stage("write")
    executor = job.executor

    def stage_files(tables: Tables) -> Tables:
        rows = _NUMBERED_ROW.empty_table()
        for table in tables:
            if len(rows := pa.concat_tables([rows, table])) >= _ROWS_PER_FILE:
                yield _stage_file(output, rows)
                rows = _NUMBERED_ROW.empty_table()
        if rows:
            yield _stage_file(output, rows)

    totals_schema = pa.schema([*MEMBER, *_TOTAL_FIELDS])
    rows = executor.cogroup(
        [members.rows], "keeper", members.partition_count, add_group_totals, totals_schema
    )
    rows = executor.repartition(
        rows,
        None,
        1,
        [
            ("saving", "descending"),
            ("keeper", "ascending"),
            ("is_first", "descending"),
            ("path", "ascending"),
        ],
    )
    rows = executor.materialize(executor.map_partitions(rows, _number_groups, _NUMBERED_ROW))
    files = executor.collect(executor.map_partitions(rows, stage_files, _STAGED_FILE))
    files = (files or _stage_file(output, _NUMBERED_ROW.empty_table())).to_pydict()
    return StagedGroups(
        files["name"],
        sum(files["group_count"]),
        sum(files["copy_count"]),
        sum(files["edited_count"]),
        sum(files["other_count"]),
        sum(files["saved_bytes"]),
        executor.collect(executor.map_partitions(rows, _select_preview, _PREVIEW_ROW)),
    )


def add_group_totals(members: pa.Table) -> Tables:
    """Add each group's `members` and `saving` to its rows.

    A file's bytes are freed once, and only if all of its hard links are deleted.
    """
    groups = _encode_keys(members["keeper"])
    inodes = _encode_keys(join_keys(members, ["keeper", "inode"]))
    is_deleted, link_counts = ~members["keep"].to_numpy(), members["link_count"].to_numpy()
    is_freed = is_deleted & (np.bincount(inodes, is_deleted)[inodes] >= link_counts)
    savings = np.bincount(groups, is_freed * members["file_size"].to_numpy() / link_counts)
    yield set_columns(members, members=np.bincount(groups)[groups], saving=savings.round()[groups])


def _encode_keys(keys: Column) -> Ints:
    return np.asarray(pc.index_in(keys, pc.unique(keys)), np.int64)


def _number_groups(tables: Tables) -> Tables:
    group_count = 0
    for table in tables:
        numbers = group_count + table["is_first"].to_numpy().cumsum()
        group_count = numbers[-1]
        yield set_columns(table, group=numbers)


def _stage_file(output: JobOutput, rows: pa.Table) -> pa.Table:
    savings = rows["saving"].filter(rows["is_first"]).to_pylist()
    copy_count = len(rows.filter(pc.invert(rows["keep"])))
    name = output.stage_table(rows.select(GROUP_ROW.names))
    edited_count = len(rows.filter(pc.equal(rows["relation"], "edited")))
    other_count = len(rows.filter(pc.equal(rows["side"], "other")))
    counts = len(savings), copy_count, edited_count, other_count, sum(savings)
    return build_table([(name, *counts)], _STAGED_FILE)


def _select_preview(tables: Tables) -> Tables:
    preview = _NUMBERED_ROW.empty_table()
    for table in tables:
        if table["group"][0].as_py() <= PREVIEW_GROUP_COUNT:
            rows = pa.concat_tables([preview, table])
            numbers = rows["group"].to_numpy()
            member_indices = np.arange(len(numbers)) - np.searchsorted(numbers, numbers)
            preview = rows.filter(
                (numbers <= PREVIEW_GROUP_COUNT) & (member_indices < PREVIEW_MEMBER_COUNT)
            )
    yield preview
