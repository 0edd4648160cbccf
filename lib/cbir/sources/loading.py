"""Load a single image from any input type that the API accepts, without an index."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from cbir.arrays import Pixels
from cbir.errors import CbirError, UnreadableImageError, is_missing
from cbir.filesystem import Directory, open_parent_directory
from cbir.images import decode, formats
from cbir.images.crop import Crop, decode_region
from cbir.images.decode import DecodedImage

if TYPE_CHECKING:
    import PIL.Image

_FIRST_READ_BYTES = 64 << 20

type ImageInput = str | os.PathLike[str] | bytes | PIL.Image.Image | Pixels
type MemberReader = Callable[[str], bytes | None]  # from a location; None if it is unknown


def read_image_bytes(directory: Directory, name: str) -> bytes:
    """Return the content of `name`, in one request if it is under `_FIRST_READ_BYTES`.

    A file over the size limit is rejected without being read in full.
    """
    if len(data := directory.read(name, _FIRST_READ_BYTES)) < _FIRST_READ_BYTES:
        return data
    formats.check_file_size(directory.stat(name).size)
    return directory.read(name, decode.MAX_FILE_BYTES + 1)


def _read_location(location: str | os.PathLike[str], read_indexed: MemberReader | None) -> bytes:
    directory, name = open_parent_directory(location)
    try:
        return read_image_bytes(directory, name)
    except OSError as error:
        if not is_missing(error):
            raise
        from cbir.sources.containers.lookup import read_member_at  # a search rarely needs it

        path = f"{directory.location}/{name}"
        if (content := (read_indexed and read_indexed(path)) or read_member_at(path)) is None:
            raise
        return content


def open_image(
    image: ImageInput,
    size: tuple[int, int],
    crop: Crop | None = None,
    read_indexed: MemberReader | None = None,
) -> DecodedImage:
    """Decode `image`, or its region `crop`, reduced toward `size`.

    `size` is the minimum (long, short) sides.
    `image` is a path, a URL, a file's content, a PIL image or an RGB array.
    `read_indexed` reads a member of a container faster than a search of the container does.
    """

    def decode_content(content: Any, name: str) -> DecodedImage:
        load = partial(decode.load_image, content)
        return decode_region(load, size, crop, name) if crop else load(size)

    if not isinstance(image, str | os.PathLike):
        return decode_content(image, "the image")
    try:
        return decode_content(_read_location(image, read_indexed), os.fspath(image))
    except OSError as error:
        cause = error.strerror or error
        raise CbirError(f"cannot read {os.fspath(image)}: {cause}; give an image file") from None
    except UnreadableImageError as error:
        raise UnreadableImageError(
            f"cannot read {os.fspath(image)}: {error}; give another image"
        ) from None
