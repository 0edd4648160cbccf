"""Find a JPEG's end-of-image marker, and append it if the file is otherwise complete."""

import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from PIL import Image

from cbir.images import formats

_EOI = b"\xff\xd9"
_SOS = 0xDA
# Inside entropy-coded data, 0xFF precedes only 0x00, a restart marker or a fill byte.
_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
_FILLER = bytes(range(1, 255)) * 16  # arbitrary entropy-coded data, with no marker
_MAX_TRAILING_ZEROS = 8
_MAX_COMPARED_PIXELS = 50_000_000


class _Scan(NamedTuple):
    component_ids: bytes
    coefficients: range  # those whose least significant bit the scan codes
    data_offset: int


def repair_end_marker(image: Image.Image, file: IO[bytes]) -> bytes | None:
    """Return `file` with an end marker appended, or None if it has one or is truncated.

    `image` is the unloaded header of `file`, and has passed the limits of `formats.draft_image`.
    """
    file.seek(-len(_EOI), io.SEEK_END)
    if file.read() == _EOI:
        return None
    file.seek(0)
    data = file.read()
    # Motion photos and others have a trailer after the marker. An Exif thumbnail has its own.
    first_scan = next(_parse_scans(data), None)
    if first_scan is None or data.rfind(_EOI, first_scan.data_offset) >= 0:
        return None
    scans = list(_parse_scans(data))
    # A run of zeros may be the rest of a preallocated download, and would decode as scan data.
    content = data[: len(data.rstrip(b"\0")) + _MAX_TRAILING_ZEROS].rstrip(b"\xff")
    is_progressive = bool(image.info.get("progressive"))
    if not _covers_all_coefficients(scans, image, is_progressive):
        return None
    if not _is_last_scan_complete(content, scans[-1], is_progressive):
        return None
    return content + _EOI


def find_image_end(data: bytes) -> int:
    """Return the offset after the end marker of the first image in `data`, or else its length."""
    ends = (start for marker, start, _ in _iterate_segments(data) if marker == _EOI[1])
    return next(ends, len(data))


def _iterate_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker of each segment, and the offsets between which its length and data lie."""
    offset = 2
    while marker := _SEGMENT_MARKER.search(data, offset):
        start = marker.end()
        offset = start + int.from_bytes(data[start : start + 2])
        yield marker[0][1], start, offset


def _parse_scans(data: bytes) -> Iterator[_Scan]:
    for marker, start, offset in _iterate_segments(data):
        if marker == _SOS and start + 8 <= offset <= len(data):
            header = data[start + 2 : offset]
            first, last, approximation = header[-3:]
            coefficients = range(0) if approximation & 0x0F else range(first, last + 1)
            yield _Scan(header[1:-3:2], coefficients, offset)


def _covers_all_coefficients(scans: list[_Scan], image: Image.Image, is_progressive: bool) -> bool:
    """Return False for a file that is truncated before the header of its last scan."""
    coded = {
        (component_id, coefficient)
        for scan in scans
        for component_id in scan.component_ids
        for coefficient in (scan.coefficients if is_progressive else range(64))
    }
    return len(coded) >= 64 * len(image.getbands())


def _is_last_scan_complete(content: bytes, scan: _Scan, is_progressive: bool) -> bool:
    """Return whether appending bytes to `content` leaves the decoded pixels unchanged.

    libjpeg reports a short scan only as a warning, which Pillow discards. It skips extra bytes
    after a complete scan, and decodes them as data after an incomplete one.
    """
    restart_count = len(_RESTART_MARKER.findall(content, scan.data_offset))
    filler = _FILLER + bytes([0xFF, 0xD0 + restart_count % 8]) + _FILLER
    checksum, extended_checksum = (
        _checksum_pixels(content + suffix + _EOI, is_progressive) for suffix in (b"", filler)
    )
    return checksum == extended_checksum


def _checksum_pixels(data: bytes, is_progressive: bool) -> int:
    image = formats.open_as_format("JPEG", io.BytesIO(data))
    # At 1/8 scale only DC coefficients are used, which a progressive scan may not contain.
    scale = 1 if is_progressive else 8
    while scale < 8 and image.width * image.height > _MAX_COMPARED_PIXELS * scale**2:
        scale *= 2
    image.draft(None, (max(1, image.width // scale), max(1, image.height // scale)))
    return zlib.crc32(image.tobytes())
