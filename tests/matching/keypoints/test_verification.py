"""Pairs of images whose true relation is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps
from skimage.feature import blob_doh

from cbir.images.decode import decode_image
from cbir.matching.keypoints import detection, features
from cbir.matching.keypoints.features import ImageKeypoints, extract_keypoints
from cbir.matching.keypoints.verification import verify_match
from tests import edits
from tests.edits import encode_jpeg, generate_textured_photo

PHOTO = generate_textured_photo(0)
WHOLE_BOX = (0, 0, *edits.SIZE)


def extract_features(image, is_query):
    size = features.QUERY_DECODE_SIZE if is_query else features.DECODE_SIZE
    keypoints = extract_keypoints(decode_image(encode_jpeg(image), size), is_query)
    return ImageKeypoints.from_bytes(keypoints.to_bytes())


def match_pair(query, stored):
    return verify_match(extract_features(query, True), extract_features(stored, False))


def test_blobs_are_where_scikit_image_finds_them():
    y, x = np.indices((120, 160))
    true_blobs = [(30.3, 40.6, 3), (100.5, 70.2, 6), (130, 25, 4)]
    levels = sum(np.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * s**2)) for a, b, s in true_blobs)
    blobs = detection.detect_blobs(detection.build_scale_space(np.uint8(200 * levels)), 3)
    detected = sorted(zip(blobs.x, blobs.y, blobs.sigma, strict=True))
    assert np.allclose(detected, true_blobs, atol=0.5)
    reference = sorted(blob_doh(levels, 3, 10, threshold=0.005)[:, 1::-1].tolist())
    assert np.allclose(np.array(detected)[:, :2], reference, atol=2)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(-179, 179), st.booleans(), st.floats(0.6, 1.6))
def test_rotation_and_mirroring_are_recovered(degrees, is_mirrored, scale):
    query = ImageOps.scale(ImageOps.mirror(PHOTO) if is_mirrored else PHOTO, scale)
    query = query.rotate(
        -degrees, Image.Resampling.BICUBIC, expand=True
    )  # Pillow's is anticlockwise
    match = match_pair(query, PHOTO)
    assert (match.is_mirrored, match.rotation) == (is_mirrored, pytest.approx(degrees, abs=0.7))
    assert match.coverage > 0.97
    assert match.query_box == pytest.approx((0, 0, *query.size), abs=5)


def test_boxes_of_a_crop_and_of_a_screenshot():
    match = match_pair(PHOTO.crop((100, 40, 300, 160)), PHOTO)
    assert match.stored_box == pytest.approx((100, 40, 300, 160), abs=2)
    assert match.query_box == pytest.approx((0, 0, 200, 120), abs=1)
    assert match.coverage == pytest.approx(200 * 120 / (320 * 240), abs=0.01)

    match = match_pair(edits.paste_into_page(PHOTO), PHOTO)
    assert match.query_box == pytest.approx(edits.INSET_BOX, abs=3)
    assert match.stored_box == pytest.approx(WHOLE_BOX, abs=1)


def test_boxes_of_a_crop_on_a_page_end_at_its_margin():
    page = Image.new("RGB", (500, 400), "white")
    page.paste(PHOTO.crop((60, 0, 320, 170)), (150, 90))
    match = match_pair(page, PHOTO)
    assert match.stored_box == pytest.approx((60, 0, 320, 170), abs=6)
    assert match.query_box == pytest.approx((150, 90, 410, 260), abs=6)
    assert match.coverage == pytest.approx(260 * 170 / (320 * 240), abs=0.04)
    assert match_pair(edits.add_captions(PHOTO), PHOTO).coverage > 0.98


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: image.convert("L"),
        lambda image: image.resize((128, 96)),
        lambda image: image.resize((320, 160)),
        lambda image: image.filter(ImageFilter.GaussianBlur(2.5)),
        lambda image: ImageOps.expand(image, 60, "red"),
        lambda image: image.point(lambda level: 255 * (level / 255) ** 0.6),
        lambda image: image.transform(
            image.size, Image.Transform.QUAD, (30, 0, 0, 220, 320, 240, 290, 30)
        ),
        *edits.OVERLAYS,
    ],
)
def test_edited_copy_matches_in_both_directions(edit):
    assert match_pair(edit(PHOTO), PHOTO).inlier_count > 15
    assert match_pair(PHOTO, edit(PHOTO)).inlier_count > 15


@pytest.mark.parametrize("add_overlay", edits.OVERLAYS)
def test_shared_overlay_matches_only_on_the_same_photo(add_overlay):
    stored = add_overlay(PHOTO)
    assert match_pair(ImageOps.scale(stored, 0.8), stored)
    for seed in (1, 2, 3):
        assert match_pair(add_overlay(generate_textured_photo(seed)), stored) is None


def test_image_without_texture_matches_only_its_plain_copy():
    def generate_gradient(top, bottom, size=(300, 200)):
        return ImageOps.colorize(Image.linear_gradient("L").resize(size), top, bottom)

    sky = generate_gradient("#3060c0", "#a0c0f0")
    assert match_pair(sky.resize((150, 100)), sky) == (
        0,
        1,
        False,
        0,
        (0, 0, 150, 100),
        (0, 0, 300, 200),
    )
    assert match_pair(generate_gradient("#606060", "#b9b9b9"), sky) is None
    assert match_pair(generate_gradient("#3060c0", "#a0c0f0", (200, 200)), sky) is None


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (5000, 9), (13, 13)])
def test_degenerate_image_matches_itself(size):
    image = PHOTO.resize(size)
    assert match_pair(image, image).coverage > 0.95


def test_stored_form_of_noise_has_a_bounded_size():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (96, 96), bool))
    assert len(extract_features(noise.convert("L").resize((384, 384)), False).to_bytes()) < 8600
