"""List a zip archive from its central directory, and read a member without that directory."""

import calendar
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from itertools import zip_longest
from stat import S_ISLNK
from typing import IO

from cbir.errors import UnreadableImageError
from cbir.sources.containers.members import (
    ArchiveEntry,
    DamagedContainerError,
    FormatErrorTranslator,
    Locator,
)
from cbir.sources.containers.names import MemberNamer

_LOCAL_HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, lengths of the name and the extra
_LOCAL_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED_FLAG = 1
_UTF8_FLAG = 1 << 11
_FORMAT_ERRORS = (
    *(zipfile.BadZipFile, struct.error, ValueError, OverflowError),
    *(zlib.error, lzma.LZMAError, zstd.ZstdError, NotImplementedError),
)


def iterate_entries(stream: IO[bytes], container: str) -> Iterator[ArchiveEntry]:
    """Yield the entries in the order of their data."""
    with (
        FormatErrorTranslator("zip", DamagedContainerError, *_FORMAT_ERRORS),
        _open_archive(stream) as archive,
    ):
        infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    namer = MemberNamer(container)
    for info, next_info in zip_longest(infos, infos[1:]):
        if (name := _decode_name(info)).endswith("/"):
            continue
        offset, reason = info.header_offset, None
        if info.flag_bits & _ENCRYPTED_FLAG:
            reason = "encrypted"
        elif offset < 0 or (next_info and offset + info.compress_size >= next_info.header_offset):
            reason = "corrupt zip member: it overlaps another"  # as in a decompression bomb
        sizes = (min(abs(value), 1 << 62) for value in (offset, info.compress_size, info.file_size))
        locator = Locator(container, "zip", *sizes, info.CRC)  # type: ignore[call-arg]
        year, month, *day_and_time = info.date_time
        modified_time = calendar.timegm((year, min(max(month, 1), 12), *day_and_time))
        is_link = S_ISLNK(info.external_attr >> 16)
        yield ArchiveEntry(
            namer.create_path(name), modified_time, None if is_link else locator, reason
        )


def read_content(stream: IO[bytes], locator: Locator) -> bytes:
    """Return the member, once it passes its checksum."""
    with FormatErrorTranslator("zip member", UnreadableImageError, *_FORMAT_ERRORS):
        stream.seek(locator.offset)
        signature, method, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        if signature != _LOCAL_SIGNATURE:
            raise ValueError(f"no header at byte {locator.offset:,}")
        stream.seek(locator.offset + _LOCAL_HEADER.size + sum(lengths))
        info = zipfile.ZipInfo(f"at byte {locator.offset:,}")
        info.compress_type, info.CRC = method, locator.crc or 0
        info.compress_size, info.file_size = locator.length, locator.size
        with zipfile.ZipExtFile(stream, "r", info) as member:
            return member.read(locator.size or 1)


def _open_archive(stream: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        if isinstance(cause := error.__context__, OSError):  # zipfile hides the storage's errors
            raise cause from None
        raise


def _decode_name(info: zipfile.ZipInfo) -> str:
    """Linux and macOS write UTF-8 without its flag, and some Windows programs write backslashes."""
    name = info.filename.replace("\\", "/")
    try:
        return name if info.flag_bits & _UTF8_FLAG else name.encode("cp437").decode()
    except UnicodeError:
        return name
