"""Report what a run would commit."""

import pyarrow as pa

from cbir.errors import GuardError
from cbir.executors.base import concatenate_tables
from cbir.pipelines.indexing import guards
from cbir.pipelines.indexing.diff import ADDED, RELABELLED, REMOVED, REPLACED, SnapshotDiff
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.indexing.source_state import SourceState
from cbir.pipelines.job import Job
from cbir.pipelines.operations import collect_smallest

PREVIEW_PATH_COUNT = 20  # for each kind of change

_PREVIEW = pa.schema([("change", pa.string()), ("path", pa.string())])
_STATES_BY_CHANGE = {"add": [ADDED], "change": [REPLACED, RELABELLED], "remove": [REMOVED]}


def preview_changes(
    job: Job, plan: IndexPlan, current: SourceState, diff: SnapshotDiff
) -> pa.Table:
    """Return the first paths of each kind of change, and warn if a guard would stop the run."""
    executor, tables = job.executor, []
    try:
        guards.check_changes(executor, plan, current, diff)
    except GuardError as error:
        job.progress.report_warning(f"this run would stop: {error}")
    for change, states in _STATES_BY_CHANGE.items():
        if any(diff.state_counts[state] for state in states):
            rows = executor.select_columns(diff.select_rows(executor, *states), ["path"])
            paths = collect_smallest(executor, rows, "path", PREVIEW_PATH_COUNT)["path"]
            tables.append(pa.table([pa.repeat(change, len(paths)), paths], schema=_PREVIEW))
    return concatenate_tables(tables, _PREVIEW)
