import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from cbir.images.decode import decode_image
from cbir.matching.difference import draw_difference
from tests.edits import encode_jpeg, generate_textured_photo

PHOTO = generate_textured_photo(0, (480, 360))


def compute_masks(other):
    """Return the masks of the different pixels of `PHOTO`, and of the uncovered ones."""
    images = (decode_image(encode_jpeg(each, 90), (2048, 1)) for each in (PHOTO, other))
    red, green, blue = draw_difference(*images, 2048).astype(int).transpose(2, 0, 1)
    return red - green > 100, blue - red > 50


@pytest.mark.parametrize("size", [(480, 360), (240, 180), (224, 224), (960, 720)])
def test_resized_copy_does_not_differ(size):
    is_different, is_uncovered = compute_masks(PHOTO.resize(size, Image.Resampling.LANCZOS))
    assert is_different.mean() < 0.001
    assert not is_uncovered.any()


@pytest.mark.parametrize("box", [(30, 20, 450, 340), (200, 100, 480, 360)])
def test_crop_is_aligned(box):
    is_different, is_uncovered = compute_masks(PHOTO.crop(box))
    rows, columns = np.nonzero(~is_uncovered)
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == pytest.approx(
        box, abs=2
    )
    assert is_different.mean() < 0.005


def test_retouched_region_of_a_mirrored_version_is_marked():
    edited = PHOTO.copy()
    ImageDraw.Draw(edited).rectangle((50, 60, 89, 79), "red")
    is_different, _ = compute_masks(ImageOps.mirror(edited))
    assert is_different[60:80, 50:90].mean() > 0.9
    assert is_different.sum() < 1.5 * 40 * 20


@pytest.mark.parametrize("size", [(1, 1), (3000, 2)])
def test_unrelated_image_of_any_shape_differs(size):
    assert compute_masks(Image.new("RGB", size, "red"))[0].mean() > 0.9
