"""Files with complete pixel data are decoded despite missing markers or invalid metadata."""

import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from cbir.errors import UnreadableImageError
from cbir.images.decode import decode_image, open_image
from tests.messy import (
    PROPHOTO,
    encode_exif,
    encode_image,
    generate_scene,
    invert_orientation,
    make_icc_profile,
)
from tests.unusual_images import PNG_HEADER_LENGTH, insert_png_chunk, make_png_chunk

SIZE = (24, 16)  # a JPEG is drafted at 1/8
IEND_OFFSET = -12

parametrize_jpeg_variants = pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"restart_marker_rows": 1}),
        ("RGB", {"progressive": True}),
        ("RGB", {"progressive": True, "restart_marker_rows": 1}),
        ("RGB", {"progressive": True, "comment": b"\xff\xda\xff\xd9"}),
        ("L", {"progressive": True}),
        ("CMYK", {"progressive": True}),
    ],
)


def encode_jpeg(mode, options):
    bands = [generate_scene(seed).convert("L") for seed in range(Image.getmodebands(mode))]
    return encode_image(Image.merge(mode, bands), "JPEG", **options)


def assert_same_pixels(content, reference):
    assert np.array_equal(decode_image(content, SIZE).pixels, decode_image(reference, SIZE).pixels)


@parametrize_jpeg_variants
@pytest.mark.parametrize("suffix", [b"", b"\xff", bytes(500), b"\xff" * 500], ids=len)
def test_jpeg_without_end_marker_is_decoded(mode, options, suffix):
    content = encode_jpeg(mode, options)
    assert_same_pixels(content[:-2] + suffix, content)


@parametrize_jpeg_variants
def test_truncated_jpeg_is_rejected(mode, options):
    content = encode_jpeg(mode, options)
    last_scan = content.rindex(b"\xff\xda")
    last_restart = max(content.rfind(bytes([0xFF, 0xD0 + number])) for number in range(8))
    lengths = [len(content) // 2, len(content) - 60, last_scan, last_scan + 5, last_scan + 20]
    if "restart_marker_rows" in options:
        lengths += [last_restart, last_restart + 1, last_restart + 2]
    for length in lengths:
        with pytest.raises(UnreadableImageError, match=r"truncated"):
            decode_image(content[:length], SIZE)


def test_zero_filled_progressive_download_is_rejected():
    content = encode_image(generate_scene(1), "JPEG", progressive=True)
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(content[:-1000] + bytes(1000), SIZE)


def test_open_image_yields_the_repaired_jpeg():
    content = encode_image(generate_scene(1), "JPEG", progressive=True)
    with open_image(content[:-2], (999, 999)) as image:
        assert np.array_equal(image, decode_image(content, (999, 999)).pixels)


@pytest.mark.parametrize("offset", [PNG_HEADER_LENGTH, IEND_OFFSET])
@pytest.mark.parametrize(
    ("chunk_type", "data", "crc_error"),
    [
        (b"tEXt", b"Comment\0text", 1),
        (b"prVt", b"private", 1),
        (b"pHYs", b"\0", 0),
        (b"gAMA", b"", 0),
        (b"iCCP", b"name\0\7", 0),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20)), 0),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(33 << 20), 1), 0),
    ],
    ids=["text crc", "private crc", "short pHYs", "empty gAMA", "bad iCCP", "2 MB", "33 MB"],
)
def test_invalid_ancillary_png_chunk_is_ignored(chunk_type, data, crc_error, offset):
    content = encode_image(generate_scene(1))
    chunk = make_png_chunk(chunk_type, data, crc_error)
    assert_same_pixels(insert_png_chunk(content, chunk, offset), content)


def test_png_is_truncated_only_if_pixels_are_missing():
    content, chunk = (
        encode_image(generate_scene(1)),
        make_png_chunk(b"tEXt", b"Comment\0" + bytes(100)),
    )
    assert_same_pixels(content[:IEND_OFFSET] + chunk[:50], content)
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(content[:PNG_HEADER_LENGTH] + chunk[:50], SIZE)


def test_png_with_invalid_header_crc_is_rejected():
    content = bytearray(encode_image(generate_scene(1)))
    content[PNG_HEADER_LENGTH - 1] ^= 1
    with pytest.raises(UnreadableImageError, match="corrupt PNG"):
        decode_image(content, SIZE)


def test_png_metadata_above_pillow_chunk_limit_is_applied():
    limit, info = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>' + " " * 2_000_000, zip=True)
    image, profile = invert_orientation(generate_scene(1), 6), make_icc_profile(*PROPHOTO)
    assert_same_pixels(
        encode_image(image, pnginfo=info, icc_profile=profile + bytes(2 << 20)),
        encode_image(image, exif=encode_exif(Orientation=6), icc_profile=profile),
    )
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK
