"""Pixel verification accepts re-encoded copies and rejects changes of content."""

import io

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from cbir.images import frames
from cbir.images.decode import decode_image
from cbir.matching.alignment import find_crop
from cbir.matching.coverage import covers_pixels
from cbir.matching.nomination import may_be_copies
from tests.data import require_dataset
from tests.duplicate_groups import encode_jpeg
from tests.messy import encode_exif, encode_image, generate_scene, invert_orientation


def trim_edges(image, left, top, right, bottom):
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def decode_file(data):
    return frames.decode_file(data, ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size)


def is_copy(source_data, copy_data):
    return covers_pixels(decode_file(source_data), decode_file(copy_data))


EDITS = {
    "quality 30": lambda image: encode_jpeg(image, 30),
    "half size": lambda image: encode_jpeg(image, 75, 0.5),
    "PNG": lambda image: encode_image(image, compress_level=0),
    "WebP": lambda image: encode_image(image, "WEBP", method=0),
    "brighter": lambda image: encode_jpeg(ImageEnhance.Brightness(image).enhance(1.15)),
    "cropped": lambda image: encode_jpeg(trim_edges(image, 0.11, 0, 0.02, 0.06)),
    "cropped and resized": lambda image: encode_jpeg(trim_edges(image, *[0.12] * 4), 80, 0.6),
    "rotated": lambda image: encode_image(
        invert_orientation(image, 6), "JPEG", exif=encode_exif(Orientation=6)
    ),
    "GIF": lambda image: encode_image(image.convert("P"), "GIF"),
    "stretched": lambda image: encode_jpeg(image.resize((224, 224))),
    "aliased": lambda image: encode_jpeg(Image.fromarray(cv2.resize(np.array(image), (150, 150)))),
    "thumbnail": lambda image: encode_jpeg(ImageOps.contain(image, (100, 100)), 75),
}


@pytest.fixture(scope="module")
def photos():
    """Each photo's bytes and pixels."""
    paths = [
        path for name in ("wang", "scenes") for path in sorted(require_dataset(name).glob("*/*"))
    ]
    return [(path.read_bytes(), Image.open(path).convert("RGB")) for path in paths[7::55]]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_photo_is_nominated_and_verified(photos, edit):
    pairs = [(data, edit(image)) for data, image in photos]
    originals, copies = (
        np.stack([decode_image(data, (192, 128)).thumbnail for data in side])
        for side in zip(*pairs, strict=True)
    )
    assert may_be_copies(originals, copies).all()
    assert may_be_copies(copies, originals).all()
    assert not may_be_copies(originals, np.roll(copies, 1, axis=0)).any()
    assert sum(is_copy(*pair) for pair in pairs) >= len(pairs) - 1


@pytest.mark.parametrize("name", ["quality 30", "half size", "cropped", "thumbnail"])
def test_degraded_copy_does_not_cover_its_original(photos, name):
    assert not any(is_copy(EDITS[name](image), data) for data, image in photos[:18])


def draw_page(text, font_size, size=(500, 400), line_count=12):
    page = Image.new("RGB", size, "white")
    draw, rng = ImageDraw.Draw(page), np.random.default_rng(0)
    lines = map("".join, rng.choice(list("etaoin shrdlu123"), (line_count, 40)))
    draw.text((20, 40), "\n".join(lines), fill="black", font_size=font_size)
    draw.text((301, 351), text, fill="black", font_size=font_size)
    return page


@pytest.mark.parametrize("line_count", [0, 12])
@pytest.mark.parametrize("texts", [("138.50", "188.50"), ("Room 6", "Room 8"), ("1.000", "1,000")])
@pytest.mark.parametrize(
    ("font_size", "edit"),
    [(10, EDITS["PNG"]), (10, encode_jpeg), (14, EDITS["quality 30"]), (20, EDITS["half size"])],
)
def test_page_with_one_changed_character_is_not_a_copy(font_size, edit, texts, line_count):
    page, other_page = (draw_page(text, font_size, line_count=line_count) for text in texts)
    assert is_copy(encode_image(page), edit(page))
    assert not is_copy(encode_image(page), edit(other_page))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_changed_character_is_detected_above_max_frame_pixels(image_format, monkeypatch):
    monkeypatch.setattr(frames, "MAX_FRAME_PIXELS", 200_000)
    page, other_page = (draw_page(text, 40, (1403, 1001)) for text in ("138.50", "188.50"))
    source = encode_image(page)
    assert decode_file(source).primary_frame.luma.size == pytest.approx(200_000, rel=0.01)
    assert is_copy(source, encode_image(page, image_format))
    assert not is_copy(source, encode_image(other_page, image_format))


