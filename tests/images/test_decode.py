import io
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import cache

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from cbir.errors import UnreadableImageError, UsageError
from cbir.images import formats
from cbir.images.colour import convert_to_srgb
from cbir.images.decode import decode_image, load_image, open_image
from tests.messy import (
    encode_exif,
    encode_image,
    generate_scene,
    invert_orientation,
    make_blank_png,
    make_messy_directory,
    patch_jpeg_size,
)

SIZE = (192, 128)


@pytest.fixture(scope="module")
def messy_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("messy")
    return root, make_messy_directory(root)


def measure_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


def test_each_format_variant_matches_only_its_reference(messy_directory):
    root, entries = messy_directory
    images = {
        name: decode_image((root / name).read_bytes(), SIZE)
        for name, entry in entries.items()
        if entry.status == "indexed"
    }
    reference_paths = {
        name: entry.reference_path for name, entry in entries.items() if entry.reference_path
    }
    assert len(reference_paths) > 40
    for name, reference_path in reference_paths.items():
        variant = images[name]
        similar_names = {
            key
            for key, image in images.items()
            if measure_error(image.thumbnail, variant.thumbnail) < 8
        }
        assert similar_names == {name, reference_path}
        assert measure_error(variant.thumbnail, images[reference_path].thumbnail) < 1, name
        assert variant.width / variant.height == 1.5, name


def test_unreadable_files_raise_their_reason_without_warnings_or_stderr(messy_directory, capfd):
    root, entries = messy_directory
    expected_reasons = {name: entry.reason for name, entry in entries.items() if entry.reason}
    assert len(expected_reasons) > 20
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always")
        decode_image((root / "variants/broken exif.jpg").read_bytes(), SIZE)
        for name, reason in expected_reasons.items():
            with (
                (root / name).open("rb") as file,
                pytest.raises(UnreadableImageError) as error_info,
            ):
                decode_image(file, SIZE)
            assert reason in str(error_info.value), name
    assert not recorded_warnings
    assert capfd.readouterr().err == ""


def test_concurrent_decodes_restore_global_settings(messy_directory):
    files = [path.read_bytes() for path in sorted((messy_directory[0] / "variants").glob("*.jp*g"))]
    original_settings = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        widths = set(pool.map(lambda data: decode_image(data, SIZE).width, files))
    assert widths == {288, 17_328}
    assert original_settings == (Image.MAX_IMAGE_PIXELS, warnings.filters)


@pytest.mark.parametrize("image_format", formats.FORMATS)
def test_pillow_pixel_limit_does_not_apply(image_format, monkeypatch):
    data = encode_image(generate_scene(1), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert decode_image(data, SIZE).format == image_format


def test_jpeg_imports_no_other_plugin(tmp_path):
    generate_scene(1).save(tmp_path / "a.jpg")
    script = (
        "import sys; from cbir.images.decode import decode_image;"
        "decode_image(open(sys.argv[1], 'rb'), (192, 128));"
        "print(*(m for m in sys.modules if m.endswith(('ImagePlugin', 'heif', 'ImageCms'))))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.jpg"], text=True)
    assert stdout.split() == ["PIL.JpegImagePlugin"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from(["JPEG", "BMP", "GIF"]))
def test_image_is_reduced_but_not_below_requested_size(width, height, image_format):
    data = encode_image(Image.new("L", (width, height), 90), image_format)
    decoded = decode_image(data, (96, 64))
    short_side, long_side = sorted(decoded.pixels.shape[:2])
    assert (decoded.width, decoded.height) == (width, height)
    assert long_side >= min(96, max(width, height))
    assert short_side >= min(64, width, height)
    assert long_side <= 2 * 96 or short_side <= 2 * 64
    assert (decoded.thumbnail == np.full((32, 32, 3), 90)).all()


