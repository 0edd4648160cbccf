"""Colour conversion of WhiteIsZero, HDR and transparent images."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from cbir.images.colour import convert_to_srgb
from cbir.images.decode import decode_image, open_image
from tests.messy import ADOBE_RGB, encode_image, generate_scene, make_icc_profile
from tests.unusual_images import (
    BT2020,
    DISPLAY_P3,
    HLG,
    PQ,
    SRGB,
    apply_transfer,
    convert_to_linear,
    encode_white_is_zero,
    encode_with_cicp,
    make_icon,
)

SIZE = (256, 256)


def measure_error(content, expected):
    return np.abs(decode_image(content, SIZE).pixels.astype(int) - expected.convert("RGB")).mean()


def flatten_image(image, color):
    return Image.alpha_composite(Image.new("RGBA", image.size, color), image)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize(
    ("dtype", "white"), [("u2", 65535), (">u2", 65535), ("u2", 4095), ("f4", 1)]
)
def test_high_depth_white_is_zero_tiff_is_not_inverted(dtype, white, compression):
    gray = ImageOps.autocontrast(generate_scene(1).convert("L"))
    content = encode_white_is_zero(gray, dtype, white, compression=compression)
    assert measure_error(content, gray) < 0.1


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("transfer", "primaries"), [(PQ, BT2020), (HLG, BT2020), (PQ, DISPLAY_P3), (SRGB, DISPLAY_P3)]
)
def test_cicp_image_matches_its_srgb_original(image_format, transfer, primaries):
    image = generate_scene(3)
    content = encode_with_cicp(convert_to_linear(image), image_format, transfer, primaries)
    # The AVIF is 8-bit YCbCr, whose rounding the PQ curve amplifies.
    assert measure_error(content, image) < (4 if image_format == "AVIF" else 2)


def test_hdr_highlights_are_compressed_and_midtones_preserved():
    light = np.repeat([0.18, 1.5, 2.5, 4.5], 16)[None, :, None] * np.ones((64, 1, 3))
    levels = decode_image(encode_with_cicp(light, "PNG", PQ), SIZE).pixels[0, ::16, 1].tolist()
    assert levels[0] == pytest.approx(118, abs=1)
    assert 230 < levels[1] < levels[2] < levels[3] == 255


def test_icc_profile_with_a_cicp_tag_marks_hdr():
    image = generate_scene(3)
    tag_table = struct.pack(">I4sII", 1, b"cicp", 144, 12)
    profile = (
        make_icc_profile(*ADOBE_RGB)[:128] + tag_table + b"cicp\0\0\0\0" + bytes([9, PQ, 0, 1])
    )
    pixels = np.rint(255 * apply_transfer(convert_to_linear(image), PQ)).astype(np.uint8)
    assert measure_error(encode_image(pixels, "TIFF", icc_profile=profile), image) < 2


def test_colour_property_of_another_avif_item_is_ignored():
    """As in a file with a gain map, the PQ property is not the primary item's."""
    content = bytearray(encode_with_cicp(convert_to_linear(generate_scene(3)), "AVIF", PQ))
    hdr_pixels = decode_image(content, SIZE).pixels
    associations = content.index(b"ipma") + 15
    content[associations + content[associations - 1] - 1] = 0  # `colr` is the last; 0 is none
    with open_image(bytes(content), SIZE) as image:
        assert np.array_equal(decode_image(content, SIZE).pixels, image)
        assert not np.array_equal(hdr_pixels, image)


@pytest.mark.parametrize(
    ("image_format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA"), ("GIF", "RGBA")]
)
def test_white_shape_is_composited_on_black(image_format, mode):
    icon = make_icon(5)
    assert (
        measure_error(encode_image(icon.convert(mode), image_format), flatten_image(icon, "black"))
        < 1
    )


def test_faint_off_white_and_accented_shapes_are_composited_on_black():
    accented = make_icon(5)
    ImageDraw.Draw(accented).circle((128, 128), 25, fill="red")
    for icon in (make_icon(5, (255, 255, 255, 60)), make_icon(5, (240, 240, 240)), accented):
        assert measure_error(encode_image(icon), flatten_image(icon, "black")) < 0.1


def test_ordinary_transparency_is_composited_on_white():
    cutout = generate_scene(1, (256, 256))
    cutout.putalpha(make_icon(6).getchannel("A"))
    page = Image.new("RGBA", (256, 256))
    ImageDraw.Draw(page).rounded_rectangle((0, 0, 255, 255), 20, fill="white")
    ImageDraw.Draw(page).text((40, 40), "Invoice", fill="black")
    clip_art = make_icon(5, outline="black", width=3)
    for image in (cutout, page, clip_art, make_icon(5, "black"), make_icon(5, (0, 0, 0, 0))):
        assert measure_error(encode_image(image), flatten_image(image, "white")) < 0.1


def test_colour_key_of_16_bit_grey_becomes_alpha():
    content = encode_image(np.array([[7, 65535]], np.uint16), transparency=7)
    with open_image(content, SIZE) as image:
        assert np.asarray(convert_to_srgb(image, (1, 1)))[0, :, 3].tolist() == [0, 255]
