"""Generate small synthetic photos that are distinct for each seed."""

import cv2
import numpy as np
from PIL import Image


def generate_photo(seed, size=(120, 90)):
    """Return an RGB array of `size` (width, height): smooth colours under a few sharp lines."""
    rng = np.random.default_rng(seed)
    coarse = rng.normal(rng.uniform(50, 200, 3), 45, (4, 5, 3)).clip(0, 255).astype(np.uint8)
    pixels = cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)
    for _ in range(8):
        start, end = (tuple((rng.random(2) * size).astype(int).tolist()) for _ in range(2))
        colour = rng.integers(0, 256, 3).tolist()
        cv2.line(pixels, start, end, colour, max(size[0] * int(rng.integers(1, 9)) // 100, 1))
    return pixels


def write_photo(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(generate_photo(seed)).save(path, quality=90)
    return path


def write_photos(directory, count, first_seed=0):
    """Write `count` JPEGs under three labels, such as `b/004.jpg`, and return their paths."""
    seeds = range(first_seed, first_seed + count)
    return [write_photo(directory / "abc"[seed % 3] / f"{seed:03}.jpg", seed) for seed in seeds]