def test_large_rgba_image_reduces_to_block_mean_of_its_composite():
    rgba = np.random.default_rng(0).integers(0, 256, (64, 48, 4), np.uint8)
    alpha = rgba[..., 3:] / 255
    composite = rgba[..., :3] * alpha + 255 * (1 - alpha)
    enlarged = rgba.repeat(36, axis=0).repeat(36, axis=1)  # more than one strip
    pixels = load_image(enlarged, (32, 24)).pixels
    assert np.abs(pixels - composite.reshape(32, 2, 24, 2, 3).mean(axis=(1, 3))).max() < 2.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_thumbnail_of_reduced_image_is_aligned(orientation):
    image = generate_scene(1).resize((1153, 775))
    data = encode_image(
        invert_orientation(image, orientation), "JPEG", exif=encode_exif(Orientation=orientation)
    )
    expected = cv2.resize(np.asarray(image), (32, 32), interpolation=cv2.INTER_AREA)
    assert measure_error(decode_image(data, SIZE).thumbnail, expected) < 0.7


def test_long_side_is_reduced_alone_and_rejected_above_max_side():
    assert decode_image(make_blank_png(100_000, 3), SIZE).pixels.shape == (3, 8334, 3)
    with pytest.raises(UnreadableImageError, match="for one side"):
        decode_image(make_blank_png(1, 1_000_001), SIZE)


def test_memory_limit_uses_full_size_only_for_progressive_jpeg():
    for progressive, reason in [(True, "GB of memory"), (False, "truncated")]:
        data = encode_image(generate_scene(1), "JPEG", progressive=progressive)[:-2]
        with pytest.raises(UnreadableImageError, match=reason):
            decode_image(patch_jpeg_size(data, 30_000, 20_000), SIZE)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0, 512, 1023], "u2", [0, 128, 255]),
        ([0, 0, 0], "u2", [0, 0, 0]),
        ([0.2, 0.2, 0.2], "f4", [51, 51, 51]),
        ([np.nan, 0.4, np.inf], "f4", [0, 102, 255]),
        ([np.nan] * 3, "f4", [0, 0, 0]),
        ([-30, 10, 20], "f4", [0, 204, 255]),
        ([0, 2**29, 5 * 2**28], "i4", [0, 102, 255]),
    ],
)
def test_high_depth_grey_is_scaled_to_8_bits(values, dtype, expected):
    decoded = decode_image(encode_image(np.array([values], dtype), "TIFF"), SIZE)
    assert decoded.pixels[0, :, 0].tolist() == expected


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "I;16"])
def test_png_colour_key_is_transparent(mode):
    data = encode_image(Image.new(mode, (4, 4)), transparency=(0, 0, 0) if mode == "RGB" else 0)
    assert decode_image(data, SIZE).pixels.min() == 255


def test_lab_tiff_is_converted_to_srgb():
    image = generate_scene(1)
    pixels = decode_image(encode_image(image.convert("LAB"), "TIFF"), SIZE).pixels
    assert measure_error(pixels, np.array(image)) < 2


def test_heif_thumbnail_is_decoded_only_above_memory_limit(monkeypatch):
    image = generate_scene(1, (900, 600))
    data = encode_image(
        invert_orientation(image, 6), "HEIF", thumbnails=[240], exif=encode_exif(Orientation=6)
    )
    assert measure_error(decode_image(data, SIZE).thumbnail, load_image(image, SIZE).thumbnail) < 1
    monkeypatch.setattr(formats, "MAX_MEMORY_BYTES", 2_000_000)
    decoded = decode_image(data, SIZE)
    assert (decoded.width, decoded.height, decoded.pixels.shape) == (900, 600, (160, 240, 3))
    assert measure_error(decoded.thumbnail, load_image(image, SIZE).thumbnail) < 4
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(data[:-10], SIZE)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_date_taken_and_camera_are_read_from_exif(image_format):
    exif = Image.Exif()
    exif.update({Tag.Make: "Canon", Tag.DateTime: "2020:01:01 00:00:00"})
    exif.get_ifd(IFD.Exif)[Tag.DateTimeOriginal] = "2011:07:04 18:30:05"
    decoded = decode_image(encode_image(generate_scene(1), image_format, exif=exif.tobytes()), SIZE)
    assert (decoded.date_taken, decoded.is_from_camera) == (datetime(2011, 7, 4, 18, 30, 5), True)


