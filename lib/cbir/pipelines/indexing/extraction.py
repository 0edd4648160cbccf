"""Describe the images that are new or changed. Tasks get paths, and read the files themselves."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import lists_to_matrix
from cbir.executors.base import Counter, Dataset, Executor, Tables
from cbir.features import FeatureExtractor
from cbir.filesystem import Directory
from cbir.images.decode import DecodedImage
from cbir.images.sharpness import measure_sharpness
from cbir.matching.keypoints.features import DECODE_SIZE, extract_keypoints
from cbir.pipelines.decoding import (
    BYTES_PER_TASK,
    choose_task_count,
    decode_records,
    iterate_records,
)
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from cbir.pipelines.model_sharing import share_model
from cbir.pipelines.operations import build_table, map_tables, set_columns
from cbir.pipelines.snapshot_tables import collect_files
from cbir.sources.records import ImageRecord
from cbir.store import layout, schema
from cbir.store.journal import Journal
from cbir.store.layout import Run
from cbir.store.parquet import DataFile
from cbir.store.rows import read_image_column
from cbir.store.snapshot import require_visible_files

COPIED_TAG = "copied-"  # in the name of a part whose descriptors come from an older one

_FLUSH_ROW_COUNT = 4096
_FLUSH_SECONDS = 20
# In the unit of a locator's `offset`. A task decompresses a tar from its start to its block.
_BLOCK_SIZES = {"tar": 1 << 20, "zip": 1 << 20, "compressed_tar": 256 << 20, "parquet": 1024}

type _Batch = Sequence[tuple[ImageRecord, DecodedImage | None]]


@dataclass(frozen=True)
class PendingFiles:
    """The files of `source` that have to be read."""

    source: ImageSource
    rows: Dataset
    file_count: int
    byte_count: int
    source_byte_count: int  # of all the images of `source`

    def distribute_rows(self, executor: Executor) -> Dataset:
        """Return `rows` in partitions sized for decoding, with `content` if the source has it."""
        task_count = choose_task_count(executor, self.file_count, self.byte_count)
        if not self.source.contents:
            keyed_schema = pa.schema(
                [*self.rows.schema, ("block", pa.string()), ("offset", pa.int64())]
            )
            rows = map_tables(executor, self.rows, _add_read_order, keyed_schema)
            return executor.repartition(
                rows, "block", task_count, [("block", "ascending"), ("offset", "ascending")]
            )

        def attach_contents(rows: pa.Table, contents: pa.Table) -> Tables:
            rows = rows.sort_by("path")
            indices = pc.index_in(rows["path"], contents["path"])
            yield rows.append_column("content", contents["content"].take(indices))

        contents = self.source.contents.read_rows(executor, lambda rows: rows)
        task_count = max(task_count, self.source_byte_count // BYTES_PER_TASK)
        output_schema = self.rows.schema.append(pa.field("content", pa.binary()))
        return executor.cogroup(
            [self.rows, contents], "path", task_count, attach_contents, output_schema
        )


@dataclass(frozen=True)
class RecordDescriber:
    """The part of a task that decodes and describes images, and writes the results."""

    run: Run
    directory: Directory  # of the source
    extractor: FeatureExtractor
    has_keypoints: bool
    journal_tag: str

    @contextmanager
    def share_model(self, executor: Executor) -> Iterator[RecordDescriber]:
        """Yield the describer for the tasks of `executor`, which must end within the block."""
        with share_model(executor, self.extractor) as extractor:
            yield replace(self, extractor=extractor)

    def describe_records(self, records: Iterable[ImageRecord], counter: Counter) -> pa.Table:
        """Write descriptors and a journal row for `records`, and return the `schema.FILES` rows.

        A record that has a `part` is described already. It is decoded only if it lacks keypoints.
        """
        run, extractor = self.run, self.extractor
        sizes = extractor.decode_size, DECODE_SIZE if self.has_keypoints else None
        part_tag = layout.KEYPOINTS_TAG if self.has_keypoints else ""
        journal = Journal(run, self.journal_tag, part_tag)
        copy_journal = Journal(run, self.journal_tag, part_tag + COPIED_TAG)
        written_files: list[DataFile] = []
        stored_records = dict[str | None, ImageRecord]()
        if self.has_keypoints:
            records = _detach_stored_descriptors(records, stored_records)
        flush_time = time.monotonic()
        for batch in batched(decode_records(self.directory, records, *sizes), extractor.batch_size):
            _measure_sharpness(batch)
            _extract_keypoints(batch)
            new_images = _copy_descriptors(batch, stored_records, run.directory, copy_journal)
            _describe_batch(new_images, extractor, journal)
            counter.add(len(batch))
            if (
                len(journal) + len(copy_journal) >= _FLUSH_ROW_COUNT
                or time.monotonic() > flush_time + _FLUSH_SECONDS
            ):
                written_files += [*journal.flush(), *copy_journal.flush()]
                flush_time = time.monotonic()
        return build_table([*written_files, *journal.flush(), *copy_journal.flush()], schema.FILES)


def describe_files(job: Job, files: PendingFiles, describer: RecordDescriber) -> list[DataFile]:
    """Describe `files`, and return the data files that were written."""
    executor = job.executor
    with (
        job.track_stage("describe", "Describing images", files.file_count) as counter,
        describer.share_model(executor) as describer,
    ):

        def describe_partition(tables: Tables) -> Tables:
            yield describer.describe_records(iterate_records(tables), counter)

        rows = files.distribute_rows(executor)
        written_files = collect_files(
            executor, executor.map_partitions(rows, describe_partition, schema.FILES)
        )
    require_visible_files(describer.run.directory, written_files)
    return written_files


def _add_read_order(rows: pa.Table) -> pa.Table:
    """Add keys that bring neighbouring members of a container to one task, one after another."""
    container, encoding, offset = (pc.struct_field(rows["locator"], i) for i in range(3))
    block_sizes = pa.array(_BLOCK_SIZES.values()).take(
        pc.index_in(encoding, pa.array(_BLOCK_SIZES))
    )
    block = pc.binary_join_element_wise(
        container, pc.divide(offset, block_sizes).cast(pa.string()), "/"
    )
    return set_columns(rows, block=pc.coalesce(block, rows["path"]), offset=offset)


def _detach_stored_descriptors(
    records: Iterable[ImageRecord], stored_records: dict[str | None, ImageRecord]
) -> Iterator[ImageRecord]:
    """Clear each `part` that lacks keypoints, and keep it in `stored_records` under its path."""
    for record in records:
        if record.part and not layout.has_keypoints(record.part):
            stored_records[record.path] = replace(record, content=None)
            record.part = record.row_index = None
        yield record


def _measure_sharpness(batch: _Batch) -> None:
    for record, image in batch:
        if image:
            record.sharpness = measure_sharpness(image.pixels)


def _extract_keypoints(batch: _Batch) -> None:
    for record, image in batch:
        if image and image.detail:
            record.keypoints = extract_keypoints(image.detail, is_query=False).to_bytes()


def _copy_descriptors(
    batch: _Batch,
    stored_records: dict[str | None, ImageRecord],
    directory: Directory,
    journal: Journal,
) -> _Batch:
    """Journal the images whose stored descriptors still apply, and return the rest of `batch`."""
    records, sources, others = [], [], []
    for record, image in batch:
        if (
            (stored := stored_records.pop(record.path, None))
            and image
            and stored.hash == record.hash
        ):
            records.append(record)
            sources.append(stored)
        else:
            others.append((record, image))
    if records:
        parts, rows = pa.array(s.part for s in sources), np.array([s.row_index for s in sources])
        descriptors = read_image_column(directory, parts, rows, "descriptors")
        journal.add_described_records(records, lists_to_matrix(descriptors))
    return others


def _describe_batch(batch: _Batch, extractor: FeatureExtractor, journal: Journal) -> None:
    records, pixels = [], []
    for record, image in batch:
        if image:
            records.append(record)
            pixels.append(image.pixels)
        else:
            journal.add_record(record)
    if records:
        journal.add_described_records(records, extractor.describe_images(pixels))
