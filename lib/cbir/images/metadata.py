"""List the metadata that a camera or a user added, excluding an encoder's own comments."""

import re
from collections.abc import Iterator
from contextlib import suppress

from PIL import Image, IptcImagePlugin
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag

_EXIF_VALUE_TAGS = (
    *(Tag.Make, Tag.Model, Tag.SubsecTimeOriginal),
    *(Tag.ImageDescription, Tag.UserComment, Tag.Artist, Tag.Copyright, Tag.Rating),
    *(Tag.XPTitle, Tag.XPComment, Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject),
)
_EXIF_PRESENCE_TAGS = (Tag.ExposureTime, Tag.MakerNote)
# Title, keywords, creator, headline, copyright and caption.
_IPTC_TEXT_DATASETS = ((2, 5), (2, 25), (2, 80), (2, 105), (2, 116), (2, 120))
# Pillow's keys for a JPEG's or GIF's comment and a PNG's text, such as a generator's prompt.
_TEXT_KEYS = (
    *("comment", "Comment", "Title", "Description", "Author", "Copyright"),
    *("parameters", "prompt", "workflow", "mxfile"),
)
_ENCODER_COMMENT = re.compile(
    r"\W*(creat(ed|or)|compressed|generated|optimized|file written|handmade|lavc|lead tech"
    r"|intel\(r\)|jpeg encoder|applemark|acd systems)",
    re.IGNORECASE,
)
_XMP_LIST = re.compile(
    rb"<(dc:(?:subject|title|description|creator|rights)|\w+:(?:PersonInImage|hierarchicalSubject))>"
    rb"(.{0,65535}?)</\1>",
    re.DOTALL,
)
_XMP_LIST_ITEM = re.compile(rb">\s*([^<\s][^<]*)</rdf:li>")
# A rating, a color label or a face's name, as an attribute or an element. Rating 0 is none.
_XMP_VALUE = re.compile(
    rb"[<\s](xmp:(?:Rating|Label)|mwg-rs:Name|MPReg:PersonDisplayName)(?:=[\"']|>)(?!0)([^\"'<]+)"
)


def read_metadata_keys(image: Image.Image) -> Iterator[str]:
    """Yield a key for each item. A malformed record yields what can be parsed."""
    if image.format != "JPEG" or "exif" in image.info:
        with suppress(Exception):  # Pillow raises errors of many types on a malformed record
            yield from _read_exif_keys(image.getexif())
    with suppress(Exception):
        datasets = IptcImagePlugin.getiptcinfo(image) or {}  # type: ignore[arg-type]
        for values in filter(None, map(datasets.get, _IPTC_TEXT_DATASETS)):
            yield from map(_make_text_key, values if isinstance(values, list) else [values])
    for key in filter(image.info.get, _TEXT_KEYS):
        text_key = _make_text_key(image.info[key])
        if key.lower() != "comment" or not _ENCODER_COMMENT.match(text_key.removeprefix("text")):
            yield text_key
    if isinstance(xmp := image.info.get("xmp"), bytes):
        for _, items in _XMP_LIST.findall(xmp):
            yield from map(_make_text_key, _XMP_LIST_ITEM.findall(items))
        yield from (f"{name!r} {value!r}" for name, value in _XMP_VALUE.findall(xmp))


def _read_exif_keys(exif: Image.Exif) -> Iterator[str]:
    tags = {**exif, **exif.get_ifd(IFD.Exif)}
    for tag in _EXIF_VALUE_TAGS:
        if value := str(tags.get(tag) or "").strip("\0 "):
            yield f"{tag.name} {value}"
    yield from (tag.name for tag in _EXIF_PRESENCE_TAGS if tag in tags)
    position = exif.get_ifd(IFD.GPSInfo)
    for angle_tag, hemisphere_tag in (
        (GPS.GPSLatitude, GPS.GPSLatitudeRef),
        (GPS.GPSLongitude, GPS.GPSLongitudeRef),
    ):
        if angle_tag in position:  # an export may use other rationals for the same angle
            parts = position[angle_tag]
            degrees = sum(float(part) / 60**index for index, part in enumerate(parts))
            yield f"{angle_tag.name} {degrees:.4f} {position.get(hemisphere_tag)}"


def _make_text_key(text: bytes | str) -> str:
    """Return the same key for `text`, whether it comes from IPTC, XMP or a comment field."""
    return f"text {text.decode(errors='replace') if isinstance(text, bytes) else text}".strip()