def add_caption(image):
    ImageDraw.Draw(image).text(
        (100, 100), "7", "yellow", font_size=12, stroke_width=1, stroke_fill=0
    )


def redact_region(image):
    image.paste(image.crop((90, 90, 150, 150)).filter(ImageFilter.GaussianBlur(6)), (90, 90))


def shift_white_balance(image):
    image.paste(Image.fromarray((np.add(image, (8, 0, -8))).clip(0, 255).astype(np.uint8)))


@pytest.mark.parametrize("retouch", [add_caption, redact_region, shift_white_balance])
def test_retouched_photo_is_not_a_copy_in_either_direction(photos, retouch):
    for data, image in photos[:12]:
        retouch(retouched := image.copy())
        assert not is_copy(data, encode_jpeg(retouched))
        assert not is_copy(encode_jpeg(retouched), data)


def test_second_exposure_is_not_a_copy(photos):
    rng = np.random.default_rng(0)
    for _, image in photos[:12]:
        panned = (trim_edges(image, *edges) for edges in [(0, 0, 0.03, 0), (0.03, 0, 0, 0)])
        assert not is_copy(*map(encode_jpeg, panned))
        noisy = (np.add(image, rng.normal(0, 4, (*image.size[::-1], 1))).clip(0, 255) for _ in "ab")
        assert not is_copy(
            *(encode_jpeg(Image.fromarray(np.uint8(pixels)), 92) for pixels in noisy)
        )


def test_solid_images_match_only_with_equal_color_and_aspect_ratio():
    colors = ["white", "#f8f8f8", "#646464", "#737373", "black", "#f00", "#f00000", "#646470"]
    images = [Image.new("RGB", (300, 200), color) for color in colors]
    for source in images:
        matches = [is_copy(encode_image(source), EDITS["half size"](image)) for image in images]
        assert matches == [image is source for image in images]
    assert not is_copy(encode_image(images[0]), encode_image(images[0].resize((100, 200))))


def test_brighter_product_on_same_background_is_not_a_copy(photos):
    def encode_product(gain):
        canvas = Image.new("RGB", (500, 500), "white")
        canvas.paste(ImageEnhance.Brightness(photos[0][1]).enhance(gain), (60, 60))
        return encode_jpeg(canvas)

    assert not is_copy(encode_product(0.9), encode_product(1.05))


def test_darker_gradient_is_not_a_copy():
    first, second = (np.tile(np.linspace(0, end, 400), (300, 1)) for end in (255, 210))
    assert not is_copy(encode_image(np.uint8(first)), encode_image(np.uint8(second)))


@pytest.mark.parametrize("mode", ["L", "P"])
def test_masks_that_differ_in_one_label_are_not_copies(mode):
    def encode_mask(label):
        mask = Image.new(mode, (200, 150))
        if mode == "P":
            mask.putpalette([level for index in range(256) for level in (index,) * 3])
        ImageDraw.Draw(mask).rectangle((10, 10, 90, 140), fill=255)
        ImageDraw.Draw(mask).ellipse((120, 40, 130, 50), fill=label)
        return encode_image(mask)

    assert is_copy(encode_mask(1), encode_mask(1))
    assert not is_copy(encode_mask(1), encode_mask(2))


@pytest.mark.parametrize("label", [1, 255])
def test_mask_with_different_radius_is_not_a_copy(label):
    def draw_mask(radius):
        mask = Image.new("L", (400, 400))
        ImageDraw.Draw(mask).circle((200, 200), radius, label)
        return mask

    source = encode_image(draw_mask(120))
    assert is_copy(source, encode_image(draw_mask(120).resize((200, 200), Image.NEAREST)))
    assert not is_copy(source, encode_image(draw_mask(123).resize((200, 200), Image.NEAREST)))
    assert not is_copy(source, encode_image(draw_mask(140)))
    assert not is_copy(source, encode_image(draw_mask(140).resize((200, 200))))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.tuples(*[st.integers(2, 40)] * 4), st.sampled_from([1, 0.7]))
def test_find_crop_recovers_a_known_box(trims, scale):
    image = generate_scene(3, (400, 400))
    box = trims[0], trims[1], 400 - trims[2], 400 - trims[3]
    outer, inner = map(decode_file, (encode_image(image), encode_jpeg(image.crop(box), 90, scale)))
    actual = find_crop(outer.primary_frame, inner.primary_frame)
    assert np.multiply(actual, 400) == pytest.approx(box, abs=0.3)
