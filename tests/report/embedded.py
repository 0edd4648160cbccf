"""Compare the images that a page embeds with generated photos."""

import base64
import io
import re

import numpy as np
from PIL import Image

from tests.photos import generate_photo


def decode_images(page):
    return [
        Image.open(io.BytesIO(base64.b64decode(text)))
        for text in re.findall(r"data:image/jpeg;base64,([^\"]+)", page)
    ]


def measure_thumbnail_errors(page, seeds):
    """Return, for the photo of each seed, the mean error of the nearest image in `page`."""
    images = decode_images(page)
    assert all(image.width * 3 == image.height * 4 for image in images)
    pixels = np.array([image.resize((120, 90)) for image in images], float)
    return [np.abs(pixels - generate_photo(seed)).mean(axis=(1, 2, 3)).min() for seed in seeds]
