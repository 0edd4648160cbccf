"""An object in a bucket as a file for sequential reading, fetched in blocks ahead of the reader."""

import io
import os
from collections import OrderedDict
from collections.abc import Buffer, Callable
from concurrent.futures import Future, ThreadPoolExecutor

from cbir.filesystem.remote_file import ByteRange

BLOCK_BYTES = 4 << 20
READ_AHEAD_BLOCK_COUNT = 2

_MAX_CACHED_BLOCK_COUNT = 8  # a Parquet reader alternates between its columns


class RemoteStream(io.RawIOBase):
    """Reads within `span` share blocks. Any other read is one request for exactly its bytes."""

    def __init__(
        self,
        span: ByteRange,
        get_size: Callable[[], int],
        fetch_range: Callable[[int, int], memoryview],
    ) -> None:
        self._span, self._get_size, self._fetch_range = span, get_size, fetch_range
        self._position = 0
        self._blocks: OrderedDict[int, Future[memoryview]] = OrderedDict()
        self._pool = ThreadPoolExecutor(READ_AHEAD_BLOCK_COUNT + 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._blocks.clear()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = self._get_size() if whence == os.SEEK_END else self._position * whence
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        target, (start, stop) = memoryview(buffer), self._span
        if start <= self._position < stop:
            block_index, offset = divmod(self._position - start, BLOCK_BYTES)
            content = self._get_block(block_index)[offset : offset + len(target)]
        else:
            content = self._fetch_range(self._position, self._position + len(target))
        target[: len(content)] = content
        self._position += len(content)
        return len(content)

    def readall(self) -> bytes:
        content = bytearray(max(self._get_size() - self._position, 0))
        count = 0
        while count < len(content) and (added := self.readinto(memoryview(content)[count:])):
            count += added
        return bytes(content[:count])

    def _get_block(self, block_index: int) -> memoryview:
        span_start, span_stop = self._span
        for index in range(block_index, block_index + READ_AHEAD_BLOCK_COUNT + 1):
            if index in self._blocks:
                self._blocks.move_to_end(index)
            elif (start := span_start + index * BLOCK_BYTES) < span_stop:
                stop = min(start + BLOCK_BYTES, span_stop)
                self._blocks[index] = self._pool.submit(self._fetch_range, start, stop)
        while len(self._blocks) > _MAX_CACHED_BLOCK_COUNT:
            self._blocks.popitem(last=False)
        return self._blocks[block_index].result()
