"""Write a snapshot's file list, and verify it against the manifest on every read."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cbir.filesystem import Directory
from cbir.filesystem.parquet import encode_parquet
from cbir.store import layout, schema
from cbir.store.checksums import compute_checksum, read_verified_bytes
from cbir.store.manifest import Manifest
from cbir.store.read_errors import translate_parse_errors

_TABLE_NAMES = (*layout.CLUSTERED_TABLES, "images", "members", "containers", "skipped", "models")


class ListedFile(NamedTuple):
    """A row of a file list: the fields of a `DataFile`, and the file's role in one snapshot."""

    name: str
    table: str
    cluster: int | None
    row_count: int
    byte_count: int
    segment: int | None = None  # its number within `cluster`
    deletion_vector: bytes | None = None  # a bit per row, most significant first; None if all are 0

    @property
    def deleted_count(self) -> int:
        return int.from_bytes(self.deletion_vector or b"").bit_count()

    @property
    def live_count(self) -> int:
        return self.row_count - self.deleted_count

    def get_live_mask(self) -> NDArray[np.bool_]:
        if self.deletion_vector is None:
            return np.ones(self.row_count, bool)
        bits = np.unpackbits(np.frombuffer(self.deletion_vector, np.uint8), count=self.row_count)
        return np.logical_not(bits)

    def delete_rows(self, deletion_vector: bytes) -> ListedFile:
        """Return the file with the rows of `deletion_vector` deleted too."""
        bits = int.from_bytes(deletion_vector) | int.from_bytes(self.deletion_vector or b"")
        return self._replace(deletion_vector=bits.to_bytes(len(deletion_vector)))


def encode_deletion_vector(row_count: int, row_indices: NDArray[np.integer]) -> bytes:
    is_deleted = np.zeros(row_count, bool)
    is_deleted[row_indices] = True
    return np.packbits(is_deleted).tobytes()


def build_file_table(files: Iterable[ListedFile]) -> pa.Table:
    rows = [dict(zip(schema.FILE_LIST.names, file, strict=True)) for file in files]
    return pa.Table.from_pylist(rows, schema.FILE_LIST)


def parse_file_table(table: pa.Table) -> list[ListedFile]:
    """Invert `build_file_table`. `table` may lack the columns that format 2 added."""
    return list(map(ListedFile, *table.to_pydict().values(), strict=True))


def write_file_list(directory: Directory, name: str, files: Iterable[ListedFile]) -> str:
    """Write `files` in address order, oldest first within a segment, and return the checksum."""

    def get_sort_key(file: ListedFile) -> tuple[str, int, int, int, str]:
        snapshot_number = layout.parse_snapshot_number(file.name) or 0
        return file.table, file.cluster or 0, file.segment or 0, snapshot_number, file.name

    data = encode_parquet(build_file_table(sorted(files, key=get_sort_key)))
    directory.write(name, data)
    return compute_checksum(data)


def read_file_list(directory: Directory, name: str, manifest: Manifest | None) -> list[ListedFile]:
    """Read and validate the whole list `name`. `manifest` is None if it is not committed yet."""
    table = _read_table(directory, name, manifest)
    with translate_parse_errors(directory, name):
        files = parse_file_table(table)
        _check_rows(files, layout.parse_snapshot_number(name) or 0)
        if manifest:
            _check_totals(files, manifest)
    return _number_segments(files) if manifest and manifest.format_version == 1 else files


def read_table_files(directory: Directory, manifest: Manifest, table_name: str) -> list[ListedFile]:
    """Read the rows of one table. A list that passes its checksum was validated by its writer."""
    name = manifest.file_list_name
    if name not in manifest.checksums:
        files = read_file_list(directory, name, manifest)
        return [file for file in files if file.table == table_name]
    table = _read_table(directory, name, manifest)
    return parse_file_table(table.filter(pc.equal(table["table"], table_name)))


def _read_table(directory: Directory, name: str, manifest: Manifest | None) -> pa.Table:
    """Without a checksum, read only the columns of format 1, which suffice for a vacuum."""
    checksum = manifest.checksums.get(name) if manifest else None
    columns = schema.FILE_LIST if checksum else schema.FILES
    data = read_verified_bytes(directory, name, checksum)
    with translate_parse_errors(directory, name):
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        table = file.read(columns.names, use_threads=False)
        if table.schema != columns:
            raise ValueError(f"its columns have types {', '.join(map(str, table.schema.types))}")
        if len(table) != file.metadata.num_rows:
            raise ValueError(f"it has {len(table):,} rows, expected {file.metadata.num_rows:,}")
    return table


def _number_segments(files: list[ListedFile]) -> list[ListedFile]:
    """In format 1, each file of a cluster is a segment."""
    file_counts = Counter[int]()
    numbered_files = []
    for file in files:
        if file.cluster is not None:
            file = file._replace(segment=file_counts[file.cluster])
            file_counts[file.cluster or 0] += 1
        numbered_files.append(file)
    return numbered_files


def _check_rows(files: list[ListedFile], snapshot_number: int) -> None:
    for file in files:
        if not _is_valid_row(file, snapshot_number):
            raise ValueError(f"invalid row {file[:5]}")
    for file_name, count in Counter(file.name for file in files).most_common(1):
        if count > 1:
            raise ValueError(f"it lists {file_name} {count} times")
    if not any(file.table == "models" for file in files):
        raise ValueError("it lists no model")


def _is_valid_row(file: ListedFile, snapshot_number: int) -> bool:
    if None in (file.name, file.table, file.row_count, file.byte_count):
        return False
    if file.table not in _TABLE_NAMES:  # an extension's
        return file.name.startswith(f"{file.table}/")
    is_clustered = file.table in layout.CLUSTERED_TABLES
    parent = layout.get_cluster_directory(file.table, file.cluster) if is_clustered else file.table
    return (
        (file.cluster is not None) == is_clustered
        and file.name.startswith(f"{parent}/")
        and 0 < (layout.parse_snapshot_number(file.name) or 0) <= snapshot_number
    )


def _check_totals(files: list[ListedFile], manifest: Manifest) -> None:
    def require_equal(listed_value: object, key: str, expected: object) -> None:
        if listed_value != expected:
            raise ValueError(
                f"`{key}` is {listed_value} by this list, and {expected} in "
                f"{layout.get_manifest_name(manifest.snapshot_number)}, so that may be the "
                "corrupt file"
            )

    def count_rows(table_name: str) -> int:
        return sum(file.live_count for file in files if file.table == table_name)

    require_equal(count_rows("vectors"), "images", manifest.image_count)
    require_equal(count_rows("skipped"), "skipped", manifest.skipped_count)
    models = {file.name: file for file in files if file.table == "models"}
    if manifest.model_file_name not in models:
        require_equal(min(models), "model", manifest.model_file_name)
    cluster_count = models[manifest.model_file_name].row_count
    require_equal(cluster_count, "clusters", manifest.cluster_count)
    clusters = (file.cluster or 0 for file in files if file.table == "vectors")
    require_equal(max(cluster_count, max(clusters, default=0) + 1), "clusters", cluster_count)
    has_image_files = any(file.table == "images" for file in files)
    if manifest.image_count and manifest.settings.features and not has_image_files:
        raise ValueError("it lists no file of the images table")
