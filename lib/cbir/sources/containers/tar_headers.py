"""Iterate over the headers of a tar archive, and tell its end from damage."""

import math
import re
import tarfile
import zlib
from collections.abc import Iterator
from io import BufferedReader
from typing import NamedTuple

MAX_HEADER_BYTES = 1 << 20

_BLOCK_BYTES = tarfile.BLOCKSIZE
_MAX_PADDING_BYTES = 4 << 20  # more zeros are the unwritten part of a preallocated download
_MAX_CORRUPT_BYTES = 64 << 20
# A ustar block with no name prefix: its name, size, time, checksum and type.
_PLAIN_BLOCK = re.compile(
    rb"(.{100}).{24}([0-7]{11})[\0 ]([0-7]{11})[\0 ]([0-7]{6}\0 )([0x]).{100}ustar.{83}\0.{166}",
    re.S,
)
_TIME_RECORDS = re.compile(rb"(?:\d+ (?:[ac]time=[\d.]+|mtime=(\d{1,12}(?:\.\d+)?))\n)+\0")


class TarHeader(NamedTuple):
    name: str
    offset: int  # of the data
    size: int
    modified_time: float
    type: bytes


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Override tarfile's hook for subclasses, which reads an extended header of any size."""
        is_header = self.type in b"xXgLK"
        if self.size < 0 or (is_header and self.size > MAX_HEADER_BYTES):
            raise ValueError(f"the header at byte {self.offset:,} has size {self.size:,}")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def iterate_headers(stream: BufferedReader, can_rewind: bool) -> Iterator[TarHeader]:
    """Yield the headers that are intact, then raise if any is lost.

    `TarFile.next` takes a truncated or corrupt header for the end of the archive. This continues
    past one, and past the end marker of a concatenated archive. Unless `can_rewind`, `stream` only
    moves forward.
    """
    read_ahead = stream.read if can_rewind else stream.peek  # which copies the whole buffer
    archive = tarfile.TarFile(
        fileobj=stream, tarinfo=_BoundedTarInfo, encoding="utf-8", stream=True
    )
    offset = padding_size = _BLOCK_BYTES  # if the first block is an end marker
    if first := archive.firstmember:  # type: ignore[attr-defined]
        offset, padding_size = archive.offset, 0
        yield _convert_info(first)
    corrupt_size, corrupt_offset = 0, None
    while padding_size <= _MAX_PADDING_BYTES and corrupt_size <= _MAX_CORRUPT_BYTES:
        stream.seek(offset)
        if not archive.pax_headers and (
            header := _parse_plain_header(read_ahead(3 * _BLOCK_BYTES), offset)
        ):
            padding_size, offset = 0, header.offset + -(-header.size // _BLOCK_BYTES) * _BLOCK_BYTES
            yield header
            continue
        stream.seek(offset)
        try:
            info = _BoundedTarInfo.fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            padding_size += _BLOCK_BYTES
        except tarfile.EmptyHeaderError, tarfile.TruncatedHeaderError:  # type: ignore[attr-defined]
            break
        except tarfile.HeaderError:
            corrupt_size += _BLOCK_BYTES
            corrupt_offset = corrupt_offset or offset
        else:
            padding_size, offset = 0, archive.offset
            yield _convert_info(info)
            continue
        offset = stream.tell()
    if corrupt_offset:
        raise ValueError(f"invalid header at byte {corrupt_offset:,}")
    if padding_size > _MAX_PADDING_BYTES:
        raise EOFError(f"only zeros follow byte {offset - padding_size:,}")
    if not padding_size:
        raise EOFError(f"it has no end marker at byte {offset:,}")


def _convert_info(info: tarfile.TarInfo) -> TarHeader:
    if info.size < 0:
        raise ValueError(f"the header at byte {info.offset:,} has size {info.size:,}")
    member_type = tarfile.REGTYPE if info.isreg() else info.type
    member_type = tarfile.GNUTYPE_SPARSE if info.issparse() else member_type
    modified_time = float(info.mtime) if math.isfinite(info.mtime) else 0.0
    return TarHeader(info.name, info.offset_data, info.size, modified_time, member_type)


def _parse_plain_header(data: bytes, offset: int) -> TarHeader | None:
    """Parse a regular file's header at the start of `data`, or return None for tarfile to do so.

    tarfile takes ten times as long, which adds 5% to indexing the shards of `webdataset`.
    Their extended headers hold only times.
    """
    start, exact_time = 0, None
    while match := _PLAIN_BLOCK.match(data, start):
        name, size, modified_time, checksum, member_type = match.groups()
        # Adler-32's low half is one more than the sum of the bytes. The field counts as blanks.
        byte_sum = (zlib.adler32(match[0]) & 0xFFFF) - 1 - sum(checksum) + 8 * ord(" ")
        if byte_sum != int(checksum[:6], 8):
            break
        start += _BLOCK_BYTES
        if member_type == tarfile.REGTYPE:
            text = name.partition(b"\0")[0].decode(errors="surrogateescape")
            seconds = float(exact_time or int(modified_time, 8))
            return TarHeader(text, offset + start, int(size, 8), seconds, member_type)
        records = _TIME_RECORDS.match(data, start, start + _BLOCK_BYTES)
        if not records or len(records[0]) - 1 != int(size, 8):
            break
        start, exact_time = start + _BLOCK_BYTES, records[1]
    return None
