"""Compare the source with the base snapshot, and choose what the run commits."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from cbir.executors.base import Dataset, Executor, Tables, pad_columns
from cbir.pipelines.indexing.extraction import COPIED_TAG
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.indexing.previous_state import PreviousState
from cbir.pipelines.indexing.source_state import SourceState
from cbir.pipelines.job import Job
from cbir.pipelines.operations import (
    aggregate_rows,
    filter_by_value,
    join_keys,
    reject_repeated_paths,
    set_columns,
    sum_counts,
)
from cbir.pipelines.snapshot_tables import STORED_POSITION
from cbir.store import schema
from cbir.store.hashing import compute_digests, compute_ids
from cbir.store.manifest import FORMAT, ChangeCounts
from cbir.store.snapshot import Snapshot

# The values of `state`.
ADDED = "added"
REPLACED = "replaced"  # other content under the same path, or the same content described again
RELABELLED = "relabelled"  # the same content, with another label or other metadata
TOUCHED = "touched"  # only `_BOOKKEEPING_COLUMNS` differ, which does not require a commit
UNCHANGED = "unchanged"
REMOVED = "removed"
LIVE_STATES = (ADDED, REPLACED, RELABELLED, TOUCHED, UNCHANGED)

RETRAIN_CHURN_FRACTION = 0.5  # of the images at the last training

_BOOKKEEPING_COLUMNS = ("stamp", "link", "part", "row")


@dataclass(frozen=True)
class SnapshotDiff:
    """`rows` has a row for each path of the source or the base snapshot."""

    rows: Dataset  # the columns of `get_diff_schema`
    partition_count: int
    state_counts: Counter[str]
    part_counts: Counter[str]  # the live rows in each file of the images table

    @property
    def live_count(self) -> int:
        return sum(self.state_counts[state] for state in LIVE_STATES)

    @property
    def churn_count(self) -> int:
        return sum(self.state_counts[state] for state in (ADDED, REPLACED, REMOVED))

    @property
    def change_counts(self) -> ChangeCounts:
        counts = self.state_counts
        return ChangeCounts(
            added=counts[ADDED],
            changed=counts[REPLACED] + counts[RELABELLED],
            removed=counts[REMOVED],
            unchanged=counts[TOUCHED] + counts[UNCHANGED],
        )

    @property
    def metadata_columns(self) -> list[list[str]]:
        """The name and type of each of the user's columns, as a manifest records them."""
        row_schema = self.rows.schema
        fields = row_schema.field("metadata").type if "metadata" in row_schema.names else []
        return [[field.name, str(field.type)] for field in fields]

    def select_rows(self, executor: Executor, *states: str) -> Dataset:
        return filter_by_value(executor, self.rows, "state", *states)


def compute_diff(
    job: Job, plan: IndexPlan, current: SourceState, previous: PreviousState
) -> SnapshotDiff:
    job.start_stage("diff")
    executor, partition_count = job.executor, current.partition_count
    new_part_prefix = f"images/{plan.run.snapshot_number}-" if previous.has_old_decoder else None
    compare = partial(
        compare_rows, source_name=plan.source.name, redescribed_prefix=new_part_prefix
    )
    diff_schema = get_diff_schema(current.rows.schema)
    rows = executor.cogroup(
        [current.rows, previous.rows], "path", partition_count, compare, diff_schema
    )
    rows = executor.materialize(rows)
    # Every partition has rows in nearly every part.
    is_large = partition_count > executor.parallelism
    groups = aggregate_rows(executor, rows, ["state", "part"], merge_in_task=is_large)
    part_counts = sum_counts(groups.drop_null(), "part")
    return SnapshotDiff(rows, partition_count, sum_counts(groups, "state"), part_counts)


def get_diff_schema(source_schema: pa.Schema) -> pa.Schema:
    """`STORED_POSITION` and `previous_hash` are the base's. A removed row has no `id`."""
    optional_fields = [field for field in source_schema if field.name in ("metadata", "vector")]
    state_fields = [("previous_hash", pa.binary()), ("state", pa.string())]
    return pa.schema([*schema.VECTOR_ROW, *optional_fields, *STORED_POSITION, *state_fields])


def compare_rows(
    current: pa.Table, previous: pa.Table, source_name: str, redescribed_prefix: str | None = None
) -> Tables:
    """Join one partition of the source and of the index by `path`, and give each row a `state`.

    A row whose `part` starts with `redescribed_prefix` replaces its stored descriptors.
    """
    reject_repeated_paths(current, source_name, "id")
    diff_schema = get_diff_schema(current.schema)
    rows = pad_columns(current, diff_schema)
    rows = set_columns(rows, id=compute_ids(rows["path"]), digest=compute_digests(rows))
    stored = previous.take(pc.index_in(rows["path"], previous["path"]))

    def is_different(*names: str) -> pa.ChunkedArray:
        return pc.not_equal(*(join_keys(table, names) for table in (rows, stored)))

    is_replaced = pc.not_equal(rows["hash"], stored["hash"])
    if redescribed_prefix:
        is_new = pc.starts_with(rows["part"], redescribed_prefix)
        is_replaced = pc.or_(
            is_replaced, pc.and_not(is_new, pc.match_substring(rows["part"], COPIED_TAG))
        )
    conditions = {
        ADDED: stored["path"].is_null(),
        REPLACED: is_replaced,
        RELABELLED: pc.not_equal(rows["digest"], stored["digest"]),
        TOUCHED: is_different(*_BOOKKEEPING_COLUMNS),
    }
    first_match = pc.make_struct(*conditions.values(), field_names=list(conditions))
    yield _set_previous(
        set_columns(rows, state=pc.case_when(first_match, *conditions, UNCHANGED)), stored
    )

    removed = previous.filter(pc.invert(pc.is_in(previous["path"], rows["path"])))
    rows = set_columns(removed.select(["path"]), state=REMOVED)
    yield pad_columns(_set_previous(rows, removed), diff_schema)


def _set_previous(rows: pa.Table, stored: pa.Table) -> pa.Table:
    position = {name: stored[name] for name in STORED_POSITION.names}
    return set_columns(rows, **position, previous_hash=stored["hash"])


def choose_action(plan: IndexPlan, diff: SnapshotDiff, current: SourceState) -> str:
    """Return `build`, `retrain`, `update`, or `none` if there is nothing to commit."""
    if not plan.base:
        return "build"
    manifest, counts = plan.base.manifest, diff.change_counts
    max_churn_count = RETRAIN_CHURN_FRACTION * manifest.trained_image_count
    has_drifted = diff.churn_count and manifest.churn_count + diff.churn_count >= max_churn_count
    is_resized = plan.settings.cluster_count != manifest.settings.cluster_count
    if diff.live_count and (plan.options.retrain or has_drifted or is_resized):
        return "retrain"
    # A newer, compatible decoder matters only through the images that it changes.
    settings = replace(plan.settings, decoder_version=manifest.settings.decoder_version)
    has_changes = (
        counts.added + counts.changed + counts.removed
        or current.has_skipped_changes
        or current.containers != plan.base.containers
        or _has_gained_keypoints(plan, plan.base, diff)
        or diff.metadata_columns != manifest.metadata_columns
        or settings != manifest.settings
        or manifest.format_version < FORMAT
    )
    return "update" if has_changes else "none"


def _has_gained_keypoints(plan: IndexPlan, base: Snapshot, diff: SnapshotDiff) -> bool:
    """An image that was unreachable when keypoints were added gets them once it is back."""
    if not plan.settings.keypoints_version or not base.parts_without_keypoints:
        return False
    return bool(diff.part_counts.keys() - {file.name for file in base.files})