@pytest.mark.parametrize(
    "invalid_date",
    ["0000:00:00 00:00:00", "    :  :     :  :  ", "2011:13:40 00:00:00", "4501:01:01"],
)
def test_invalid_exif_values_are_ignored(invalid_date):
    data = encode_image(
        generate_scene(1), "JPEG", exif=encode_exif(DateTime=invalid_date, Make="  ", Orientation=9)
    )
    decoded = decode_image(data, SIZE)
    assert (decoded.date_taken, decoded.is_from_camera, decoded.width) == (None, False, 288)


@cache
def encode_small_file(image_format):
    return encode_image(
        generate_scene(2, (48, 32)), image_format, exif=encode_exif(Orientation=6, Make="Canon")
    )


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.sampled_from(list(formats.FORMATS)),
    st.dictionaries(st.integers(0, 400), st.integers(0, 255), max_size=4),
)
def test_corrupt_file_decodes_or_raises_unreadable_image_error(image_format, overwritten_bytes):
    data = bytearray(encode_small_file(image_format))
    for offset, value in overwritten_bytes.items():
        data[offset] = value
    with suppress(UnreadableImageError):
        assert decode_image(data, SIZE).thumbnail.shape == (32, 32, 3)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_pil_image_decodes_like_its_file_and_is_not_modified(image_format):
    data = encode_image(
        generate_scene(1, (800, 600)), image_format, exif=encode_exif(Orientation=6)
    )
    image, expected = Image.open(io.BytesIO(data)), decode_image(data, SIZE)
    assert np.array_equal(load_image(image, SIZE).pixels, expected.pixels)
    assert np.array_equal(image, Image.open(io.BytesIO(data)))
    assert measure_error(load_image(image, SIZE).thumbnail, expected.thumbnail) < 1
    image.paste("black", (0, 0, 800, 800))
    assert load_image(image, SIZE).pixels.max() == 0


def test_current_frame_of_pil_image_is_decoded():
    image = Image.open(
        io.BytesIO(encode_image(generate_scene(1), "TIFF", append_images=[generate_scene(2)]))
    )
    image.seek(1)
    assert np.array_equal(load_image(image, SIZE).pixels, generate_scene(2))


def test_supported_array_shapes_and_dtypes_decode_to_equal_pixels():
    grey = np.asarray(generate_scene(1).convert("L"))
    rgb = np.dstack([grey] * 3)
    opaque = np.dstack([rgb, np.full_like(grey, 255)])
    for array in (grey, grey[..., None], rgb[..., ::-1], opaque, rgb / 255, rgb * np.uint16(257)):
        assert np.array_equal(load_image(array, SIZE).pixels, rgb)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 20, 20), np.uint8), r"shape \(3, 20, 20\)"),
        (np.zeros((0, 20, 3), np.uint8), r"shape \(0, 20, 3\)"),
        (np.zeros(20, np.uint8), r"shape \(20,\)"),
        (np.full((20, 20, 3), 200.0), "dtype float64"),
        (np.full((20, 20), np.nan), "dtype float64"),
        (np.ones((20, 20), np.int64), "dtype int64"),
        (Image.new("RGB", (0, 5)), r"size \(0, 5\)"),
        ([[1, 2]], "type list"),
    ],
)
def test_unsupported_input_raises_usage_error(image, message):
    with pytest.raises(UsageError, match=f"unsupported image {message}"):
        load_image(image, SIZE)


def test_open_image_yields_every_page_and_translates_errors():
    data = encode_image(generate_scene(1), "TIFF", append_images=[generate_scene(2)])
    with open_image(data, SIZE) as image:
        image.seek(1)
        assert np.array_equal(image, generate_scene(2))
    with pytest.raises(UnreadableImageError, match="corrupt TIFF"), open_image(data, SIZE) as image:
        image.seek(2)


def test_nested_open_image_blocks_share_the_raised_pixel_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    data = encode_image(generate_scene(1), "TIFF")
    with open_image(data, SIZE) as first, open_image(data, SIZE) as second:
        assert np.array_equal(first, second)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_convert_to_srgb_preserves_alpha():
    image = Image.new("LA", (4, 4), (90, 30))
    assert convert_to_srgb(image, (1, 1)).getcolors() == [(16, (90, 90, 90, 30))]
