"""JPEGs for the page. They are encoded from decoded pixels, so they have no source metadata."""

import io
from typing import NamedTuple

from PIL import Image

from cbir.arrays import Pixels
from cbir.errors import MissingCapabilityError, UnreadableImageError
from cbir.images.decode import decode_image
from cbir.matching.difference import draw_difference
from cbir.search.indexed import require_addresses
from cbir.store import originals
from cbir.store.cache import Cache
from cbir.store.rows import RowReader

_CACHE_BYTES = 32 << 20
_MAX_CACHED_SIDE = 1024
_MAX_STORED_SIDE = 320  # a stored thumbnail has no more detail to show
_MAX_DIFFERENCE_SIDE = 2048


class Picture(NamedTuple):
    jpeg: bytes
    is_original: bool = True  # or else the index's 32 × 32 thumbnail

    @property
    def nbytes(self) -> int:
        return len(self.jpeg)


def encode_jpeg(pixels: Pixels, max_side: int) -> bytes:
    """Reduce `pixels` to `max_side`. A large one is for close inspection, so it loses less."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS, reducing_gap=None)
    is_large = max_side > _MAX_CACHED_SIDE
    image.save(buffer, "JPEG", quality=94 if is_large else 82, subsampling=0 if is_large else 2)
    return buffer.getvalue()


def find_image(row_reader: RowReader, path: str) -> tuple[int, bytes]:
    """Return the address of the indexed `path`, and the hash of its content."""
    addresses = require_addresses(row_reader, [path])
    if not row_reader.snapshot.has_images:
        raise MissingCapabilityError("an index of vectors has no pictures")
    return int(addresses[0]), row_reader.take_columns(addresses, "hash")[0][0].as_py()


class ThumbnailRenderer:
    def __init__(self) -> None:
        self._cache = Cache(_CACHE_BYTES)

    def render_thumbnail(
        self, row_reader: RowReader, address: int, content_hash: bytes, max_side: int
    ) -> Picture:
        """Draw the file if it is as it was indexed, and otherwise the stored thumbnail."""
        key = content_hash, max_side
        if picture := self._cache.find(key):
            return picture  # type: ignore[no-any-return]
        if content := originals.read_original(row_reader, address):
            try:
                picture = Picture(
                    encode_jpeg(decode_image(content, (max_side, 1)).pixels, max_side)
                )
            except UnreadableImageError:  # it fitted the memory limit only at the indexing size
                return self._render_stored(row_reader, address, max_side)
            if max_side <= _MAX_CACHED_SIDE:
                self._cache.put(key, picture)
            return picture
        return self._render_stored(row_reader, address, max_side)

    def _render_stored(self, row_reader: RowReader, address: int, max_side: int) -> Picture:
        thumbnail = originals.read_stored_thumbnail(row_reader, address)
        pixels = thumbnail.restore_shape(min(max_side, _MAX_STORED_SIDE))
        return Picture(encode_jpeg(pixels, max_side), is_original=False)


def render_difference(row_reader: RowReader, path: str, other_path: str) -> bytes:
    images = []
    for each in (path, other_path):
        if not (content := originals.read_original(row_reader, find_image(row_reader, each)[0])):
            raise MissingCapabilityError(
                f"the file of {each!r} is missing, or has changed since indexing"
            )
        images.append(decode_image(content, (_MAX_DIFFERENCE_SIDE, 1)))
    return encode_jpeg(
        draw_difference(images[0], images[1], _MAX_DIFFERENCE_SIDE), _MAX_DIFFERENCE_SIDE
    )
