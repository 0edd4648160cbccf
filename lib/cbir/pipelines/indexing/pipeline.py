"""The flow of `cbir index`: plan, list, describe, diff, cluster, write, commit."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from cbir.config import IndexOptions
from cbir.filesystem.locations import Location
from cbir.filesystem.output import remove_new_directory_if_empty
from cbir.pipelines.indexing import guards
from cbir.pipelines.indexing.clustering import retrain_clusters, update_clusters
from cbir.pipelines.indexing.commit import (
    clean_up_on_failure,
    commit_snapshot,
    record_source_location,
    vacuum_index,
)
from cbir.pipelines.indexing.compaction import compact_images
from cbir.pipelines.indexing.diff import SnapshotDiff, choose_action, compute_diff
from cbir.pipelines.indexing.dry_run import preview_changes
from cbir.pipelines.indexing.keypoints import write_keypoints
from cbir.pipelines.indexing.plan import IndexPlan, create_plan
from cbir.pipelines.indexing.previous_state import read_previous_state
from cbir.pipelines.indexing.source_state import SourceState, read_source_state
from cbir.pipelines.inputs import ImageSource, VectorSource
from cbir.pipelines.job import Job, JobSummary
from cbir.store.manifest import Manifest


@dataclass(frozen=True)
class IndexSummary(JobSummary):
    """The result of a run. `snapshot` is the newest, whether or not this run committed it."""

    snapshot: int
    images: int
    added: int
    changed: int
    removed: int
    unchanged: int
    skipped: int
    ignored: int
    action: str  # build, update, retrain, or none if nothing was committed
    ignored_containers: int = 0  # those among `ignored` that `containers` would read
    dry_run: bool = False  # the counts and `action` are then those that a run would have
    preview: pa.Table | None = field(default=None, repr=False)  # of a dry run: `change` and `path`

    def to_dict(self) -> dict[str, Any]:
        return (
            {
                "snapshot": self.snapshot,
                "images": self.images,
                "added": self.added,
                "changed": self.changed,
                "removed": self.removed,
                "unchanged": self.unchanged,
                "skipped": self.skipped,
                "ignored": self.ignored,
                "action": self.action,
            }
            | super().to_dict()
            | {"ignored_containers": self.ignored_containers, "dry_run": self.dry_run}
        )


def run_indexing(
    job: Job, source: Location | ImageSource | VectorSource, index: Location, options: IndexOptions
) -> IndexSummary:
    plan = create_plan(source, index, options)
    if plan.warning:
        job.progress.report_warning(plan.warning)
    if options.dry_run:
        with job.open_executor():
            current, diff = _compare_source(job, plan)
            preview = preview_changes(job, plan, current, diff)
        action = choose_action(plan, diff, current)
        return _create_summary(job, plan.run.snapshot_number - 1, action, current, diff, preview)
    with (
        remove_new_directory_if_empty(plan.run.directory),
        job.open_executor(),
        clean_up_on_failure(plan.run),
    ):
        current, diff = _compare_source(job, plan)
        guards.check_changes(job.executor, plan, current, diff)
        action = choose_action(plan, diff, current)
        if action == "none":
            manifest = record_source_location(plan)
        else:
            manifest = _write_snapshot(job, plan, action, current, diff)
        vacuum_index(job, plan)
    return _create_summary(job, manifest.snapshot_number, action, current, diff, None)


def _compare_source(job: Job, plan: IndexPlan) -> tuple[SourceState, SnapshotDiff]:
    previous = read_previous_state(job.executor, plan)
    current = read_source_state(job, plan, previous)
    return current, compute_diff(job, plan, current, previous)


def _create_summary(
    job: Job,
    snapshot_number: int,
    action: str,
    current: SourceState,
    diff: SnapshotDiff,
    preview: pa.Table | None,
) -> IndexSummary:
    return IndexSummary(
        snapshot=snapshot_number,
        images=diff.live_count,
        added=diff.change_counts.added,
        changed=diff.change_counts.changed,
        removed=diff.change_counts.removed,
        unchanged=diff.change_counts.unchanged,
        skipped=current.skipped_count,
        ignored=current.ignored_count,
        action=action,
        ignored_containers=current.ignored_container_count,
        dry_run=preview is not None,
        preview=preview,
        **job.summarize_stages(),
    )


def _write_snapshot(
    job: Job, plan: IndexPlan, action: str, current: SourceState, diff: SnapshotDiff
) -> Manifest:
    plan.run.directory.check_atomic(plan.run.generate_file_name("journal", "txt"))
    if plan.base:
        diff = compact_images(job, plan, plan.base, diff)
    if plan.base and action == "update":
        vectors = update_clusters(job, plan, plan.base, diff)
    else:
        vectors = retrain_clusters(job, plan, diff)
    keypoints = (
        write_keypoints(job, plan, diff, vectors) if plan.settings.keypoints_version else None
    )
    return commit_snapshot(job, plan, action, current, diff, vectors, keypoints)
