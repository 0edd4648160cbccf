"""Compare each descriptor with an unoptimised reference implementation."""

import colorsys
from itertools import product

import cv2
import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose
from scipy import linalg, ndimage, signal
from skimage import data

from cbir.features import resolve_extractor

IMAGE_SIDE = 128


@pytest.fixture(scope="module", params=["astronaut", "chelsea"])
def rgb(request):
    image = getattr(data, request.param)()
    return cv2.resize(image, (IMAGE_SIDE, IMAGE_SIDE), interpolation=cv2.INTER_AREA)


@pytest.fixture(scope="module")
def grey(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(float)


@pytest.fixture(scope="module")
def amplitudes(grey):
    """Amplitudes of circular convolution with Gabor kernels: (scale, orientation, y, x)."""
    responses = np.empty((4, 6, IMAGE_SIDE, IMAGE_SIDE))
    y, x = np.mgrid[-63:64, -63:64]
    padded = np.pad(grey - grey.mean(), 63, "wrap") / 255
    for scale, orientation in product(range(4), range(6)):
        frequency, angle = 0.3 / 2**scale, orientation * np.pi / 6
        radial, tangential = (
            x * np.cos(angle) + y * np.sin(angle),
            y * np.cos(angle) - x * np.sin(angle),
        )
        envelope = np.exp(
            -2 * (np.pi * frequency) ** 2 * ((0.28 * radial) ** 2 + (0.22 * tangential) ** 2)
        )
        kernel = envelope / envelope.sum() * np.exp(2j * np.pi * frequency * radial)
        responses[scale, orientation] = abs(signal.fftconvolve(padded, kernel, "valid"))
    return responses


def compute_descriptor(name, pixels):
    return resolve_extractor(name).describe_images([pixels])[0]


def average_blocks(plane, side):
    block_side = plane.shape[-1] // side
    return plane.reshape(*plane.shape[:-2], side, block_side, side, block_side).mean((-3, -1))


def halve_planes(rgb):
    return np.floor(average_blocks(rgb.transpose(2, 0, 1), IMAGE_SIDE // 2) + 0.5)


def make_centre_weights(side):
    y, x = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    return np.exp(-(x * x + y * y) / 0.8)


@pytest.mark.parametrize(("name", "bins"), [("hsv", (8, 2, 2)), ("colour", (12, 4, 3))])
def test_hsv_histogram_matches_colorsys(rgb, name, bins):
    colours = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in rgb.reshape(-1, 3) / 255])
    expected = np.histogramdd(colours, bins, [(0, 1)] * 3)[0].ravel() / IMAGE_SIDE**2
    # Rounding to 8 bits moves at most 5% of the pixels to an adjacent bin.
    assert abs(compute_descriptor(name, rgb) - expected).sum() / 2 < 0.05


def test_correlogram_matches_reference(rgb):
    colours = (rgb // 64) @ [16, 4, 1]
    padded = np.pad(colours, 7, "reflect")
    match_rates = np.mean(
        [
            colours == padded[7 + distance * dy :, 7 + distance * dx :][:IMAGE_SIDE, :IMAGE_SIDE]
            for distance, (dy, dx) in product([1, 3, 5, 7], [(0, 1), (0, -1), (1, 0), (-1, 0)])
        ],
        axis=0,
    )
    expected = [
        match_rates[colours == colour].mean() if colour in colours else 0 for colour in range(64)
    ]
    assert_allclose(compute_descriptor("correlogram", rgb), expected, atol=1e-6)


def test_correlogram_of_vertical_stripes_is_one_half():
    # At odd distances, the vertical neighbours match and the horizontal ones do not.
    stripes = np.zeros((IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
    stripes[:, ::2] = 255
    assert compute_descriptor("correlogram", stripes).tolist() == [0.5] + [0] * 62 + [0.5]


def test_colour_moments_match_numpy(rgb):
    pixels = rgb.reshape(-1, 3) / 255
    assert_allclose(
        compute_descriptor("moments", rgb), [*pixels.mean(0), *pixels.std(0)], rtol=1e-5
    )


def test_gabor_moments_match_spatial_convolution(rgb, amplitudes):
    expected = [amplitudes.mean((2, 3)), (amplitudes**2).mean((2, 3))]
    assert_allclose(compute_descriptor("gabor", rgb), np.ravel(expected), rtol=0.03)


def test_wavelet_moments_match_pywavelets(rgb, grey):
    approximation, *levels = pywt.wavedec2(grey / 255, "coif1", "periodization", level=3)
    bands = [*(band for level in reversed(levels) for band in level), approximation]
    expected = [abs(band).mean() for band in bands] + [band.std() for band in bands]
    assert_allclose(compute_descriptor("wavelet", rgb), expected, rtol=1e-4)


def test_edge_histogram_matches_reference(rgb):
    pixels = halve_planes(rgb).transpose(1, 2, 0) @ [[1, 1, 1], [1, -1, 1], [1, 0, -2]]
    differences = np.vstack([np.diff(pixels, axis=axis).reshape(-1, 3) for axis in (0, 1)])
    differences[differences[:, 0] < 0] *= -1
    bins = [0, 10, 35, 100, 999], [-999, -6, -1, 2, 7, 999], [-9999, -14, -3, 4, 15, 9999]
    expected = np.histogramdd(differences, bins)[0].ravel() / len(differences)
    assert_allclose(compute_descriptor("edges", rgb), expected, atol=1e-6)


def test_lbp_histogram_matches_reference(rgb, grey):
    bits = np.array([[128, 64, 32], [1, 0, 16], [2, 4, 8]])
    expected = np.zeros(256)
    for (y, x), weight in np.ndenumerate(make_centre_weights(IMAGE_SIDE - 2)):
        expected[bits[grey[y : y + 3, x : x + 3] > grey[y + 1, x + 1] + 4].sum()] += weight
    assert_allclose(compute_descriptor("lbp", rgb), expected / expected.sum(), atol=1e-6)


def test_gradient_cooccurrence_matches_reference(rgb, grey):
    dy, dx = (ndimage.correlate1d(grey, [-1, 0, 1], axis, mode="mirror") for axis in (0, 1))
    magnitude, bins = np.hypot(dx, dy), np.rint(np.arctan2(dy, dx) / np.pi * 8).astype(int) % 8
    matrices = np.zeros((2, 8, 8))
    for a, b in product(range(IMAGE_SIDE - 3), range(IMAGE_SIDE)):
        matrices[0, bins[a, b], bins[a + 3, b]] += np.sqrt(magnitude[a, b] * magnitude[a + 3, b])
        matrices[1, bins[b, a], bins[b, a + 3]] += np.sqrt(magnitude[b, a] * magnitude[b, a + 3])
    expected = matrices / matrices.sum((1, 2), keepdims=True)
    assert_allclose(compute_descriptor("gradients", rgb), expected.ravel(), atol=1e-3)


def test_gist_matches_spatial_convolution(rgb, amplitudes):
    sampled = [planes[:, :: 2 << scale, :: 2 << scale] for scale, planes in enumerate(amplitudes)]
    pooled = np.array([average_blocks(planes, 8) for planes in sampled])
    expected = average_blocks(pooled / (pooled.mean((0, 1)) + 0.003), 4).reshape(2, 2, -1).mean(1)
    assert_allclose(compute_descriptor("gist", rgb), expected.ravel(), rtol=0.03, atol=0.02)


def test_region_covariance_matches_reference(rgb, grey):
    def compute_derivatives(plane):
        padded = np.pad(plane, 1, "edge") / 255
        left, centre, right = padded[1:-1, :-2], padded[1:-1, 1:-1], padded[1:-1, 2:]
        top, bottom = padded[:-2, 1:-1], padded[2:, 1:-1]
        diagonals = [padded[2:, 2:] - padded[:-2, :-2], padded[2:, :-2] - padded[:-2, 2:]]
        first_order = [right - left, bottom - top, *diagonals]
        second_order = [left + right - 2 * centre, top + bottom - 2 * centre]
        return [
            np.sqrt(average_blocks(abs(response), 32)) for response in first_order + second_order
        ]

    y, x = np.meshgrid(*[np.linspace(-1, 1, 32)] * 2, indexing="ij")
    colour = halve_planes(rgb)
    channels = [0.3 * y, 0.5 * np.hypot(x, y), *average_blocks(colour / 255, 32)]
    channels += [channel for plane in colour for channel in compute_derivatives(plane)[:2]]
    channels += compute_derivatives(grey) + compute_derivatives(average_blocks(grey, 32))[:4]
    matrix = np.cov(
        np.reshape(channels, (21, -1)), aweights=make_centre_weights(32).ravel(), ddof=0
    )
    logarithm = linalg.logm(matrix + 3e-4 * np.eye(21))
    expected = [
        logarithm[i, j] * (1 if i == j else 2**0.5) for i in range(21) for j in range(i, 21)
    ]
    assert_allclose(compute_descriptor("covariance", rgb), expected, atol=1e-3)
