"""The output of `cbir duplicates`, checked against the files as they are now."""

import re
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cbir.arrays import Ints
from cbir.errors import CbirError, UsageError, is_missing
from cbir.filesystem import Directory, open_directory
from cbir.filesystem.directory import FileInfo
from cbir.filesystem.names import decode_name
from cbir.filesystem.output import SUCCESS_FILE_NAME
from cbir.pipelines.dedup.groups import GROUP_ROW
from cbir.server import limits
from cbir.store.originals import has_source_files
from cbir.store.rows import RowReader

MAX_MEMBER_COUNT = 100  # listed for one group

_MEMBER_COLUMNS = ["path", "keep", "relation", "label", "width", "height", "file_size"]
_SAMPLE_SIZE = 1000
_MAX_CONCURRENT_STATS = 32
_CLOCK_SKEW_SECONDS = 60
_LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
# A command reads these as an option, a spreadsheet as a formula, and a shell drops a space.
_UNSAFE_PREFIX = re.compile(r"""[-+=@#~"'\s]""")


class PathList(NamedTuple):
    content: bytes
    omitted_count: int


def list_result_files(directory: Directory) -> list[FileInfo]:
    """Return the Parquet files of a finished job, and none while a run is replacing them."""
    files = sorted(directory.list())
    if SUCCESS_FILE_NAME not in (file.name for file in files):
        return []
    return [file for file in files if re.fullmatch(r"duplicates-[\w-]+\.parquet", file.name)]


@dataclass(frozen=True, eq=False)
class DuplicateGroups:
    directory: Directory
    files: list[FileInfo]
    rows: pa.Table  # by group, with the keeper first
    offsets: Ints  # the first row of each group, then the number of rows

    @classmethod
    def read(cls, directory: Directory, row_reader: RowReader) -> DuplicateGroups:
        location, files = directory.location, list_result_files(directory)
        if not files:
            raise CbirError(
                f"{location} is not the output of `cbir duplicates INDEX OUT`; give that OUT"
            )
        if sum(file.size for file in files) > limits.MAX_DUPLICATES_BYTES:
            raise CbirError(
                f"{location} is over the limit of {limits.MAX_DUPLICATES_BYTES / 1e6:g} MB for "
                "review; run `cbir duplicates` on a part of the index, with --where"
            )
        try:
            tables = [pq.ParquetFile(pa.BufferReader(directory.read(f.name))).read() for f in files]
            rows = pa.concat_tables(tables).select(GROUP_ROW.names)
        except (pa.ArrowException, KeyError) as error:
            raise CbirError(
                f"cannot read {location}: {error}; run `cbir duplicates` again"
            ) from None
        if pc.any(pc.equal(rows["side"], "other")).as_py():
            raise CbirError(
                f"{location} was made with --against, and only indexed images are served; "
                "review it with `cbir duplicates --against OTHER --html FILE`"
            )
        rows = rows.append_column("is_keeper", pc.equal(rows["relation"], "keeper"))
        rows = rows.sort_by(
            [("group", "ascending"), ("is_keeper", "descending"), ("path", "ascending")]
        )
        if rows and row_reader.find_addresses(rows["path"][:_SAMPLE_SIZE].to_pylist()).max() < 0:
            raise CbirError(
                f"{location} lists the images of another index; give the OUT of this one"
            )
        starts = np.flatnonzero(np.diff(rows["group"].to_numpy(), prepend=0))
        return cls(directory, files, rows, np.append(starts, len(rows)))

    def count_totals(self) -> dict[str, int]:
        return {
            "total": len(self.offsets) - 1,
            "copies": len(self.rows) - (pc.sum(self.rows["keep"]).as_py() or 0),
            "saving": pc.sum(self.rows["saving"].take(self.offsets[:-1])).as_py() or 0,
        }

    def list_groups(self, row_reader: RowReader, offset: int, k: int) -> list[dict[str, Any]]:
        bounds = self.offsets[offset : offset + k + 1].tolist()
        spans = pairwise(bounds)
        slices = (self.rows[start : min(stop, start + MAX_MEMBER_COUNT)] for start, stop in spans)
        rows = pa.concat_tables([self.rows[:0], *slices])
        rows = rows.append_column(
            "changed", pa.array(self._find_changed(row_reader, rows), pa.bool_())
        )
        groups = (list(members) for _, members in groupby(rows.to_pylist(), itemgetter("group")))
        return [
            {name: members[0][name] for name in ("group", "members", "saving")}
            | {
                "files": [
                    {name: row[name] for name in (*_MEMBER_COLUMNS, "changed")} for row in members
                ]
            }
            for members in groups
        ]

    def require_paths(self, paths: Collection[str]) -> None:
        """Raise for a path that is in no group, as the copy that it meant would be listed."""
        if unknown_paths := set(paths).difference(self.rows["path"].to_pylist()):
            raise UsageError(
                f"{min(unknown_paths)!r} is in no group; give paths as /api/duplicates lists them"
            )

    def list_copies(self, row_reader: RowReader, kept_paths: Collection[str]) -> PathList:
        """Return a line for each file with `keep = false`, except `kept_paths`.

        A file is omitted if it or its keeper has changed, or if its path does not fit on one line.
        """
        rows = self.rows.filter(pc.or_(self.rows["is_keeper"], pc.invert(self.rows["keep"])))
        lines, omitted_count, has_keeper = [], 0, False
        columns = (rows[name].to_pylist() for name in ("path", "is_keeper"))
        for path, is_keeper, is_changed in zip(
            *columns, self._find_changed(row_reader, rows), strict=True
        ):
            if is_keeper:
                has_keeper = not is_changed
            elif path in kept_paths:
                continue
            elif is_changed or not has_keeper or _LINE_BREAK.search(path):
                omitted_count += 1
            else:
                lines.append(
                    decode_name(f"./{path}" if _UNSAFE_PREFIX.match(path) else path) + b"\n"
                )
        return PathList(b"".join(lines), omitted_count)

    def _find_changed(self, row_reader: RowReader, rows: pa.Table) -> list[bool]:
        """Return for each of `rows` whether its file is gone, or differs from the job's."""
        snapshot, paths = row_reader.snapshot, rows["path"].to_pylist()
        source, has_files = open_directory(snapshot.source), has_source_files(row_reader)
        written_time = min(file.modified_time for file in self.files)

        def is_changed(path: str, file_size: int, address: int) -> bool:
            if address < 0 or not has_files:
                return address < 0
            member = snapshot.member_finder.find_member(path)
            try:
                file = source.stat(member.locator.container if member else path)
            except OSError as error:
                if is_missing(error):
                    return True
                raise
            # A time in the future is that of a camera's wrong clock, not of an edit.
            is_newer = written_time < file.modified_time < time.time() + _CLOCK_SKEW_SECONDS
            return is_newer or (not member and file.size != file_size)

        arguments = paths, rows["file_size"].to_pylist(), row_reader.find_addresses(paths).tolist()
        if not source.is_remote:
            return list(map(is_changed, *arguments, strict=True))
        with ThreadPoolExecutor(_MAX_CONCURRENT_STATS) as pool:
            return list(pool.map(is_changed, *arguments, buffersize=4 * _MAX_CONCURRENT_STATS))
