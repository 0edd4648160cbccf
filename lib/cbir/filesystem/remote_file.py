"""An object in a bucket as a seekable file, read in as few sequential requests as possible."""

import io
import os
from collections.abc import Callable, Sequence

import pyarrow as pa

type ByteRange = tuple[int, int]  # the start and the exclusive end
type RangeFetcher = Callable[[Sequence[ByteRange]], Sequence[memoryview]]

TAIL_BYTES = 64 << 10  # what a Parquet reader requests first, to find the footer


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, tail: memoryview, fetch_ranges: RangeFetcher) -> None:
        self._size, self._position = size, 0
        self._fetch_ranges = fetch_ranges
        self._blocks = [(size - len(tail), tail)]  # each fetched range's start and content

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self._size if size < 0 else min(start + size, self._size)
        if end <= start:
            return b""
        content = self._find_content(start, end) or self._fetch_ranges([(start, end)])[0]
        self._position = end
        return content.tobytes()

    def prefetch_ranges(self, ranges: Sequence[ByteRange]) -> None:
        missing_ranges = [
            (start, end)
            for start, end in ranges
            if 0 <= start < end <= self._size and not self._find_content(start, end)
        ]
        if missing_ranges:
            starts = (start for start, _ in missing_ranges)
            self._blocks += zip(starts, self._fetch_ranges(missing_ranges), strict=True)

    def _find_content(self, start: int, end: int) -> memoryview | None:
        for block_start, content in self._blocks:
            if block_start <= start and end <= block_start + len(content):
                return content[start - block_start : end - block_start]
        return None


class RemoteFile(pa.PythonFile):  # type: ignore[misc]
    """A file in which each read is a request, unless it is in the tail or a prefetched range."""

    @classmethod
    def create(cls, size: int, tail: memoryview, fetch_ranges: RangeFetcher) -> RemoteFile:
        """Return a file of `size` bytes that ends with `tail`."""
        reader = _RangeReader(size, tail, fetch_ranges)
        file = cls(reader, mode="r")
        file._reader = reader
        return file

    def prefetch_ranges(self, ranges: Sequence[ByteRange]) -> None:
        """Fetch `ranges` concurrently. Those that are not within the file are ignored."""
        self._reader.prefetch_ranges(ranges)
