"""Gabor texture features (Manjunath and Ma, 1996), filtered in the frequency domain."""

from functools import cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats, Ints
from cbir.features.handcrafted.preprocessing import (
    IMAGE_SIDE,
    PreprocessedImage,
    compute_row_moments,
)
from cbir.jit import compile_kernel

FREQUENCIES = (0.3, 0.15, 0.075, 0.0375)  # cycles per pixel
ORIENTATION_COUNT = 6
# Standard deviations of a filter's Gaussian, relative to its frequency. With these values, adjacent
# filters intersect at about half their peak gain.
RADIAL_SIGMA, TANGENTIAL_SIGMA = 0.28, 0.22
# The side of the spectrum window for each frequency, which covers ±3 standard deviations.
WINDOW_SIDES = (64, 32, 16, 8)


def compute_gabor_moments(image: PreprocessedImage) -> Floats:
    """Return the mean amplitudes of 4 scales × 6 orientations, then the mean squared amplitudes.

    Shape (48,), non-negative, finest scale first. The paper uses the standard deviation instead of
    the mean square. The image is treated as periodic.
    """
    moments = np.empty((2, len(FREQUENCIES), ORIENTATION_COUNT), np.float32)
    for scale, amplitudes in enumerate(image.get_or_compute(compute_gabor_amplitudes)):
        moments[:, scale] = compute_row_moments(amplitudes.reshape(ORIENTATION_COUNT, -1))[1:]
    return moments.ravel()


def compute_gabor_amplitudes(image: PreprocessedImage) -> list[Floats]:
    """Return response amplitudes of shape (ORIENTATION_COUNT, side, side) per `WINDOW_SIDES`.

    A filter's passband is a small window of the spectrum. The inverse DFT of that window alone
    gives the same amplitudes on a coarser grid, at a twelfth of the cost.
    """
    spectrum = cast(Floats, cv2.dft(image.intensity).ravel())
    amplitudes_by_scale = []
    for window_indices, gains in _build_filter_bank():
        responses = np.empty(gains.shape, np.float32)
        _gather_products(spectrum, window_indices, gains.ravel(), responses.ravel())
        for response in responses:
            cv2.idft(response, response)
        amplitudes = np.empty(gains.shape[:-1], np.float32)
        _fill_magnitudes(responses.ravel(), amplitudes.ravel())
        amplitudes_by_scale.append(amplitudes)
    return amplitudes_by_scale


@compile_kernel(_nrt=False)
def _gather_products(
    values: Floats, indices: NDArray[np.uint16], factors: Floats, products: Floats
) -> None:
    for index in range(len(products)):
        products[index] = values[indices[index]] * factors[index]


@compile_kernel(_nrt=False)
def _fill_magnitudes(complex_parts: Floats, magnitudes: Floats) -> None:
    """`np.abs` guards against overflow, which takes three times as long."""
    for index in range(len(magnitudes)):
        real, imaginary = complex_parts[2 * index], complex_parts[2 * index + 1]
        magnitudes[index] = np.sqrt(real * real + imaginary * imaginary)


@cache
def _build_filter_bank() -> list[tuple[NDArray[np.uint16], Floats]]:
    """Return, per scale, the indices of all windows in the flat packed spectrum, and the gains.

    The gains have shape (ORIENTATION_COUNT, side, side, 2), for the real and imaginary parts.
    """
    packed_indices, signs = _locate_packed_spectrum()
    angles = np.arange(ORIENTATION_COUNT)[:, None, None] * np.pi / ORIENTATION_COUNT
    cos, sin = np.cos(angles), np.sin(angles)
    filter_bank = []
    for frequency, window_side in zip(FREQUENCIES, WINDOW_SIDES, strict=True):
        centre = frequency * IMAGE_SIDE
        offsets = np.arange(window_side) - window_side // 2
        u = np.ceil(centre * cos - 1e-9).astype(np.int64) + offsets
        v = np.ceil(centre * sin - 1e-9).astype(np.int64) + offsets[:, None]
        radial, tangential = (u * cos + v * sin) / centre - 1, (v * cos - u * sin) / centre
        gains = np.exp(-((radial / RADIAL_SIGMA) ** 2 + (tangential / TANGENTIAL_SIGMA) ** 2) / 2)
        gains[(u == 0) & (v == 0)] = 0  # removes the DC component, which is the mean brightness
        window = v % IMAGE_SIDE * IMAGE_SIDE + u % IMAGE_SIDE
        factors = signs.take(window, axis=0) * gains[..., None] / IMAGE_SIDE**2
        window_indices = packed_indices.take(window, axis=0).ravel()
        filter_bank.append((window_indices.astype(np.uint16), factors.astype(np.float32)))
    return filter_bank


def _locate_packed_spectrum() -> tuple[Ints, Doubles]:
    """Return the index and the sign in `cv2.dft`'s CCS layout of each real and imaginary part.

    Both have shape (IMAGE_SIDE², 2). That layout omits the conjugate half of the spectrum, which
    halves the cost of the transform.
    """
    half = IMAGE_SIDE // 2
    v, u = np.divmod(np.arange(IMAGE_SIDE**2), IMAGE_SIDE)
    is_packed_vertically = u % half == 0  # in the first or the last column
    is_conjugate = np.where(is_packed_vertically, v, u) > half
    v, u = np.where(is_conjugate, np.negative([v, u]) % IMAGE_SIDE, [v, u])
    is_real = is_packed_vertically & (v % half == 0)
    row = np.where(is_packed_vertically, np.maximum(2 * v - 1, 0), v)
    real_indices = row * IMAGE_SIDE + np.maximum(2 * u - 1, 0)
    imaginary_indices = real_indices + np.where(is_packed_vertically, IMAGE_SIDE, 1) * ~is_real
    imaginary_signs = np.where(is_conjugate, -1.0, 1.0) * ~is_real
    return (
        np.column_stack([real_indices, imaginary_indices]),
        np.column_stack([np.ones(len(u)), imaginary_signs]),
    )
