"""A keypoint's position, scale and orientation, packed into 32 bits.

Lengths are in *units*, of which the image's long side has `LONG_SIDE_UNITS`, from its top left
corner. From the most significant bit: x (10 bits), y (10), the scale (5) and the angle (7).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Floats

type PackedFrames = NDArray[np.uint32]
type Complexes = NDArray[np.complex64]

LONG_SIDE_UNITS = 1024

_SCALE_COUNT, _ANGLE_COUNT = 32, 128
_MIN_SIGMA, _SCALES_PER_OCTAVE = 2.0, 5
_SIGMAS = _MIN_SIGMA * np.exp2(np.arange(_SCALE_COUNT) / _SCALES_PER_OCTAVE)
_DIRECTIONS = np.exp(2j * np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT)
_AXES = np.outer(_SIGMAS, _DIRECTIONS).ravel().astype(np.complex64)


class Frames(NamedTuple):
    """As complex numbers x + iy, so that a similarity transform is a product and a sum."""

    points: Complexes
    axes: Complexes  # the length is sigma, and the direction is the orientation


def pack_frames(x: Floats, y: Floats, sigma: Floats, angles: Floats) -> PackedFrames:
    scales = np.rint(_SCALES_PER_OCTAVE * np.log2(sigma / _MIN_SIGMA)).clip(0, _SCALE_COUNT - 1)
    steps = np.rint(angles * (_ANGLE_COUNT / (2 * np.pi))) % _ANGLE_COUNT
    fields = (x.clip(0, LONG_SIDE_UNITS - 1), y.clip(0, LONG_SIDE_UNITS - 1), scales, steps)
    x_bits, y_bits, scale_bits, angle_bits = (field.astype(np.uint32) for field in fields)
    return np.asarray(x_bits << 22 | y_bits << 12 | scale_bits << 7 | angle_bits, np.uint32)


def unpack_frames(packed: PackedFrames) -> Frames:
    points = np.empty(len(packed), np.complex64)
    points.real, points.imag = packed >> 22, packed >> 12 & 1023
    points += np.complex64(0.5 + 0.5j)
    return Frames(points, _AXES[packed & 4095])
