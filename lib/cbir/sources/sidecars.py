"""Find the files that belong to an image by their name, such as a Live Photo's video."""

import hashlib
import os
from collections.abc import Iterator

from cbir.errors import is_missing
from cbir.filesystem import Directory
from cbir.filesystem.urls import is_url

# These replace the image's extension: a video, an editor's settings, annotations, a caption.
_STEM_SUFFIXES = (".mov", ".MOV", ".mp4", ".MP4", ".xmp", ".XMP", ".aae", ".AAE", ".json", ".txt")
# These are appended to the image's name: darktable's settings, and Google Takeout's metadata.
_NAME_SUFFIXES = (".xmp", ".json", ".supplemental-metadata.json")
# A voice memo or the RAW file of the same exposure.
_CAMERA_SUFFIXES = tuple(
    convert_case(suffix)
    for suffix in (".wav", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
    for convert_case in (str.lower, str.upper)
)
_HASHED_BYTES = 1 << 20


def find_sidecars(directory: Directory, path: str, is_from_camera: bool) -> Iterator[str]:
    """Yield a key for the content of each sidecar of `path`. A transient error is raised."""
    stem = os.path.splitext(path)[0]
    suffixes = _STEM_SUFFIXES + _CAMERA_SUFFIXES * is_from_camera
    location = directory.locate(stem)
    for name in [
        *(stem + suffix for suffix in suffixes),
        *(path + suffix for suffix in _NAME_SUFFIXES),
    ]:
        try:
            if is_url(location):
                size = directory.stat(name).size
            else:  # a third of the cost of `directory.stat`, for names that are mostly absent
                size = os.stat(location + name.removeprefix(stem)).st_size
        except OSError as error:
            # S3 answers 403 for a missing key, unless the whole bucket may be listed.
            if is_missing(error) or isinstance(error, PermissionError):
                continue
            raise
        try:
            yield f"{size} {hashlib.sha256(directory.read(name, _HASHED_BYTES)).hexdigest()}"
        except OSError as error:
            if isinstance(error, PermissionError):
                yield f"unreadable {directory.locate(name)}"
            elif not is_missing(error):
                raise
