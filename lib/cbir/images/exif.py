"""Read orientation, date and camera from EXIF. A malformed record never fails the decode."""

import re
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

_DATETIME_PATTERN = re.compile(r"\s*(\d{4})\D(\d\d)\D(\d\d)(?:\D(\d\d)\D(\d\d)(?:\D(\d\d))?)?")
_VALID_YEARS = range(1826, 2100)  # from the first photograph
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Exif(NamedTuple):
    transpose: Image.Transpose | None = None  # makes the stored pixels upright
    swaps_axes: bool = False
    date_taken: datetime | None = None
    is_from_camera: bool = False


def read_exif(image: Image.Image) -> Exif:
    exif = Exif()
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return exif
    with suppress(Exception):  # Pillow raises errors of many types on a malformed record
        tags = image.getexif()
        orientation = tags.get(Tag.Orientation, 1)
        exif = Exif(_TRANSPOSE_BY_ORIENTATION.get(orientation), orientation in (5, 6, 7, 8))
        camera_names = (str(tags.get(tag) or "").strip("\0 ") for tag in (Tag.Make, Tag.Model))
        exif = exif._replace(
            is_from_camera=any(camera_names), date_taken=_parse_datetime(tags.get(Tag.DateTime))
        )
        exif_ifd = {**tags.get_ifd(IFD.Exif)}
        date_tags = (Tag.DateTimeOriginal, Tag.DateTimeDigitized)
        dates = (_parse_datetime(exif_ifd.get(tag) or tags.get(tag)) for tag in date_tags)
        exif = exif._replace(date_taken=next(filter(None, dates), exif.date_taken))
    return exif


def _parse_datetime(value: object) -> datetime | None:
    if match := _DATETIME_PATTERN.match(str(value)):
        year, month, day, hour, minute, second = map(int, match.groups("0"))
        with suppress(ValueError):
            if year in _VALID_YEARS:
                return datetime(year, month, day, hour, minute, second)
    return None
