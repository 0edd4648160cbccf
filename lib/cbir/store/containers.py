"""The containers table and the members table, which spare a rerun from opening a container."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from cbir.filesystem import Directory
from cbir.sources.containers.annotations import ColumnTypes
from cbir.sources.containers.members import Locator
from cbir.sources.containers.names import iterate_ancestors
from cbir.store import parquet, schema
from cbir.store.cache import Cache

_CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class ContainerState:
    """A row of the containers table. docs/format.md defines its columns."""

    path: str
    file_size: int
    stamp: str
    parts: Sequence[str] = ()  # the files of the members table that list this version
    retained_parts: Sequence[str] = ()  # those of earlier versions, while this one has a `reason`
    column_types: ColumnTypes = field(default_factory=dict)
    reason: str | None = None
    is_retryable: bool = False

    @property
    def all_parts(self) -> list[str]:
        """The newest first."""
        return [*self.parts, *self.retained_parts]


class StoredMember(NamedTuple):
    locator: Locator
    hash: bytes


def build_container_table(containers: Iterable[ContainerState]) -> pa.Table:
    rows = [
        {
            "path": container.path,
            "file_size": container.file_size,
            "stamp": container.stamp,
            "parts": container.parts,
            "retained_parts": container.retained_parts,
            "columns": encode_column_types(container.column_types),
            "reason": container.reason,
            "retry": container.is_retryable,
        }
        for container in containers
    ]
    return pa.Table.from_pylist(rows, schema.CONTAINERS)


def parse_container_table(table: pa.Table) -> dict[str, ContainerState]:
    return {
        row["path"]: ContainerState(
            row["path"],
            row["file_size"],
            row["stamp"],
            tuple(row["parts"]),
            tuple(row["retained_parts"]),
            decode_column_types(row["columns"]),
            row["reason"],
            row["retry"],
        )
        for row in table.to_pylist()
    }


def encode_column_types(column_types: ColumnTypes) -> str:
    return json.dumps({name: str(data_type) for name, data_type in column_types.items()})


def decode_column_types(text: str) -> ColumnTypes:
    return {name: pa.type_for_alias(alias) for name, alias in json.loads(text).items()}


class MemberFinder:
    """Looks up the indexed images of `containers` by path. It is thread-safe."""

    def __init__(self, directory: Directory, containers: Mapping[str, ContainerState]) -> None:
        self._directory, self._containers = directory, containers
        self._cache = Cache(_CACHE_BYTES)

    def find_member(self, path: str) -> StoredMember | None:
        """Return None for the path of a loose file."""
        for container in filter(None, map(self._containers.get, iterate_ancestors(path))):
            for part in container.all_parts:
                rows = self._read_part(part)
                if (row_index := rows["path"].index(path).as_py()) >= 0:
                    (row,) = rows.slice(row_index, 1).to_pylist()
                    if row["status"] == "image" and (locator := Locator.from_dict(row["locator"])):
                        return StoredMember(locator, bytes.fromhex(row["stamp"]))
        return None

    def _read_part(self, part: str) -> pa.Table:
        columns = ["path", "status", "stamp", "locator"]
        return self._cache.get(part, lambda: parquet.read_table(self._directory, part, columns))
