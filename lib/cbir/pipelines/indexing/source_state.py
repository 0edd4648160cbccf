"""Determine what the source holds now, decoding only the files that the index does not know."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints
from cbir.executors.base import Dataset, Executor
from cbir.features import FeatureExtractor
from cbir.images.upgrade import is_misread_by_version_1
from cbir.pipelines.indexing import file_states as states
from cbir.pipelines.indexing.annotations import join_annotations
from cbir.pipelines.indexing.containers import ContainerSet, read_containers
from cbir.pipelines.indexing.extraction import PendingFiles, RecordDescriber, describe_files
from cbir.pipelines.indexing.file_states import FILE_STATE
from cbir.pipelines.indexing.labels import join_metadata
from cbir.pipelines.indexing.moves import match_moved_files
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.indexing.previous_state import PreviousState
from cbir.pipelines.inputs import ImageSource, VectorSource
from cbir.pipelines.job import Job
from cbir.pipelines.listing import Listing, list_images, select_unreachable_paths
from cbir.pipelines.operations import (
    aggregate_rows,
    choose_partition_count,
    count_rows,
    count_values,
    create_empty_dataset,
    filter_by_value,
    has_value,
    map_tables,
    set_columns,
    sum_counts,
)
from cbir.pipelines.snapshot_tables import read_files
from cbir.sources.metadata import get_default_labels
from cbir.sources.vectors import list_unsupported_columns
from cbir.store import journal, schema
from cbir.store.containers import ContainerState
from cbir.store.hashing import compute_ids, hash_vectors
from cbir.store.parquet import DataFile

_IMAGE_ROW = pa.schema([field for field in schema.VECTOR_ROW if field.name not in ("id", "digest")])
_VECTOR_BYTES_PER_PARTITION = 64 << 20


@dataclass(frozen=True)
class SourceState:
    rows: Dataset  # `path`, `hash`, and any other columns of the vectors table
    partition_count: int  # for a join of `rows` with the index's
    files: Dataset  # `FILE_STATE`; empty for vectors
    state_counts: Counter[str] = field(default_factory=Counter)  # of `files`
    ignored_count: int = 0
    has_skipped_changes: bool = False  # whether any skipped path or reason differs
    written_files: Sequence[DataFile] = ()
    containers: Mapping[str, ContainerState] = field(default_factory=dict)
    ignored_container_count: int = 0

    @property
    def skipped_count(self) -> int:
        return states.count_skipped(self.state_counts)


def read_source_state(job: Job, plan: IndexPlan, previous: PreviousState) -> SourceState:
    if isinstance(plan.source, VectorSource):
        return _read_vectors(job, plan, plan.source, previous)
    assert plan.extractor
    return _read_images(job, plan, plan.source, plan.extractor, previous)


def read_skipped_files(executor: Executor, files: Dataset) -> Dataset:
    """Return the rows of the skipped table, from `SourceState.files`."""
    skipped = filter_by_value(executor, files, "state", *states.SKIPPED_STATES)
    return executor.select_columns(skipped, schema.SKIPPED.names)


def _read_vectors(
    job: Job, plan: IndexPlan, source: VectorSource, previous: PreviousState
) -> SourceState:
    job.start_stage("diff", "Reading vectors")
    executor = job.executor
    if names := list_unsupported_columns(source.table.first_rows, source.name):
        job.progress.report_warning(
            f"columns of lists, structs or bytes are left out: {', '.join(names)}"
        )
    rows = source.read_vectors(executor, with_metadata=True)
    rows = map_tables(
        executor,
        rows,
        lambda table: set_columns(table, hash=hash_vectors(table["vector"])),
        rows.schema.append(schema.VECTOR_ROW.field("hash")),
    )
    max_row_count = _VECTOR_BYTES_PER_PARTITION // (4 * source.dimension_count + 200)
    row_count = max(source.table.count_rows(), previous.row_count)
    partition_count = choose_partition_count(executor, row_count, max_row_count)
    if plan.metadata:
        rows = join_metadata(job, executor.materialize(rows), partition_count, plan.metadata, "")
    return SourceState(rows, partition_count, create_empty_dataset(executor, FILE_STATE))


def _read_images(
    job: Job,
    plan: IndexPlan,
    source: ImageSource,
    extractor: FeatureExtractor,
    previous: PreviousState,
) -> SourceState:
    executor = job.executor
    journal_tag = journal.compute_fingerprint(plan.settings, plan.options.rebuild)
    has_keypoints = bool(plan.settings.keypoints_version)
    describer = RecordDescriber(plan.run, source.directory, extractor, has_keypoints, journal_tag)
    containers, listing = read_containers(job, plan, source, describer, list_images(job, source))
    for glob in plan.options.exclude or ():
        if glob not in listing.matched_globs:
            job.progress.report_warning(
                f"the glob {glob!r} excludes nothing; write it relative to SOURCE"
            )
    row_count = max(listing.counts.total(), previous.row_count + previous.skipped_count)
    partition_count = choose_partition_count(executor, row_count)
    files, written_files = extract_changed_images(
        job, plan, source, describer, listing, previous, partition_count
    )

    counts = count_values(executor, files, "state")
    if retained_count := counts[states.RETAINED]:
        job.progress.report_warning(
            f"{retained_count:,} indexed images cannot be read just now, and stay as they were"
        )
    skipped_count = states.count_skipped(counts)
    has_skipped_changes = skipped_count != previous.skipped_count or (
        skipped_count > 0 and _has_new_reasons(executor, files, previous, partition_count)
    )

    rows = filter_by_value(executor, files, "state", states.DESCRIBED, states.RETAINED)
    rows = _attach_labels(executor, rows, containers, partition_count)
    for table in filter(None, (source.table, plan.metadata)):
        rows = join_metadata(job, rows, partition_count, table, source.root)
    return SourceState(
        rows,
        partition_count,
        files,
        counts,
        listing.counts["ignored"],
        has_skipped_changes,
        [*containers.written_files, *written_files],
        containers.states,
        listing.ignored_container_count,
    )


def _attach_labels(
    executor: Executor, rows: Dataset, containers: ContainerSet, partition_count: int
) -> Dataset:
    container_paths = pa.array(containers.states, pa.string())
    rows = map_tables(
        executor,
        rows,
        lambda t: set_columns(t, label=get_default_labels(t, container_paths)),
        _IMAGE_ROW,
    )
    if not containers.members:
        return rows
    return join_annotations(executor, rows, containers.members, partition_count)


def extract_changed_images(
    job: Job,
    plan: IndexPlan,
    source: ImageSource,
    describer: RecordDescriber,
    listing: Listing,
    previous: PreviousState,
    partition_count: int,
) -> tuple[Dataset, list[DataFile]]:
    """Return the final `FILE_STATE` of each file, and the data files that were written."""
    job.start_stage("diff")
    executor, run = job.executor, plan.run
    journal_names = journal.list_earlier_files(run, "journal", describer.journal_tag)
    journals = read_files(executor, run.directory, journal_names, schema.JOURNAL)
    recall = partial(
        states.recall_files,
        has_old_decoder=previous.has_old_decoder,
        needs_keypoints=describer.has_keypoints,
    )
    datasets = [listing.rows, previous.rows, previous.skipped, journals]
    files = executor.materialize(
        executor.cogroup(datasets, "path", partition_count, recall, FILE_STATE)
    )
    totals = aggregate_rows(executor, files, ["state"], [("file_size", "sum")])
    counts = sum_counts(totals, "state")

    written_files, journals = [], create_empty_dataset(executor, schema.JOURNAL)
    if counts[states.UNKNOWN]:
        pending = PendingFiles(
            source,
            filter_by_value(executor, files, "state", states.UNKNOWN),
            counts[states.UNKNOWN],
            totals.filter(has_value(totals["state"], states.UNKNOWN))["file_size"][0].as_py(),
            listing.image_byte_count,
        )
        if counts[states.SUPERSEDED]:
            superseded = filter_by_value(executor, files, "state", states.SUPERSEDED)
            is_misread = partial(is_misread_by_version_1, size=describer.extractor.decode_size)
            predicate = is_misread if previous.has_old_decoder else None
            pending = match_moved_files(executor, pending, superseded, partition_count, predicate)
        if plan.options.dry_run:
            journals = map_tables(executor, pending.rows, states.predict_results, schema.JOURNAL)
        else:
            written_files = describe_files(job, pending, describer)
            journal_names = [file.name for file in written_files if file.table == "journal"]
            journals = read_files(executor, run.directory, journal_names, schema.JOURNAL)

    job.start_stage("diff")
    directory_ids = np.empty(0, np.int64)
    if counts[states.SUPERSEDED] and counts[states.REJECTED]:
        directory_ids = _collect_rejected_directories(executor, listing)
    handle, exclusion = executor.broadcast(directory_ids), source.exclusion
    files = executor.cogroup(
        [files, journals],
        "path",
        partition_count,
        lambda rows, results: states.resolve_files(rows, results, handle.value, exclusion),
        FILE_STATE,
    )
    return executor.materialize(files), written_files


def _collect_rejected_directories(executor: Executor, listing: Listing) -> Ints:
    rows = select_unreachable_paths(executor, listing)
    id_schema = pa.schema([("id", pa.int64())])
    ids = map_tables(executor, rows, lambda t: pa.table({"id": compute_ids(t["path"])}), id_schema)
    return np.asarray(executor.collect(ids)["id"], np.int64)


def _has_new_reasons(
    executor: Executor, files: Dataset, previous: PreviousState, partition_count: int
) -> bool:
    """Compare only paths and reasons, since a skipped file that was touched needs no commit."""
    datasets = [read_skipped_files(executor, files), previous.skipped]
    new_rows = executor.cogroup(
        datasets, "path", partition_count, states.find_new_reasons, schema.SKIPPED
    )
    return count_rows(executor, new_rows) > 0
