"""Stop a run in which too many images newly fail, disappear or change, before it commits."""

from collections import Counter
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from cbir.errors import DamagedIndexError, GuardError
from cbir.executors.base import Dataset, Executor, Tables
from cbir.pipelines.indexing import file_states
from cbir.pipelines.indexing.diff import ADDED, REMOVED, REPLACED, SnapshotDiff
from cbir.pipelines.indexing.plan import IndexPlan, check_empty_source
from cbir.pipelines.indexing.source_state import SourceState, read_skipped_files
from cbir.pipelines.operations import (
    choose_partition_count,
    collect_smallest,
    count_rows,
    count_values,
    filter_by_membership,
    filter_by_value,
    format_failure_example,
    set_columns,
)
from cbir.pipelines.snapshot_tables import read_skipped, read_vector_rows
from cbir.sources.containers.detection import format_container_hint
from cbir.store import schema
from cbir.store.manifest import Manifest
from cbir.store.snapshot import Snapshot

MIN_GUARD_COUNT = 20
MAX_LOST_FRACTION = 0.1
MAX_FAILED_FRACTION = 0.5

_PATH_AND_HASH = pa.schema([schema.VECTOR_ROW.field("path"), schema.VECTOR_ROW.field("hash")])
_OLD_ROW = pa.schema([("state", pa.string()), ("previous_hash", pa.binary())])


def check_changes(
    executor: Executor, plan: IndexPlan, current: SourceState, diff: SnapshotDiff
) -> None:
    _check_failures(executor, plan, current)
    _check_diff(executor, plan, current, diff)


def _check_failures(executor: Executor, plan: IndexPlan, current: SourceState) -> None:
    """Files that the previous snapshot skipped were accepted then, so they count neither way."""
    failed_states = file_states.FAILED, file_states.MASKED
    failed_count = sum(current.state_counts[state] for state in failed_states)
    if failed_count <= MIN_GUARD_COUNT or plan.options.allow_failures:
        return
    failures = filter_by_value(executor, current.files, "state", *failed_states)
    if plan.previous_manifest:
        with suppress(*[] if plan.base else [DamagedIndexError]):  # which a rebuild repairs
            skipped = read_skipped(executor, Snapshot(plan.run.directory, plan.previous_manifest))
            new_failures = filter_by_membership(
                executor,
                failures,
                "path",
                skipped,
                "path",
                current.partition_count,
                is_member=False,
            )
            failed_count, failures = count_rows(executor, new_failures), new_failures
    candidate_count = current.state_counts[file_states.DESCRIBED] + failed_count
    if failed_count > max(MIN_GUARD_COUNT, MAX_FAILED_FRACTION * candidate_count):
        example = format_failure_example(collect_smallest(executor, failures, "path", 1))
        raise GuardError(
            f"{failed_count:,} of the {candidate_count:,} images in {plan.source.name} cannot be "
            f"read{example}; repair them, or index the rest with --allow-failures"
        )


def _check_diff(
    executor: Executor, plan: IndexPlan, current: SourceState, diff: SnapshotDiff
) -> None:
    """Refuse to drop many images, whether their paths are gone or now hold other content."""
    previous, source_name = plan.previous_manifest, plan.source.name
    if not diff.live_count:
        skipped = read_skipped_files(executor, current.files)
        example = format_failure_example(collect_smallest(executor, skipped, "path", 1))
        example += format_container_hint(current.ignored_container_count)
        check_empty_source(source_name, previous, plan.options, example)
    if not previous or plan.options.allow_removals:
        return
    image_count = previous.image_count
    max_lost_count = max(MIN_GUARD_COUNT, MAX_LOST_FRACTION * image_count)
    if not plan.base:
        lost = _count_lost_by_rebuild(executor, plan, previous, diff)
    elif diff.state_counts[REMOVED] + diff.state_counts[REPLACED] > max_lost_count:
        lost = _count_lost(
            executor, diff.select_rows(executor, REMOVED, REPLACED), diff, diff.partition_count
        )
    else:
        return
    # Vectors that were computed again in the same location all differ, and that is routine.
    if plan.base and not plan.extractor and plan.source.location == plan.base.source:
        del lost[REPLACED]
    if lost.total() <= max_lost_count:
        return
    if not lost[REPLACED]:
        subject = "its disks are mounted"
        if plan.settings.excluded_globs != previous.settings.excluded_globs:
            subject = "the globs of --exclude are right"
        elif current.ignored_container_count:
            subject = "--containers is not missing"
        raise GuardError(
            f"{source_name} has lost {lost[REMOVED]:,} of the index's {image_count:,} images; "
            f"check that {subject}, or confirm with --allow-removals"
        )
    removals = f", and has lost {lost[REMOVED]:,} more" if lost[REMOVED] else ""
    raise GuardError(
        f"{source_name} has other content for {lost[REPLACED]:,} of the index's "
        f"{image_count:,} {'images' if plan.extractor else 'vectors'}{removals}; check that it is "
        "the right SOURCE, or confirm with --allow-removals"
    )


def _count_lost(
    executor: Executor, old_rows: Dataset, diff: SnapshotDiff, partition_count: int
) -> Counter[str]:
    """Count by `state` the `old_rows` whose content did not move to another path."""
    old_rows = executor.select_columns(old_rows, _OLD_ROW.names)
    new_rows = diff.select_rows(executor, ADDED, REPLACED)
    lost = filter_by_membership(
        executor, old_rows, "previous_hash", new_rows, "hash", partition_count, is_member=False
    )
    return count_values(executor, lost, "state")


def _count_lost_by_rebuild(
    executor: Executor, plan: IndexPlan, previous: Manifest, diff: SnapshotDiff
) -> Counter[str]:
    """Compare images by hash. For vectors, or if the old rows are damaged, compare row counts."""
    if plan.extractor and previous.settings.features and previous.image_count > MIN_GUARD_COUNT:
        with suppress(DamagedIndexError):
            count = max(
                diff.partition_count, choose_partition_count(executor, previous.image_count)
            )
            stored = read_vector_rows(
                executor, Snapshot(plan.run.directory, previous), _PATH_AND_HASH
            )
            paths = executor.select_columns(diff.rows, ["path"])
            old_rows = executor.cogroup(
                [stored, paths], "path", count, _classify_old_rows, _OLD_ROW
            )
            return _count_lost(executor, old_rows, diff, count)
    return Counter({REMOVED: previous.image_count - diff.live_count})


def _classify_old_rows(stored: pa.Table, current: pa.Table) -> Tables:
    state = pc.if_else(pc.is_in(stored["path"], current["path"]), REPLACED, REMOVED)
    yield set_columns(stored, state=state, previous_hash=stored["hash"])
