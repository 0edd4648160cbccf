"""Record the result of each file during a run, so that a rerun after a crash can resume."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, matrix_to_lists
from cbir.sources.records import ImageRecord
from cbir.store import layout, parquet, schema
from cbir.store.hashing import compute_ids
from cbir.store.layout import Run
from cbir.store.manifest import IndexSettings
from cbir.store.parquet import DataFile


def compute_fingerprint(settings: IndexSettings, rebuild: bool) -> str:
    """Return the tag of a run's journals, equal for runs that describe a file identically."""
    values = [settings.descriptors, settings.decoder_version, settings.keypoints_version, rebuild]
    serialized = json.dumps(values, sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:12] + "-"


def list_earlier_files(run: Run, table_name: str, tag: str) -> list[str]:
    """Return the files with `tag` from earlier attempts at the snapshot of `run`."""
    names = (entry.name for entry in run.directory.list(table_name))
    return [
        name
        for name in names
        if layout.parse_snapshot_number(name) == run.snapshot_number
        and tag in name
        and name.endswith(".parquet")
    ]


def get_image_schema(part: str) -> pa.Schema:
    return schema.IMAGES_WITH_KEYPOINTS if layout.has_keypoints(part) else schema.IMAGES


def write_images(run: Run, name: str, table: pa.Table) -> DataFile:
    image_schema = get_image_schema(name)
    rows = table.select(image_schema.names).cast(image_schema)
    return parquet.write_table(
        run.directory, name, rows, row_group_size=schema.IMAGE_ROW_GROUP_SIZE
    )


class Journal:
    """Buffers the records of one task, and writes them at each `flush`.

    `tag` goes in the names of its journals, and `part_tag` in those of the images table's files.
    """

    def __init__(self, run: Run, tag: str, part_tag: str) -> None:
        self._run, self._tag, self._part_tag = run, tag, part_tag
        self._described_records: list[ImageRecord] = []
        self._descriptors: list[Floats] = []
        self._other_records: list[ImageRecord] = []

    def __len__(self) -> int:
        return len(self._described_records) + len(self._other_records)

    def add_described_records(self, records: list[ImageRecord], descriptors: Floats) -> None:
        self._described_records += records
        self._descriptors.append(descriptors)

    def add_record(self, record: ImageRecord) -> None:
        """Add a `record` that failed, or whose descriptors are stored already."""
        self._other_records.append(record)

    def flush(self) -> Iterator[DataFile]:
        """Write the descriptors first, so that a journal never refers to a missing file."""
        if self._described_records:
            yield self._write_descriptors()
        if records := self._described_records + self._other_records:
            table = pa.Table.from_pylist([record.to_dict() for record in records], schema.JOURNAL)
            name = self._run.generate_file_name("journal", tag=self._tag)
            yield parquet.write_table(self._run.directory, name, table)
        self._described_records, self._descriptors, self._other_records = [], [], []

    def _write_descriptors(self) -> DataFile:
        part = self._run.generate_file_name("images", tag=self._part_tag)
        for row_index, record in enumerate(self._described_records):
            record.part, record.row_index = part, row_index
        rows = [record.to_dict() for record in self._described_records]
        table = pa.Table.from_pylist(rows, get_image_schema(part))
        table = table.drop_columns(["id", "descriptors"])
        table = table.append_column("id", pa.array(compute_ids(table["path"])))
        descriptors = matrix_to_lists(np.concatenate(self._descriptors))
        return write_images(self._run, part, table.append_column("descriptors", descriptors))
