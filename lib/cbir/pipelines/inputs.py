"""A job's inputs, validated on the driver before an executor starts, and then read as datasets."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import pyarrow as pa

from cbir.errors import CbirError
from cbir.executors.base import Dataset, Executor, Tables
from cbir.filesystem import Directory, open_directory, open_parent_directory
from cbir.sources import datasets, listing, vectors
from cbir.sources.containers.detection import (
    count_containers,
    format_container_hint,
    stat_containers,
)
from cbir.sources.entries import ListingEntry, get_container_format
from cbir.sources.exclusion import NO_EXCLUSION, Exclusion
from cbir.sources.metadata import nest_metadata
from cbir.sources.parquet_dataset import (
    ParquetDataset,
    RowGroupSlice,
    is_file,
    read_slice,
    translate_table_errors,
)
from cbir.sources.tables import read_csv, read_text_csv, select_texts

MAX_CSV_BYTES = 1 << 30

_BYTES_PER_TASK = 128 << 20
_LIST_EXTENSIONS = (".csv", ".tsv", ".txt", ".parquet", ".pq")

type Converter = Callable[[pa.Table], pa.Table]


class TableSource(Protocol):
    """A user's table: a CSV file, Parquet, or a DataFrame."""

    @property
    def name(self) -> str:
        """What messages call the table. For a file, its location."""

    @property
    def first_rows(self) -> pa.Table:
        """The schema, with at least one row if there is any."""

    def count_rows(self) -> int: ...

    def read_rows(self, executor: Executor, convert: Converter) -> Dataset:
        """Return the rows, with `convert` applied to each batch."""


@dataclass(frozen=True)
class _CsvSource:
    name: str
    first_rows: pa.Table  # all rows

    def count_rows(self) -> int:
        return len(self.first_rows)

    def read_rows(self, executor: Executor, convert: Converter) -> Dataset:
        return executor.from_table(convert(self.first_rows))


