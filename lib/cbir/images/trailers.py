"""Locate the parts of an image file that its decoder does not return."""

import io
import struct
from collections.abc import Iterator

from cbir.images import jpeg, png
from cbir.images.boxes import split_boxes

_GIF_EXTENSION, _GIF_IMAGE = 0x21, 0x2C
_STILL_IMAGE_BOXES = (b"ftyp", b"meta", b"mdat", b"free", b"skip")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PADDING = b"\0\xff\r\n "


def read_trailer(data: bytes, image_format: str) -> bytes:
    """Return the bytes of `data` outside its image, such as a video or gain map, less padding."""
    match image_format:
        case "JPEG":
            trailer = data[jpeg.find_image_end(data) :]
        case "PNG":
            *_, last_chunk = png.list_chunks(io.BytesIO(data))
            trailer = data[last_chunk.end :].removeprefix(_PNG_END)
        case "GIF":
            trailer = data[_find_gif_end(data) :]
        case "WEBP":
            trailer = data[8 + int.from_bytes(data[4:8], "little") :]
        case "BMP":
            trailer = data[int.from_bytes(data[2:6], "little") or len(data) :]
        case "HEIF" | "AVIF":
            # The samples of an image sequence's `moov` are frames, which are compared as such.
            ignored_types = (*_STILL_IMAGE_BOXES, *([b"moov"] if data[11:12] == b"s" else []))
            boxes = split_boxes(memoryview(data))
            trailer = b"".join(
                payload for box_type, payload in boxes if box_type not in ignored_types
            )
        case _:
            trailer = b""
    return trailer.strip(_PADDING)


def iterate_webp_chunks(data: bytes) -> Iterator[bytes]:
    """Yield the type of each chunk of a WebP file, including those inside animation frames."""
    start = 12
    while start + 8 <= len(data):
        chunk_type, size = struct.unpack_from("<4sI", data, start)
        yield chunk_type
        start += 8 + (16 if chunk_type == b"ANMF" else size + size % 2)


def _find_gif_end(data: bytes) -> int:
    def get_color_table_size(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    offset = 13 + get_color_table_size(data[10])
    while offset + 10 < len(data) and data[offset] in (_GIF_EXTENSION, _GIF_IMAGE):
        offset += (
            2 if data[offset] == _GIF_EXTENSION else 11 + get_color_table_size(data[offset + 9])
        )
        while offset < len(data) and data[offset]:
            offset += data[offset] + 1
        offset += 1
    return data.find(b";", offset) + 1 or len(data)
