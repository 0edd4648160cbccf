"""Commit a run's snapshot, and clean up after a run that succeeded or failed."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from cbir.errors import CbirError, ConflictError, UnknownOutcomeError, format_error
from cbir.executors.base import Executor, Tables
from cbir.pipelines.indexing.calibration import calibrate_snapshot, sample_stored_vectors
from cbir.pipelines.indexing.clustering import VectorTable
from cbir.pipelines.indexing.diff import SnapshotDiff
from cbir.pipelines.indexing.keypoints import KeypointTable
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.indexing.source_state import SourceState, read_skipped_files
from cbir.pipelines.job import Job
from cbir.pipelines.operations import build_table
from cbir.pipelines.snapshot_tables import collect_files
from cbir.store import layout, manifest, parquet, schema
from cbir.store.containers import build_container_table
from cbir.store.file_list import ListedFile, read_file_list, write_file_list
from cbir.store.history import vacuum_snapshots
from cbir.store.layout import Run
from cbir.store.manifest import Manifest
from cbir.store.parquet import DataFile
from cbir.store.snapshot import Snapshot, require_visible_files

_SKIPPED_ROWS_PER_FILE = 500_000
_STAT_THREAD_COUNT = 32


def commit_snapshot(
    job: Job,
    plan: IndexPlan,
    action: str,
    current: SourceState,
    diff: SnapshotDiff,
    vectors: VectorTable,
    keypoints: KeypointTable | None,
) -> Manifest:
    job.start_stage("commit")
    directory = plan.run.directory
    skipped_files = _write_skipped(job.executor, plan.run, current)
    files = [
        *vectors.files,
        vectors.model_archive.file,
        vectors.covariance_archive.file,
        *([*keypoints.files, keypoints.model_archive.file] if keypoints else []),
        *(
            ListedFile(*file)
            for file in [
                *skipped_files,
                *_write_containers(plan.run, current),
                *_list_parts(plan, current, diff),
            ]
        ),
    ]
    require_visible_files(directory, files)
    draft = _create_manifest(plan, action, diff, vectors, sum(f.row_count for f in skipped_files))
    draft = replace(draft, extensions=_list_extensions(plan, current))
    if keypoints:
        file, checksum = keypoints.model_archive
        draft = replace(
            draft,
            keypoint_model_file_name=file.name,
            checksums=draft.checksums | {file.name: checksum},
        )
    list_name = draft.file_list_name
    draft = draft.attach_file_list(list_name, write_file_list(directory, list_name, files))
    read_file_list(directory, list_name, draft)  # never commit an invalid list
    # A few new rows can be the neighbours of many queries, and lie far from every centroid.
    if draft.image_count and (diff.churn_count or not draft.probe_margins):
        job.start_stage("calibrate", "Calibrating probes")
        snapshot = Snapshot(directory, draft)
        sample = vectors.sample
        if sample is None:
            sample = sample_stored_vectors(job.executor, snapshot)
        calibration = calibrate_snapshot(job.executor, snapshot, sample)
        draft = replace(
            draft, probe_counts=calibration.probe_counts, probe_margins=calibration.margins
        )
        job.start_stage("commit")
    final = replace(draft, created_at=manifest.format_current_time())
    manifest.commit_manifest(directory, final)
    return final


def record_source_location(plan: IndexPlan) -> Manifest:
    """A source that only moved needs no commit, but pages must still find the originals."""
    assert plan.base
    if plan.source.location != plan.base.source:
        name = layout.get_moved_source_name(plan.base.manifest.snapshot_number)
        plan.run.directory.write(name, plan.source.location.encode())
    return plan.base.manifest


def vacuum_index(job: Job, plan: IndexPlan) -> None:
    job.start_stage("vacuum")
    try:
        vacuum_snapshots(plan.run.directory, plan.options.keep_days, job.progress.report_warning)
    except (CbirError, OSError) as error:
        job.progress.report_warning(
            f"the index is up to date, but old files were left: {format_error(error)}"
        )


@contextmanager
def clean_up_on_failure(run: Run) -> Iterator[None]:
    """After an error, delete what `run` wrote, except the files that a rerun resumes from."""
    try:
        yield
    except UnknownOutcomeError:
        raise  # the commit may have happened, and then it needs every file
    except Exception as error:
        has_lost_race = False
        with suppress(OSError, CbirError):  # `error` is the one to report
            if max(manifest.list_snapshot_numbers(run.directory), default=0) < run.snapshot_number:
                _delete_run_files(run)
            else:
                has_lost_race = not isinstance(error, ConflictError) and not _has_committed(run)
        if has_lost_race:  # the winner's vacuum deleted this run's files, which caused `error`
            raise manifest.create_conflict_error(run.directory, run.snapshot_number) from error
        raise


def _write_skipped(executor: Executor, run: Run, current: SourceState) -> list[DataFile]:
    if not current.skipped_count:
        return []

    def write_file(rows: pa.Table) -> Tables:
        file = parquet.write_table(run.directory, run.generate_file_name("skipped"), rows)
        yield build_table([file], schema.FILES)

    file_count = -(-current.skipped_count // _SKIPPED_ROWS_PER_FILE)
    rows = read_skipped_files(executor, current.files)
    return collect_files(
        executor, executor.cogroup([rows], "path", file_count, write_file, schema.FILES)
    )


def _write_containers(run: Run, current: SourceState) -> list[DataFile]:
    if not current.containers:
        return []
    table = build_container_table(current.containers.values())
    return [parquet.write_table(run.directory, run.generate_file_name("containers"), table)]


def _list_extensions(plan: IndexPlan, current: SourceState) -> dict[str, str]:
    is_used = {
        manifest.KEYPOINTS_EXTENSION: plan.settings.keypoints_version,
        manifest.CONTAINERS_EXTENSION: plan.settings.reads_containers or current.containers,
        manifest.EXCLUDE_EXTENSION: plan.settings.excluded_globs,
    }
    extensions = {name: "write" for name in is_used if is_used[name]}
    return extensions | ({manifest.JOINT_EXTENSION: "read"} if plan.settings.is_joint else {})


def _list_parts(
    plan: IndexPlan, current: SourceState, diff: SnapshotDiff
) -> list[DataFile | ListedFile]:
    """Return the files of the images table that hold a live row, and of the members table."""
    names = diff.part_counts.keys() | {
        name for state in current.containers.values() for name in state.all_parts
    }
    candidates: list[DataFile | ListedFile] = [
        *current.written_files,
        *(plan.base.files if plan.base else ()),
    ]
    files = [file for file in candidates if file.name in names]
    other_names = names - {file.name for file in files}  # resumed, or compacted
    with ThreadPoolExecutor(_STAT_THREAD_COUNT) as pool:
        return [*files, *pool.map(partial(parquet.stat_data_file, plan.run.directory), other_names)]


def _create_manifest(
    plan: IndexPlan, action: str, diff: SnapshotDiff, vectors: VectorTable, skipped_count: int
) -> Manifest:
    row_count = sum(file.live_count for file in vectors.files)
    if row_count != diff.live_count:
        raise plan.create_unstable_source_error()
    archives = vectors.model_archive, vectors.covariance_archive
    updated = plan.base.manifest if plan.base and action == "update" else None
    cluster_count, dimension_count = vectors.model.centroids.shape
    return Manifest(
        snapshot_number=plan.run.snapshot_number,
        action=action,
        source=plan.source.location,
        settings=plan.settings,
        metadata_columns=diff.metadata_columns,
        model_file_name=vectors.model_archive.file.name,
        covariance_file_name=vectors.covariance_archive.file.name,
        file_list_name=plan.run.generate_file_name("lists"),
        checksums={archive.file.name: archive.checksum for archive in archives},
        image_count=row_count,
        skipped_count=skipped_count,
        cluster_count=cluster_count,
        dimension_count=dimension_count,
        probe_counts=updated.probe_counts if updated else {},
        probe_margins=updated.probe_margins if updated else {},
        trained_image_count=updated.trained_image_count if updated else row_count,
        churn_count=updated.churn_count + diff.churn_count if updated else 0,
        changes=diff.change_counts,
    )


def _has_committed(run: Run) -> bool:
    if run.snapshot_number not in manifest.list_snapshot_numbers(run.directory):
        return False
    return run.owns_file(manifest.read_manifest(run.directory, run.snapshot_number).file_list_name)


def _delete_run_files(run: Run) -> None:
    names = [entry.name for entry in run.directory.list() if run.owns_file(entry.name)]
    has_descriptors = any(
        name.startswith("images/") and name.endswith(".parquet") for name in names
    )
    resumable_prefixes = ("images/", "journal/", "members/") if has_descriptors else ()
    run.directory.delete(name for name in names if not name.startswith(resumable_prefixes))
    run.directory.prune()
