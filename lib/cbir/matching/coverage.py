"""Decide whether one file covers another, meaning that it contains all of the other's content."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from cbir.errors import UnreadableImageError
from cbir.images.attributes import Attributes
from cbir.images.frames import ImageFile
from cbir.matching.fidelity import is_enlargement
from cbir.matching.verification import MAX_AREA_RATIO, find_source_box, is_derived

if TYPE_CHECKING:
    from cbir.sources.containers.members import Locator

_MIN_ENLARGEMENT_RATIO = 1.3  # ratio of pixel counts
_DURATION_TOLERANCE = 10  # milliseconds, which is GIF's unit


class Availability(IntEnum):
    """The confidence that a file still has its indexed content, from highest to lowest."""

    VERIFIED = 0  # it was read, and has the indexed hash
    UNREADABLE = 1  # it cannot be read, and has the indexed stamp
    UNCONFIRMED = 2  # it cannot be read, and there is no evidence of a change
    MISSING = 3


@dataclass(frozen=True, slots=True)
class FileRecord:
    """The indexed fields and the current file system state of one image file."""

    path: str
    hash: bytes
    width: int
    height: int
    file_size: int
    modified: float = 0.0
    label: str | None = None
    is_from_camera: bool = False
    is_reached_by_link: bool = False  # the file or a parent directory is a symbolic link
    availability: Availability = Availability.VERIFIED
    is_symlink: bool = False
    sidecars: frozenset[str] = frozenset()
    stamp: str = ""
    inode: str | None = None  # set if the file has several hard links
    link_count: int = 1
    locator: Locator | None = None  # of a member of a container

    @property
    def pixel_count(self) -> int:
        return self.width * self.height


def may_replace(keeper: FileRecord, copy: FileRecord) -> bool:
    """Return whether availability, symlinks and sidecars allow `keeper` to replace `copy`.

    A member of a container never replaces a loose file, since archives are deleted or rewritten.
    """
    if keeper.locator and not copy.locator:
        return False
    is_as_safe = (keeper.availability, keeper.is_symlink) <= (copy.availability, copy.is_symlink)
    return is_as_safe and copy.sidecars <= keeper.sidecars


def may_cover_size(keeper: FileRecord, copy: FileRecord) -> bool:
    """Return whether `copy` has no more pixels than `keeper`, or may be an enlargement of it.

    A blurry photo resembles an enlargement, so `copy` must also be no older and have no camera tag.
    """
    if copy.pixel_count <= MAX_AREA_RATIO * keeper.pixel_count:
        return True
    is_later = copy.modified >= keeper.modified and not copy.is_from_camera
    return is_later and copy.pixel_count > _MIN_ENLARGEMENT_RATIO * keeper.pixel_count


def covers_attributes(keeper: Attributes, copy: Attributes) -> bool:
    """Return whether `keeper` has every frame, bit and item of metadata that `copy` has."""
    return (
        (keeper.frame_count, keeper.is_animation) == (copy.frame_count, copy.is_animation)
        and keeper.bit_depth >= copy.bit_depth
        and copy.capture_time in (None, keeper.capture_time)
        and copy.extras <= keeper.extras
    )


def covers_pixels(keeper: ImageFile, copy: ImageFile) -> bool:
    """Return whether every frame of `copy` derives from the same frame of `keeper`."""
    source, target = keeper.primary_frame, copy.primary_frame
    is_larger = math.prod(copy.size) > MAX_AREA_RATIO * math.prod(keeper.size)
    if is_larger and not is_enlargement(target, source):
        return False
    if (box := find_source_box(source, target)) is None:
        return False
    if copy.attributes.bit_depth > 8 and not target.encoding.is_lossy:
        return _have_equal_samples(keeper, copy)
    if copy.attributes.frame_count == 1:
        return True
    try:
        return all(
            abs(first.duration - second.duration) <= _DURATION_TOLERANCE
            and is_derived(first, second, box)
            for first, second in zip(keeper.iterate_frames(), copy.iterate_frames(), strict=True)
        )
    except UnreadableImageError:
        return False


def _have_equal_samples(first: ImageFile, second: ImageFile) -> bool:
    """Compare at full bit depth: files such as depth maps may differ only in their low bits."""
    first_frames, second_frames = first.decode_samples(), second.decode_samples()
    if first_frames is None or second_frames is None:
        return False
    pairs = zip(first_frames, second_frames, strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