@dataclass(frozen=True)
class _ParquetSource:
    name: str
    dataset: ParquetDataset

    @property
    def first_rows(self) -> pa.Table:
        return self.dataset.first_rows

    def count_rows(self) -> int:
        return sum(group.row_count for group in self.dataset.row_groups)

    def read_rows(self, executor: Executor, convert: Converter) -> Dataset:
        directory, schema = self.dataset.directory, convert(self.first_rows).schema

        def read_converted(group_slice: RowGroupSlice) -> Tables:
            with translate_table_errors(directory, group_slice.row_group.file_name):
                for table in map(convert, read_slice(directory, group_slice)):
                    if set(table.column_names) != set(schema.names):
                        raise pa.ArrowInvalid("its columns differ from the other files'")
                    yield table.select(schema.names).cast(schema)

        slices = self.dataset.split_row_groups(executor.parallelism)
        task_count = max(executor.parallelism, self.dataset.byte_count // _BYTES_PER_TASK)
        return executor.map_items(slices, read_converted, schema, task_count)


def open_path_table(location: str) -> TableSource:
    """Open a CSV or Parquet table that has a `path` column."""
    source = _open_table(location, read_csv)
    if isinstance(source, _CsvSource):
        return source
    if {"id", "vector"} <= {column.lower() for column in source.first_rows.column_names}:
        raise CbirError(f"{location} holds vectors, not paths; give it with --vectors")
    nest_metadata(source.first_rows, location)
    return source


def open_text_table(location: str) -> TableSource:
    """Open a CSV or Parquet table that has a `text` column."""
    source = _open_table(location, read_text_csv)
    select_texts(source.first_rows, location)
    return source


def _open_table(location: str, parse_csv: Callable[[bytes, str], pa.Table]) -> TableSource:
    directory, name = open_parent_directory(location)
    with translate_table_errors(directory, name):
        is_directory = not is_file(location) and any(open_directory(location).list())
        if not is_directory and not datasets.is_parquet(directory, name):
            if directory.stat(name).size > MAX_CSV_BYTES:
                raise CbirError(f"{location} is over 1 GiB; save it as Parquet")
            return _CsvSource(location, parse_csv(directory.read(name), location))
    return _ParquetSource(location, ParquetDataset.open(location))


def read_path_table(executor: Executor, table: TableSource) -> Dataset:
    """Return `path`, and `label` and `metadata` if `table` has them."""
    return table.read_rows(executor, partial(nest_metadata, table_name=table.name))


@dataclass(frozen=True)
class ImageSource:
    """A directory of images, a container of them, or a table of their paths."""

    directory: Directory  # what relative paths start from
    root: str  # the prefix that stored paths omit
    table: TableSource | None = None
    contents: TableSource | None = None  # `path` and `content`, if there are no files to read
    excluded_locations: Sequence[str] = ()
    exclusion: Exclusion = NO_EXCLUSION
    reads_containers: bool = False
    containers: Sequence[ListingEntry] = ()  # if they are the whole source
    container_location: str | None = None

    @classmethod
    def open(
        cls,
        location: str,
        excluded_locations: Sequence[str] = (),
        reads_containers: bool = False,
        known_containers: Collection[tuple[str, str]] = (),
    ) -> ImageSource:
        """A file whose name and stamp are in `known_containers` is not opened to identify it."""
        # Spark writes a table as a directory, such as `paths.parquet/`.
        lower_name, is_directory = location.rstrip("/").lower(), not is_file(location)
        if is_directory and not lower_name.endswith(".parquet"):
            directory = open_directory(location)
            return cls(
                directory,
                directory.location,
                excluded_locations=excluded_locations,
                reads_containers=reads_containers,
            )
        parent, name = open_parent_directory(location)
        if get_container_format(lower_name):
            directory = open_directory(location) if is_directory else parent
            names = datasets.list_parquet_files(directory) if is_directory else [name]
            with translate_table_errors(directory, names[0]):
                if entries := stat_containers(directory, names, known_containers):
                    return cls(
                        directory,
                        directory.location,
                        reads_containers=True,
                        containers=entries,
                        container_location=location,
                    )
        if not lower_name.endswith(_LIST_EXTENSIONS):
            raise CbirError(
                f"{location} is a file; give a directory of images, a tar, zip or Parquet file of "
                "images, or a CSV or Parquet list of paths"
            )
        return cls(parent, parent.location, open_path_table(location))

    @property
    def location(self) -> str:
        return self.directory.location

    @property
    def name(self) -> str:
        return self.table.name if self.table else self.container_location or self.location

    def may_have_images(self) -> bool:
        """List only as far as the first image. Raises if the directory does not exist."""
        ignored_statuses = ["ignored", *([] if self.reads_containers else ["container"])]
        return bool(self.table or self.containers) or any(
            entry.status not in ignored_statuses for entry in self._list_entries()
        )

    def format_container_hint(self) -> str:
        """Return a clause for the error that `may_have_images` is false."""
        entries = [entry for entry in self._list_entries() if entry.status == "container"]
        return format_container_hint(count_containers(self.directory, entries))

    def _list_entries(self) -> Iterator[ListingEntry]:
        return listing.list_partition(
            self.directory, listing.get_root_partition(), exclude=self.excluded_locations
        )


@dataclass(frozen=True)
class VectorSource:
    """A table of `id`, `vector` and any other columns. `location` is empty for a DataFrame."""

    table: TableSource
    location: str = ""

    def __post_init__(self) -> None:
        vectors.convert_vectors(self.table.first_rows, self.name, self.dimension_count, False)

    @classmethod
    def open(cls, location: str) -> VectorSource:
        return cls(_ParquetSource(location, ParquetDataset.open(location)), location)

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def dimension_count(self) -> int:
        return vectors.get_dimension_count(self.table.first_rows, self.name)

    def read_vectors(self, executor: Executor, with_metadata: bool) -> Dataset:
        """Return the columns of `vectors.convert_vectors`."""
        convert = partial(
            vectors.convert_vectors,
            table_name=self.name,
            dimension_count=self.dimension_count,
            with_metadata=with_metadata,
        )
        return self.table.read_rows(executor, convert)
