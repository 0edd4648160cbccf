"""Determine what each container of the source holds, opening only those that changed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from posixpath import basename
from typing import Any

import pyarrow as pa

from cbir.executors.base import Dataset, Executor
from cbir.formatting import format_count
from cbir.pipelines.containers import UNREACHABLE
from cbir.pipelines.indexing.container_scan import ScanResults, get_part_tag, scan_containers
from cbir.pipelines.indexing.extraction import RecordDescriber
from cbir.pipelines.indexing.member_files import read_member_files
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from cbir.pipelines.listing import Listing, extend_listing, select_unreachable_paths
from cbir.pipelines.operations import (
    has_value,
    map_tables,
)
from cbir.sources.containers.annotations import MAX_COLUMN_COUNT, ColumnTypes, unify_column_types
from cbir.sources.containers.names import iterate_ancestors
from cbir.sources.entries import ListingEntry
from cbir.store import journal, schema
from cbir.store.containers import ContainerState, decode_column_types
from cbir.store.parquet import DataFile

_MAX_WARNING_COUNT = 5


@dataclass(frozen=True)
class ContainerSet:
    """The containers of the source, and those that are unreachable just now."""

    states: dict[str, ContainerState] = field(default_factory=dict)  # by path, ascending
    members: Dataset | None = None  # the rows of `read_member_files`
    written_files: Sequence[DataFile] = ()


def read_containers(
    job: Job, plan: IndexPlan, source: ImageSource, describer: RecordDescriber, listing: Listing
) -> tuple[ContainerSet, Listing]:
    """Return the containers, and `listing` with their members. New members are described."""
    executor, previous = job.executor, plan.base.containers if plan.base else {}
    states = _retain_unreachable(executor, listing, previous)
    states |= {
        e.path: previous[e.path]
        for e in listing.containers
        if _is_unchanged(e, previous.get(e.path))
    }
    pending = [entry for entry in listing.containers if entry.path not in states]
    if not states and not pending:
        return ContainerSet(), listing

    scan = ScanResults()
    if pending:
        changed = {path: state for path, state in previous.items() if path not in states}
        earlier_parts = _list_earlier_parts(plan, describer.journal_tag, pending, changed)
        scan = scan_containers(job, plan, source, describer, pending, earlier_parts)
        for entry in pending:
            rows = scan.rows_by_container.get(entry.path, [])
            states[entry.path] = _create_state(entry, rows, previous.get(entry.path))
    job.start_stage("list")
    states = dict(sorted(states.items()))
    column_types = _choose_columns(job, states.values())
    members = read_member_files(executor, plan.run.directory, states.values(), column_types, scan)
    damaged = [states[entry.path] for entry in listing.containers if states[entry.path].reason]
    _report_damage(job, damaged)
    listing = extend_listing(executor, source, listing, _list_members(executor, members, damaged))
    return ContainerSet(states, members, scan.written_files), listing


def _is_unchanged(entry: ListingEntry, state: ContainerState | None) -> bool:
    if not state or state.is_retryable:
        return False
    return (state.file_size, state.stamp) == (entry.size, entry.stamp)


def _retain_unreachable(
    executor: Executor, listing: Listing, previous: Mapping[str, ContainerState]
) -> dict[str, ContainerState]:
    """Return the `previous` containers that the listing could not reach, whose rows stay."""
    missing_paths = previous.keys() - {entry.path for entry in listing.containers}
    if not missing_paths or not listing.rejected_count:
        return {}
    rejected = set(
        executor.collect(select_unreachable_paths(executor, listing))["path"].to_pylist()
    )
    return {
        path: replace(
            previous[path],
            parts=(),
            retained_parts=tuple(previous[path].all_parts),
            is_retryable=True,
        )
        for path in missing_paths
        if not rejected.isdisjoint([path, *iterate_ancestors(path)])
    }


def _list_earlier_parts(
    plan: IndexPlan,
    journal_tag: str,
    pending: Sequence[ListingEntry],
    changed: Mapping[str, ContainerState],
) -> dict[str, tuple[str, ...]]:
    """Return the members files that may list the images of each of the `pending` containers.

    Those are an interrupted run's, and those of the likeliest `changed` or missing container.
    """
    by_size = {state.file_size: state for state in changed.values()}
    by_name = {(basename(path), state.file_size): state for path, state in changed.items()}
    resumed_by_tag = defaultdict(list)
    for name in journal.list_earlier_files(plan.run, "members", journal_tag):
        resumed_by_tag[name[name.index(journal_tag) : name.rindex("-") + 1]].append(name)
    parts = {}
    for path, _, size, *_ in pending:
        state = changed.get(path) or by_name.get((basename(path), size)) or by_size.get(size)
        resumed = resumed_by_tag[get_part_tag(journal_tag, path)]
        parts[path] = (*(state.all_parts if state else ()), *resumed)
    return parts


def _create_state(
    entry: ListingEntry, results: Sequence[dict[str, Any]], previous: ContainerState | None
) -> ContainerState:
    files = [row for row in results if row["name"]]
    failures = [row for row in results if row["reason"]]
    retained = previous if failures else None
    columns = [pair for row in files for pair in decode_column_types(row["columns"]).items()]
    return ContainerState(
        entry.path,
        entry.size,
        entry.stamp,
        tuple(row["name"] for row in files),
        tuple(retained.all_parts if retained else ()),
        unify_column_types([*columns, *(retained.column_types.items() if retained else ())]),
        min((row["reason"] for row in failures), default=None),
        any(row["status"] == UNREACHABLE for row in failures),
    )


def _choose_columns(job: Job, states: Iterable[ContainerState]) -> ColumnTypes:
    columns = list(
        unify_column_types(pair for state in states for pair in state.column_types.items()).items()
    )
    if len(columns) > MAX_COLUMN_COUNT:
        job.progress.report_warning(
            f"the samples have over {MAX_COLUMN_COUNT} metadata columns, so "
            f"{columns[MAX_COLUMN_COUNT][0]!r} and others are left out"
        )
    return dict(columns[:MAX_COLUMN_COUNT])


def _list_members(
    executor: Executor, members: Dataset, damaged: Sequence[ContainerState]
) -> Dataset:
    """A damaged container is listed like an unreadable directory, whose images stay indexed."""

    def select_entries(rows: pa.Table) -> pa.Table:
        rows = rows.filter(has_value(rows["priority"], 0))
        return rows.filter(has_value(rows["status"], "image", "skipped", "ignored"))

    entries = map_tables(executor, members, select_entries, schema.MEMBER_ENTRY)
    if not damaged:
        return entries
    rows = [
        {
            "path": state.path,
            "status": UNREACHABLE,
            "file_size": state.file_size,
            "stamp": "",
            "reason": state.reason,
        }
        for state in damaged
    ]
    return executor.concatenate(
        [entries, executor.from_table(pa.Table.from_pylist(rows, schema.MEMBER_ENTRY))]
    )


def _report_damage(job: Job, damaged: Sequence[ContainerState]) -> None:
    for state in damaged[:_MAX_WARNING_COUNT]:
        job.progress.report_warning(f"{state.path} was not read in full: {state.reason}")
    if len(damaged) > _MAX_WARNING_COUNT:
        job.progress.report_warning(
            f"{format_count(len(damaged), 'container')} were not read in full"
        )
