"""Split a HEIF or AVIF file, or one of its boxes, into boxes."""

import struct
from collections.abc import Iterator


def split_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and payload of each ISO BMFF box in `data`."""
    while len(data) >= 8:
        size, box_type = struct.unpack_from(">I4s", data)
        header_length = 8
        if size == 1 and len(data) >= 16:
            (size,), header_length = struct.unpack_from(">Q", data, 8), 16
        if size < header_length:  # zero means that the box extends to the end of `data`
            size = len(data)
        yield box_type, data[header_length:size]
        data = data[size:]
