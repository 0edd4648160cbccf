"""The files of a Parquet dataset, and the Hive partition columns that their paths encode."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from cbir.errors import CbirError
from cbir.filesystem import Directory, open_parent_directory
from cbir.sources.column_types import AmbiguousCellError, infer_column_type

_TEXT_COLUMNS = ("id", "path", "label")
# These formats keep deleted and overwritten rows in files that only their log marks as obsolete.
_TABLE_FORMATS = {
    "Delta Lake": ("_delta_log", r"_delta_log/"),
    "Apache Hudi": (".hoodie", r"\.hoodie/"),
    "Apache Iceberg": ("metadata", r"metadata/[^/]*\.metadata\.json"),
}


def list_parquet_files(directory: Directory) -> list[str]:
    """Return the sorted names of the Parquet data files at any depth under `directory`."""
    entries = list(directory.list())
    _reject_table_formats(directory, (entry.name for entry in entries))
    _reject_enclosing_table(directory)
    names = sorted(
        entry.name
        for entry in entries
        if entry.size and not any(map(_is_hidden, entry.name.split("/")))
    )
    names = [name for name in names if is_parquet(directory, name)]
    if not names:
        raise CbirError(f"there is no Parquet file at {directory.location}; check the path")
    return names


def is_parquet(directory: Directory, name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq")) or directory.read(name, 4) == b"PAR1"


def parse_partitions(names: Sequence[str], location: str) -> dict[str, dict[str, pa.Scalar]]:
    """Return the partition columns (`key=value` directories) and values of each file in `names`.

    Values are typed as CSV cells are. pyarrow's own inference would turn the label `007` into 7.
    """
    keys = dict.fromkeys(key for name in names for key in re.findall(r"([^/=]+)=[^/]*/", name))
    if not keys:
        return {name: {} for name in names}
    import pyarrow.dataset as ds

    partitioning = ds.HivePartitioning(pa.schema((unquote(key), pa.string()) for key in keys))
    try:
        rows = [ds.get_partition_keys(partitioning.parse(name)) for name in names]
        table = pa.Table.from_pylist(rows, partitioning.schema)
        columns = {
            key: _infer_partition_type(key, table[key].combine_chunks())
            for key in table.column_names
        }
    except (AmbiguousCellError, pa.ArrowInvalid) as error:
        raise CbirError(f"cannot read a partition value of {location}: {error}") from None
    return {
        name: {key: column[index] for key, column in columns.items()}
        for index, name in enumerate(names)
    }


def append_partition_columns(table: pa.Table, values: dict[str, pa.Scalar]) -> pa.Table:
    """Add a constant column for each of `values`, unless the writer also stored it in the file."""
    stored_columns = {name.lower() for name in table.column_names}
    for key, value in values.items():
        if key.lower() not in stored_columns:
            table = table.append_column(key, pa.repeat(value, len(table)))
    return table


def _infer_partition_type(key: str, values: pa.Array) -> pa.Array:
    if key.lower() in _TEXT_COLUMNS:
        return values
    return infer_column_type(values.fill_null(""), assume_decimal_point=True)


def _is_hidden(component: str) -> bool:
    """Spark's rule: `_SUCCESS`, `_temporary` and `.part-0.crc` are not data, but `_day=1` is."""
    return component.startswith(".") or (component.startswith("_") and "=" not in component)


def _reject_table_formats(directory: Directory, names: Iterable[str]) -> None:
    for name in names:
        for table_format, (_, pattern) in _TABLE_FORMATS.items():
            if match := re.search(f"(?:^|/){pattern}", name):
                raise CbirError(
                    f"{directory.locate(name[: match.start()]).rstrip('/')} is a table in "
                    f"{table_format} format, whose files include deleted rows; export it to "
                    "plain Parquet, or load it as a DataFrame and call cbir.spark.build"
                )


def _reject_enclosing_table(directory: Directory) -> None:
    """Raise if `directory` is a partition, or the `data` directory, of one of `_TABLE_FORMATS`."""
    parent, name = open_parent_directory(directory.location)
    while "=" in name or name == "data":
        for log_directory, _ in _TABLE_FORMATS.values():
            # Credentials may be scoped to `directory`, which must not make plain Parquet fail.
            with suppress(PermissionError, NotADirectoryError):
                _reject_table_formats(parent, (entry.name for entry in parent.list(log_directory)))
        parent, name = open_parent_directory(parent.location)
