"""List and read a tar archive in one forward pass. It may be compressed."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack
from io import BufferedReader
from typing import IO, Any

from cbir.sources.containers.members import (
    ArchiveEntry,
    DamagedContainerError,
    Encoding,
    FormatErrorTranslator,
    Locator,
    check_total_expansion,
)
from cbir.sources.containers.names import MemberNamer
from cbir.sources.containers.tar_headers import iterate_headers

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}

_translated_errors = FormatErrorTranslator(
    "tar",
    DamagedContainerError,
    *(tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(ValueError, IndexError, OverflowError, RecursionError),  # from invalid extended headers
)


class TarReader(ExitStack):
    """Reads `stream`. Unless `encoding` is known, its first bytes identify the compression."""

    def __init__(self, stream: BufferedReader, encoding: Encoding | None = None) -> None:
        super().__init__()
        header = b"" if encoding == "tar" else stream.peek()
        decompress = next(
            (f for magic, f in _DECOMPRESSORS.items() if header.startswith(magic)), None
        )
        self.encoding: Encoding = "compressed_tar" if decompress else "tar"
        self._stream: BufferedReader = (
            self.enter_context(decompress(stream)) if decompress else stream
        )

    def read_content(self, locator: Locator) -> bytes:
        with _translated_errors:
            self._stream.seek(locator.offset)
            if len(content := self._stream.read(locator.length)) < locator.length:
                raise EOFError(f"it ends inside the member at byte {locator.offset:,}")
        return content

    def iterate_entries(self, container: str, size: int) -> Iterator[ArchiveEntry]:
        """Yield the entries that can be listed, then raise if the archive of `size` is damaged."""
        namer = MemberNamer(container)
        with _translated_errors:
            headers = iterate_headers(self._stream, can_rewind=self.encoding == "tar")
            for name, offset, length, modified_time, member_type in headers:
                if member_type == tarfile.DIRTYPE:
                    continue
                path, reason = namer.create_path(name), None
                locator: Locator | None = Locator(container, self.encoding, offset, length, length)
                if member_type == tarfile.GNUTYPE_SPARSE:
                    reason = "a sparse file, which is not read from a tar"
                elif self.encoding == "tar" and offset + length > size:
                    raise EOFError(f"it ends inside {path.removeprefix(container + '/')}")
                else:  # a compressed member is skipped only by decompressing it
                    check_total_expansion(offset + length, size)
                    locator = locator if member_type == tarfile.REGTYPE else None
                yield ArchiveEntry(path, modified_time, locator, reason)
