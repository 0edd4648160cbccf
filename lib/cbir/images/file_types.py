"""Classify a file by its name or by the signature in its header."""

import re
from typing import Literal

HEADER_BYTES = 64

_SYSTEM_FILE_NAME = re.compile(
    r"""
    \._.* | \.ds_store | __macosx | \.appledouble | \.spotlight-v100 | \.fseventsd
    | \.temporaryitems | \.documentrevisions-v100 | icon\r
    | (eh)?thumbs(_vista)?\.db | desktop\.ini | system\ volume\ information
    | \.trash(es|-\d+)? | \.trashed-\d+-.* | \$recycle\.bin | recycler | [#@.]recycle
    | network\ trash\ folder | \.dtrash | lost\+found
    | @eadir | \.?@__thumb | \#snapshot | @recently-snapshot | \.snapshots?
    | \.thumbnails | \.thumbs | \.thumbdata.* | \.cache | \.wdmc | .*\.lrdata
    | \.picasa\.ini | \.picasaoriginals | \.stversions | \.dropbox\.cache
    | \.git | \.hg | \.svn | \.ipynb_checkpoints | __pycache__
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def _split_to_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IMAGE_EXTENSIONS = _split_to_set(
    "jpg jpeg jpe jfif jif mpo png apng webp avif heic heif hif tif tiff bmp gif"
)
_RAW_EXTENSIONS = _split_to_set(
    "3fr ari arw bay cr2 cr3 crw dcr dng erf fff gpr iiq k25 kdc mef mos mrw nef nrw orf ori pef "
    "raf raw rw2 rwl sr2 srf srw x3f"
)
_UNSUPPORTED_EXTENSIONS = _split_to_set(
    "ai bpg cur dcm dds dib emf eps exr fits flif hdp hdr icns ico j2c j2k jp2 jpf jpx jxl jxr kra "
    "ora pam pbm pcd pct pcx pfm pgm pict pnm ppm psb psd qoi sgi svg svgz tga wdp wmf xbm xcf xpm"
)
# Video and audio are too common in photo directories to open each file. THM and LRV are a video's
# poster and proxy.
_NON_IMAGE_EXTENSIONS = _split_to_set(
    "3g2 3gp avi flv lrv m2ts m4v mkv mov mp4 mpeg mpg mts thm vob webm wmv "
    "aac aiff flac m4a mp3 ogg opus wav wma "
    "aae pp3 xmp json parquet crc "
    "7z bz2 dmg gz iso rar tar xz zip doc docx odt pdf ppt pptx xls xlsx dll exe pyc so"
)

# In order: the first signature that matches names the format.
_SUPPORTED_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0(?!....CR\x02)|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
}
_UNSUPPORTED_SIGNATURES = {
    "camera RAW": rb"II\*\0....CR\x02|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|FOVb|\0MRM|II....HEAPCCDR"
    rb"|....ftypcrx ",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc\x01",
    "Photoshop": rb"8BPS\0[\x01\x02]",
    "GIMP": rb"gimp xcf ",
    "EPS": rb"%!PS-Adobe-\S+ EPSF|\xc5\xd0\xd3\xc6",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Netpbm": rb"P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
    "QOI": rb"qoif\0",
    "SVG": rb"<svg\s",
}
_SIGNATURES = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in (_SUPPORTED_SIGNATURES | _UNSUPPORTED_SIGNATURES).items()
}

RAW_REASON = "camera RAW is not decoded: export it as JPEG or TIFF"


def is_system_file(name: str) -> bool:
    """Return whether `name` is a system file or directory: metadata, trash or a cache."""
    return _SYSTEM_FILE_NAME.fullmatch(name) is not None


def classify_extension(name: str) -> Literal["image", "unsupported", "other", "unknown"]:
    """Classify `name` by its extension. For "unknown", call `has_image_signature`."""
    extension = _get_extension(name)
    if extension in _IMAGE_EXTENSIONS:
        return "image"
    if extension in _RAW_EXTENSIONS or extension in _UNSUPPORTED_EXTENSIONS:
        return "unsupported"
    return "other" if extension in _NON_IMAGE_EXTENSIONS else "unknown"


def get_unsupported_reason(name: str) -> str:
    """Return the skip reason for a `name` that `classify_extension` reports as "unsupported"."""
    extension = _get_extension(name)
    is_raw = extension in _RAW_EXTENSIONS
    return RAW_REASON if is_raw else _format_unsupported_reason(extension.upper())


def has_image_signature(header: bytes) -> bool:
    """Return whether `header`, the first `HEADER_BYTES` bytes, is an image's, decodable or not."""
    return _match_signature(header) is not None


def detect_supported_format(header: bytes) -> str | None:
    """Return Pillow's name for the format of `header`, or None if it is not supported."""
    format_name = _match_signature(header)
    return format_name if format_name in _SUPPORTED_SIGNATURES else None


def get_rejection_reason(header: bytes) -> str:
    """Return the skip reason for a `header` that `detect_supported_format` does not recognize."""
    format_name = _match_signature(header)
    if format_name is None:
        return "not an image" if header else "empty file"
    return RAW_REASON if format_name == "camera RAW" else _format_unsupported_reason(format_name)


def _match_signature(header: bytes) -> str | None:
    return next((name for name, pattern in _SIGNATURES.items() if pattern.match(header)), None)


def _get_extension(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return extension.lower() if dot else ""


def _format_unsupported_reason(format_name: str) -> str:
    return f"unsupported format ({format_name}): save it as JPEG or PNG"
