"""Queries that name an indexed image."""

from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

from cbir.arrays import Ints
from cbir.errors import MissingCapabilityError, NotIndexedError
from cbir.images.crop import Crop
from cbir.images.decode import DecodedImage
from cbir.sources.loading import ImageInput, open_image
from cbir.store.originals import read_original
from cbir.store.rows import RowReader


@dataclass(frozen=True)
class IndexedImage:
    """The row whose `path` this is. Unlike a string, it is never opened as a file or a URL."""

    path: str


type QueryImage = ImageInput | IndexedImage


def require_addresses(row_reader: RowReader, paths: Sequence[str]) -> Ints:
    """Return the address of each of `paths`, which may be in another Unicode form."""
    addresses = row_reader.find_addresses(paths)
    for index in (addresses < 0).nonzero()[0].tolist():
        path = paths[index]
        forms = [normalize(form, path.removeprefix("./")) for form in ("NFC", "NFD")]
        addresses[index] = row_reader.find_addresses(forms).max()
        if addresses[index] < 0:
            raise NotIndexedError(
                f"{path!r} is not in the index; give a path relative to the source, as hits have"
            )
    return addresses


def open_query_image(
    row_reader: RowReader, image: QueryImage, size: tuple[int, int], crop: Crop | None
) -> DecodedImage:
    """As `open_image`. An indexed image is decoded only if its file is as it was indexed."""
    if not isinstance(image, IndexedImage):
        return open_image(image, size, crop, row_reader.snapshot.read_member)
    content = read_original(row_reader, int(require_addresses(row_reader, [image.path])[0]))
    if content is None:
        raise MissingCapabilityError(
            f"this query needs the file of {image.path!r}, which is missing or has changed since "
            "indexing; search for the whole image, or run `cbir index`"
        )
    return open_image(content, size, crop)
