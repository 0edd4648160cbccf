"""Keeper selection, and the content that prevents one file from covering another."""

import runpy
import struct

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw, ImageEnhance, PngImagePlugin
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from cbir.matching import keepers
from tests.data import DATASETS_DIRECTORY, require_dataset
from tests.duplicate_groups import encode_jpeg, group_contents, group_paths
from tests.messy import ADOBE_RGB, encode_exif, encode_image, encode_with_profile, generate_scene

VIDEO = b"\0\0\0\x18ftypmp42" + bytes(range(256)) * 4


def make_exif(time="2024:05:06 10:00:00", subsecond=None, position=None):
    tags = Image.Exif()
    tags[Tag.Make] = "Maker"
    tags.get_ifd(IFD.Exif)[Tag.DateTimeOriginal] = time
    if subsecond:
        tags.get_ifd(IFD.Exif)[Tag.SubsecTimeOriginal] = subsecond
    if position:
        tags.get_ifd(IFD.GPSInfo).update({1: "N", 2: position})
    return tags.tobytes()


def encode_16_bit(levels, extension=".png"):
    return cv2.imencode(extension, np.uint16(levels))[1].tobytes()


def encode_heif(image):
    return encode_image(image, "HEIF")


@pytest.fixture(scope="module")
def photo_paths():
    return sorted(require_dataset("wang").glob("*/*"))[50::200]


@pytest.fixture(scope="module")
def photo(photo_paths):
    """A photo resized so that it has no JPEG block grid."""
    return Image.open(photo_paths[0]).resize((240, 176))


REENCODERS = {
    "half size": lambda image: encode_jpeg(image, 95, 0.5),
    "quality 30": lambda image: encode_jpeg(image, 30),
    "quality 75": lambda image: encode_jpeg(image, 75),
    "quality 100": lambda image: encode_jpeg(image, 100),
    "PNG": encode_image,
    "GIF": lambda image: encode_image(image, "GIF"),
    "WebP": lambda image: encode_image(image, "WEBP", quality=50),
}


@pytest.mark.parametrize("reencode", REENCODERS.values(), ids=REENCODERS)
def test_original_is_keeper_of_older_reencoded_copy(photo_paths, reencode, tmp_path):
    for path in photo_paths:
        groups = group_contents(tmp_path, a=reencode(Image.open(path)), original=path.read_bytes())
        assert groups == {"original": ["a"]}


def test_original_is_keeper_of_enlargement_and_blurry_original_of_reduction(
    photo_paths, photo, tmp_path
):
    enlarged = encode_jpeg(Image.open(photo_paths[0]), 90, 2)
    groups = group_contents(tmp_path, original=photo_paths[0].read_bytes(), a=enlarged)
    assert groups == {"original": ["a"]}
    blurry = photo.resize((1920, 1408))
    groups = group_contents(tmp_path, a=encode_jpeg(blurry, 90, 0.5), original=encode_jpeg(blurry))
    assert groups == {"original": ["a"]}


@pytest.mark.parametrize("quality", [85, 100])
def test_lossless_master_is_keeper_of_its_export(photo, quality, tmp_path):
    export = encode_jpeg(photo, quality, subsampling=0)
    groups = group_contents(tmp_path, export=export, master=encode_image(photo))
    assert groups == {"master": ["export"]}


def test_heif_original_is_keeper_of_its_finer_jpeg_export(photo, tmp_path):
    original = encode_heif(photo)
    export = encode_jpeg(pillow_heif.open_heif(original).to_pillow(), 97)
    assert group_contents(tmp_path, a=export, original=original) == {"original": ["a"]}


def test_palette_drawing_is_keeper_of_its_export(tmp_path):
    drawing = Image.new("RGB", (200, 150), "white")
    ImageDraw.Draw(drawing).ellipse((20, 20, 120, 120), "red", "black", 3)
    groups = group_contents(tmp_path, a=encode_jpeg(drawing), master=encode_image(drawing, "GIF"))
    assert groups == {"master": ["a"]}


