"""Remove the ancillary chunks of a PNG that would make Pillow reject valid pixel data."""

import io
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from cbir.errors import UnreadableImageError
from cbir.images import formats

_SIGNATURE_LENGTH = 8
_HEADER = struct.Struct(">I4s")
_CRC_LENGTH = 4
_ANIMATION_CHUNKS = (b"acTL", b"fcTL", b"fdAT")  # ancillary by name, but they contain frames


class Chunk(NamedTuple):
    type: bytes
    start: int
    data_length: int

    @property
    def data_offset(self) -> int:
        return self.start + _HEADER.size

    @property
    def end(self) -> int:
        return self.data_offset + self.data_length + _CRC_LENGTH


def list_chunks(file: IO[bytes]) -> Iterator[Chunk]:
    """Yield the chunks before IEND. The last may extend past the end of a truncated `file`."""
    start = _SIGNATURE_LENGTH
    while True:
        file.seek(start)
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            return
        data_length, chunk_type = _HEADER.unpack(header)
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            return
        chunk = Chunk(chunk_type, start, data_length)
        yield chunk
        start = chunk.end


def remove_invalid_chunks(file: IO[bytes]) -> bytes | None:
    """Return `file` without invalid ancillary chunks (as in libpng), or None if it has none."""
    from PIL.PngImagePlugin import PngStream

    stream = PngStream(file)
    invalid_chunks = []
    has_pixels = False
    for chunk in list_chunks(file):
        has_pixels |= chunk.type == b"IDAT"
        is_ancillary = chunk.type[:1].islower() and chunk.type not in _ANIMATION_CHUNKS
        if not is_ancillary and chunk.type != b"IHDR":  # IHDR gives the mode, which tRNS needs
            continue
        try:
            if hasattr(stream, f"chunk_{chunk.type.decode()}"):
                data = stream.call(chunk.type, chunk.data_offset, chunk.data_length)
            else:
                data = file.read(chunk.data_length)
            stream.crc(chunk.type, data)
        except SyntaxError, ValueError, OSError:
            if not has_pixels and chunk.end > file.seek(0, io.SEEK_END):
                raise UnreadableImageError(formats.TRUNCATED_REASON) from None
            if is_ancillary:
                invalid_chunks.append(chunk)
    if not invalid_chunks:
        return None
    repaired = io.BytesIO()
    file.seek(0)
    for chunk in invalid_chunks:
        repaired.write(file.read(chunk.start - file.tell()))
        file.seek(chunk.end)
    repaired.write(file.read())
    return repaired.getvalue()
