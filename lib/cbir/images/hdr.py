"""Convert HDR (ITU-R BT.2100 PQ and HLG) and wide-gamut pixels to sRGB, given their CICP."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cbir.arrays import Pixels
from cbir.images.cicp import BT2020, DISPLAY_P3, HLG, PQ, Cicp

_REFERENCE_WHITE = 203  # cd/m², which ITU-R BT.2408 maps to SDR white
_HLG_PEAK = 1000  # cd/m² of the reference display, whose system gamma is 1.2
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_KNEE = 0.75  # of reference white; linear light below it is never compressed
_PEAK_SAMPLE_SIZE = (64, 64)  # fixed, so that the tone curve does not depend on the resolution

# The x, y chromaticities of red, green and blue. All three spaces have a D65 white.
_SRGB_PRIMARIES = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_PRIMARIES = {
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)


def measure_peak(image: Image.Image, cicp: Cicp) -> float:
    """Return the highlight level of the RGB `image` relative to reference white, at least 1."""
    if not cicp.is_hdr:
        return 1.0
    sample = np.asarray(image.resize(_PEAK_SAMPLE_SIZE, Image.Resampling.BOX))
    return max(1.0, float(np.quantile(_decode_transfer(sample, cicp).max(axis=2), 0.999)))


def render_srgb(image: Image.Image, cicp: Cicp, peak: float) -> Image.Image:
    """Convert the RGB `image` to sRGB, compressing the light from `_KNEE` to `peak` into range."""
    light = _decode_transfer(np.asarray(image), cicp).clip(0, peak)
    # The extended Reinhard curve above the knee. It is the identity if `peak` is 1.
    excess = np.maximum(light - _KNEE, 0) / (1 - _KNEE)
    max_excess = (peak - _KNEE) / (1 - _KNEE)
    compressed = excess * (1 + excess / max_excess**2) / (1 + excess)
    light = np.minimum(light, _KNEE) + (1 - _KNEE) * compressed
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Image.fromarray(np.rint(255 * signal).astype(np.uint8))


def _decode_transfer(pixels: Pixels, cicp: Cicp) -> NDArray[Any]:
    """Return `pixels` as display light in sRGB primaries, where reference white is 1."""
    light: NDArray[Any] = _build_transfer_table(cicp.transfer)[pixels]
    if cicp.transfer == HLG:  # scene light so far: apply the OOTF
        light *= (light @ _BT2020_LUMA)[..., None] ** 0.2 * (_HLG_PEAK / _REFERENCE_WHITE)
    if primaries := _PRIMARIES.get(cicp.primaries):
        matrix = np.linalg.solve(
            _compute_xyz_matrix(_SRGB_PRIMARIES), _compute_xyz_matrix(primaries)
        )
        light = light @ matrix.T.astype(np.float32)
    return light


@cache
def _build_transfer_table(transfer: int) -> NDArray[np.float32]:
    """Return the linear light for each 8-bit code value. Every SDR curve is read as sRGB's."""
    signal = np.arange(256) / 255
    if transfer == PQ:
        m1, m2, c1, c2, c3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
        power = signal ** (1 / m2)
        luminance = 10_000 * (np.maximum(power - c1, 0) / (c2 - c3 * power)) ** (1 / m1)
        light = luminance / _REFERENCE_WHITE
    elif transfer == HLG:
        a, b, c = 0.17883277, 0.28466892, 0.55991073
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


def _compute_xyz_matrix(primaries: tuple[tuple[float, float], ...]) -> NDArray[Any]:
    """Return the matrix from linear RGB with these `primaries` to CIE XYZ."""
    xyz = np.array([(x, y, 1 - x - y) for x, y in (*primaries, _D65)]).T
    return np.asarray(xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3] / _D65[1]))