KEYWORDS = b"<dc:subject><rdf:Bag><rdf:li>beach</rdf:li></rdf:Bag></dc:subject>"
PROMPT = PngImagePlugin.PngInfo()
PROMPT.add_text("parameters", "a beach at dusk")
# Encoders of the same pixels, without and with one item of extra content.
EXTRAS = {
    "camera": (encode_jpeg, lambda image: encode_jpeg(image, exif=make_exif())),
    "GPS": (
        lambda image: encode_jpeg(image, exif=make_exif()),
        lambda image: encode_jpeg(image, exif=make_exif(position=(1, 2, 3))),
    ),
    "keywords": (encode_jpeg, lambda image: encode_jpeg(image, xmp=KEYWORDS)),
    "face name": (encode_jpeg, lambda image: encode_jpeg(image, xmp=b'<a mwg-rs:Name="May"/>')),
    "Windows tags": (
        encode_jpeg,
        lambda image: encode_jpeg(image, exif=encode_exif(XPKeywords=b"M\0a\0y\0")),
    ),
    "comment": (
        lambda image: encode_jpeg(image, comment="CREATOR: gd-jpeg v1.0"),
        lambda image: encode_jpeg(image, comment="Summer 1974"),
    ),
    "PNG prompt": (encode_image, lambda image: encode_image(image, pnginfo=PROMPT)),
    "JPEG video": (encode_jpeg, lambda image: encode_jpeg(image) + VIDEO),
    "PNG trailer": (encode_image, lambda image: encode_image(image) + VIDEO),
    "GIF trailer": (
        lambda image: encode_image(image, "GIF"),
        lambda image: encode_image(image, "GIF") + VIDEO,
    ),
    "WebP trailer": (
        lambda image: encode_image(image, "WEBP"),
        lambda image: encode_image(image, "WEBP") + VIDEO,
    ),
    "HEIF video": (
        encode_heif,
        lambda image: encode_heif(image) + struct.pack(">I4s", len(VIDEO) + 8, b"mpvd") + VIDEO,
    ),
    "second image": (
        encode_jpeg,
        lambda image: encode_image(
            image, "MPO", quality=90, save_all=True, append_images=[image.convert("L")]
        ),
    ),
    "wide gamut": (encode_jpeg, lambda image: encode_with_profile(image, *ADOBE_RGB, "PNG")),
    "bit depth": (encode_image, lambda image: encode_16_bit(np.array(image, int)[..., ::-1] * 257)),
}


@pytest.mark.parametrize(("encode_plain", "encode_with_extra"), EXTRAS.values(), ids=EXTRAS)
def test_file_with_extra_content_is_not_covered(photo, encode_plain, encode_with_extra, tmp_path):
    plain = encode_plain(photo)
    assert group_contents(tmp_path, a=plain, extra=encode_with_extra(photo)) == {"extra": ["a"]}
    assert group_contents(tmp_path, a=plain, extra=encode_with_extra(photo.reduce(2))) == {}


def test_files_with_different_extra_content_are_not_grouped(photo, tmp_path):
    still = encode_jpeg(photo)
    assert group_contents(tmp_path, a=still + VIDEO, b=still + VIDEO[::-1]) == {}
    assert group_contents(tmp_path, a=still + VIDEO, b=encode_jpeg(photo, xmp=KEYWORDS)) == {}
    assert group_contents(tmp_path, a=still, b=still + bytes(500)) == {"a": ["b"]}
    a, b = (encode_jpeg(photo, exif=make_exif(position=(degrees, 2, 3))) for degrees in (48, 51))
    assert group_contents(tmp_path, a=a, b=b) == {}
    coarse = encode_jpeg(photo, 30, exif=make_exif())
    assert group_contents(tmp_path, a=coarse, b=encode_jpeg(photo, 95)) == {}


