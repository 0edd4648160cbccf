"""Colour moments."""

import cv2
import numpy as np

from cbir.arrays import Floats
from cbir.features.handcrafted.preprocessing import PreprocessedImage


def compute_colour_moments(image: PreprocessedImage) -> Floats:
    """Return the means of R, G and B, then their standard deviations: shape (6,), range [0, 1]."""
    return np.ravel(cv2.meanStdDev(image.rgb)).astype(np.float32) / np.float32(255)
