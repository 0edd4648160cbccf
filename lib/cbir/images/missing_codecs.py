"""Distinguish a codec that is not installed from a corrupt file."""

import re

from PIL import Image
from PIL.ExifTags import Base as Tag

from cbir.errors import UnreadableImageError
from cbir.images.pillow_settings import find_libtiff_function

# The messages of Pillow, libavif and libheif for a decoder that was not built or installed.
_MISSING_CODEC_MESSAGE = re.compile(
    r"support not installed|decoder \w+ not available|no codec available"
    r"|no decoding plugin installed|has not been built in|error while loading plugin",
    re.IGNORECASE,
)


class MissingCodecError(UnreadableImageError):
    """This machine lacks a library that the file needs. The file itself may be valid."""


def create_missing_codec_error(format_name: str, cause: str) -> MissingCodecError:
    packages = "pillow and pillow-heif" if format_name == "HEIF" else "pillow"
    return MissingCodecError(
        f"missing codec for {format_name} ({cause}): install {packages} from PyPI on every machine"
    )


def indicates_missing_codec(error: Exception) -> bool:
    return isinstance(error, ImportError) or bool(_MISSING_CODEC_MESSAGE.search(str(error)))


def check_tiff_compression(image: Image.Image) -> None:
    """Raise MissingCodecError if libtiff lacks the compression: Pillow's error is generic."""
    is_configured = find_libtiff_function("TIFFIsCODECConfigured")
    scheme = vars(image)["tag_v2"].get(Tag.Compression, 1)
    if is_configured and not is_configured(scheme):
        raise create_missing_codec_error("TIFF", f"no {image.info['compression']} in libtiff")