@pytest.mark.parametrize("second", [{"time": "2024:05:06 10:00:01"}, {"subsecond": "52"}])
def test_files_with_different_capture_times_are_not_grouped(photo, second, tmp_path):
    first = {"subsecond": "41"}
    a, b = (encode_jpeg(photo, exif=make_exif(**tags)) for tags in (first, first | second))
    assert group_contents(tmp_path, a=a, b=b) == {}


def test_16_bit_images_are_compared_at_full_bit_depth(photo, tmp_path):
    depths = np.array(photo.convert("L"), int) * 256
    a, same = encode_16_bit(depths), encode_16_bit(depths, ".tif")
    assert group_contents(tmp_path, a=a, same=same, b=encode_16_bit(depths + 1)) == {"a": ["same"]}


def test_alpha_is_compared(tmp_path):
    def encode_overlay(opacity, scale=1):
        overlay = generate_scene(1, (200, 160)).convert("RGBA")
        ImageDraw.Draw(overlay).rectangle((40, 40, 120, 120), (255, 255, 255, opacity))
        return encode_image(overlay.reduce(scale))

    contents = {"a": encode_overlay(0), "b": encode_overlay(128), "small": encode_overlay(128, 2)}
    assert group_contents(tmp_path, **contents) == {"b": ["small"]}


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
def test_every_frame_is_compared(image_format, tmp_path):
    def encode_frames(seeds, scale=1):
        first, *others = (generate_scene(seed, (160, 120)).reduce(scale) for seed in seeds)
        return encode_image(first, image_format, save_all=True, append_images=others, lossless=True)

    contents = {
        "a": encode_frames([0, 1, 2]),
        "small": encode_frames([0, 1, 2], 2),
        "other_ending": encode_frames([0, 1, 3]),
        "shorter": encode_frames([0, 1]),
        "still": encode_frames([0]),
    }
    assert group_contents(tmp_path, **contents) == {"a": ["small"]}


def test_transitive_match_that_keeper_does_not_cover_is_not_grouped(photo, tmp_path):
    a, b, c = (
        encode_jpeg(ImageEnhance.Brightness(photo).enhance(0.85**index)) for index in range(3)
    )
    assert group_contents(tmp_path, b=b, c=c) == {"b": ["c"]}
    assert group_contents(tmp_path, a=a, b=b, c=c) == {"a": ["b"]}


def test_similar_forms_are_grouped_with_linear_comparison_count(tmp_path, monkeypatch):
    def draw_form(number):
        form = Image.new("L", (400, 500), 255)
        ImageDraw.Draw(form).rectangle((20, 20, 380, 80), fill=60)
        ImageDraw.Draw(form).text((30, 200), f"Invoice {1000 + number}", 0, font_size=16)
        return form

    calls, covers_pixels = [], keepers.covers_pixels
    monkeypatch.setattr(keepers, "covers_pixels", lambda *a: calls.append(1) or covers_pixels(*a))
    contents = {f"form{index}": encode_image(draw_form(index)) for index in range(60)}
    contents |= {f"copy{index}": encode_jpeg(draw_form(index), 75) for index in range(0, 60, 10)}
    expected = {f"form{index}": [f"copy{index}"] for index in range(0, 60, 10)}
    assert group_contents(tmp_path, **contents) == expected
    assert len(calls) <= 4 * len(contents)


def test_generated_cases_produce_expected_groups(tmp_path):
    require_dataset("wang")
    generator = runpy.run_path(str(DATASETS_DIRECTORY.parent / "cases" / "generate.py"))
    generator["write_cases"](tmp_path)
    directories = sorted(tmp_path.glob("*/*"))
    assert len(directories) >= 15
    for directory in directories:
        paths = sorted(directory.iterdir())
        groups, names = group_paths(paths), [path.name for path in paths]
        if directory.parent.name == "distinct":
            assert groups == {}, directory.name
        else:
            ((keeper, copies),) = groups.items()
            assert sorted([keeper, *copies]) == names, directory.name
            assert directory.parent.name == "decode" or keeper.startswith("keep")
