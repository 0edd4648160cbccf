"""Describe the patch around each blob by harmonics of its gradient orientations.

This is the Cartesian kernel descriptor of Mukundan, Tolias and Chum, with a cosine basis. Mirroring
a patch keeps some of its components and negates the others, so one description serves both
orientations of an image. Arrays have a column per keypoint, so that loops over keypoints vectorise.
"""

import numpy as np

from cbir.arrays import Floats, Ints
from cbir.jit import compile_kernel
from cbir.matching.keypoints.detection import BASE_SIGMA, LEVELS_PER_OCTAVE, Blobs

_PATCH_SIDE = 16  # gradient samples
_PATCH_STEP = 1.0  # between samples, in sigmas
_ORIENTATION_SIDE = 10
_ORIENTATION_STEP = 0.9
_SAMPLED_BLUR = 0.8  # of the level that a patch is sampled from, in sigmas
_CHANNEL_COUNT = 7  # a constant, then the cosine and sine of harmonics 1 to 3
_BASIS_COUNT = 5
_ANGLE_COUNT = 128
_GROUP_SIZE = 32  # patches that are processed together, within the first-level cache


def _create_basis(side: int, count: int, window_sigma: float) -> Floats:
    """Return `count` cosines of increasing frequency, under a Gaussian window."""
    positions = (np.arange(side) + 0.5) / side
    window = np.exp(-0.5 * ((positions - 0.5) / window_sigma) ** 2)
    return np.asarray(window * np.cos(np.pi * np.outer(np.arange(count), positions)), np.float32)


_BASIS = _create_basis(_PATCH_SIDE, _BASIS_COUNT, 0.4)
_ORIENTATION_WINDOW = _create_basis(_ORIENTATION_SIDE, 1, 0.25)
_ANGLES = (2 * np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT).astype(np.float32)
# Evaluates the density of the orientations at `_ANGLES`, from the channels after the constant.
_DENSITY_WEIGHTS = np.stack(
    [
        weight * function(harmonic * _ANGLES)
        for harmonic, weight in enumerate((1, 0.35, 0.12), 1)
        for function in (np.cos, np.sin)
    ],
).astype(np.float32)

_y_frequency, _, _channel = np.indices((_BASIS_COUNT, _BASIS_COUNT, _CHANNEL_COUNT)).reshape(3, -1)
IS_SYMMETRIC = (_y_frequency % 2 == 1) == np.isin(_channel, (2, 4, 6))


def estimate_angles(octaves: list[Floats], blobs: Blobs) -> Floats:
    """Return the dominant gradient orientation around each blob, in radians from x toward y."""
    angles = np.zeros(len(blobs.x), np.float32)
    sums = _pool_gradients(octaves, blobs, angles, _ORIENTATION_STEP, _ORIENTATION_WINDOW)
    return np.asarray(
        _ANGLES[multiply_matrices(sums[1:].T.copy(), _DENSITY_WEIGHTS).argmax(axis=1)]
    )


def describe_patches(octaves: list[Floats], blobs: Blobs, angles: Floats) -> Floats:
    """Return a unit column for each blob. Mirroring negates the rows outside `IS_SYMMETRIC`."""
    descriptors = _pool_gradients(octaves, blobs, angles, _PATCH_STEP, _BASIS)
    descriptors /= np.sqrt(np.square(descriptors).sum(axis=0)) + np.float32(1e-9)
    return descriptors


def multiply_matrices(left: Floats, right: Floats) -> Floats:
    """`left @ right`. The rounding of BLAS depends on the thread count, and would flip bits."""
    product = np.zeros((len(left), right.shape[1]), np.float32)
    _add_product(left, right, product)
    return product


def _pool_gradients(
    octaves: list[Floats], blobs: Blobs, angles: Floats, step: float, basis: Floats
) -> Floats:
    """Sum each channel of each patch under each pair of rows of `basis`: (y · x · channel, blob).

    A patch is turned by its angle, and has a sample every `step` sigmas for each column of `basis`.
    """
    scale = np.exp2(-blobs.octave).astype(np.float32)
    sigma = blobs.sigma * scale
    level = np.rint(LEVELS_PER_OCTAVE * np.log2(_SAMPLED_BLUR / BASE_SIGMA * sigma)).clip(0)
    step_x, step_y = step * sigma * np.cos(angles), step * sigma * np.sin(angles)
    frames = np.stack([blobs.x * scale, blobs.y * scale, step_x, step_y, level], axis=1)

    count, side = basis.shape
    group_count = -(-len(angles) // _GROUP_SIZE)
    # Gradients need a margin of one sample.
    grid = np.indices((side + 2, side + 2), np.float32)[::-1].reshape(2, -1) - (side + 1) / 2
    scratch = np.empty((3, grid.shape[1]), np.float32)
    patches = np.zeros((group_count, grid.shape[1], _GROUP_SIZE), np.float32)
    for octave, levels in enumerate(octaves):
        _fill_patches(
            levels, frames, np.flatnonzero(blobs.octave == octave), grid, scratch, patches
        )
    sums = np.zeros((group_count, count, count * _CHANNEL_COUNT * _GROUP_SIZE), np.float32)
    channels = np.empty((side, _CHANNEL_COUNT * _GROUP_SIZE), np.float32)
    row_sums = np.empty((side, count * _CHANNEL_COUNT * _GROUP_SIZE), np.float32)
    row_views = row_sums.reshape(side, count, -1)
    for group_patches, group_sums in zip(patches, sums, strict=True):
        row_sums.fill(0)
        _sum_rows(group_patches.reshape(side + 2, side + 2, -1), basis, channels, row_views)
        _add_product(basis, row_sums, group_sums)
    columns = sums.reshape(group_count, -1, _GROUP_SIZE).transpose(1, 0, 2)
    return columns.reshape(len(columns), -1)[:, : len(angles)]


@compile_kernel(_nrt=False, fastmath={"contract"})
def _fill_patches(
    levels: Floats, frames: Floats, indices: Ints, grid: Floats, scratch: Floats, patches: Floats
) -> None:
    """Interpolate the patches `indices` bilinearly. The image's edge repeats beyond it.

    `grid` has the x and the y of each sample, in steps from the centre. `scratch` has three rows
    of its length. Computing the positions in a loop of their own lets that loop be vectorised.
    """
    _, height, width = levels.shape
    max_x, max_y, zero = np.float32(width - 1.001), np.float32(height - 1.001), np.float32(0)
    offsets, x_weights, y_weights = scratch[0].view(np.uint32), scratch[1], scratch[2]
    grid_x, grid_y, one, stride = grid[0], grid[1], np.uint32(1), np.uint32(width)
    for index in indices:
        centre_x, centre_y, step_x, step_y, level = frames[index, :5]
        for sample in range(len(offsets)):
            x = centre_x + grid_x[sample] * step_x - grid_y[sample] * step_y
            y = centre_y + grid_x[sample] * step_y + grid_y[sample] * step_x
            x, y = min(max(x, zero), max_x), min(max(y, zero), max_y)
            left, top = np.floor(x), np.floor(y)
            offsets[sample] = np.int32(top * np.float32(width) + left)
            x_weights[sample], y_weights[sample] = x - left, y - top
        image = levels[np.uint32(level)].reshape(-1)
        group, lane = patches[index // _GROUP_SIZE], np.uint64(index % _GROUP_SIZE)
        for sample in range(len(offsets)):
            offset, weight = offsets[sample], x_weights[sample]
            upper, lower = image[offset], image[offset + stride]
            upper += weight * (image[offset + one] - upper)
            lower += weight * (image[offset + stride + one] - lower)
            group[sample, lane] = upper + y_weights[sample] * (lower - upper)


@compile_kernel(_nrt=False, fastmath={"contract"})
def _sum_rows(patches: Floats, basis: Floats, channels: Floats, row_sums: Floats) -> None:
    """Add each row's channels under `basis` to `row_sums[y]`. `channels` is scratch for one row.

    The channels are the harmonics of the gradient's orientation, times the root of its magnitude.
    """
    for y in range(len(channels)):
        for x in range(len(channels)):
            left, right = patches[y + 1, x], patches[y + 1, x + 2]
            above, below = patches[y, x + 1], patches[y + 2, x + 1]
            output = channels[x]
            for lane in range(_GROUP_SIZE):
                dx, dy = right[lane] - left[lane], below[lane] - above[lane]
                magnitude = np.sqrt(dx * dx + dy * dy + np.float32(1e-8))
                inverse = np.float32(1) / magnitude
                cosine, sine = dx * inverse, dy * inverse
                output[lane] = real = np.sqrt(magnitude)
                imaginary = np.float32(0)
                for channel in (1, 3, 5):
                    real, imaginary = (
                        real * cosine - imaginary * sine,
                        real * sine + imaginary * cosine,
                    )
                    output[channel * _GROUP_SIZE + lane] = real
                    output[(channel + 1) * _GROUP_SIZE + lane] = imaginary
        _add_product(basis, channels, row_sums[y])


@compile_kernel(_nrt=False, fastmath={"contract"})
def _add_product(left: Floats, right: Floats, product: Floats) -> None:
    """Add four rows of `right` in each pass, which stores `product` less often."""
    last = len(right) - 1
    for row in range(len(left)):
        output = product[row]
        for k in range(0, last + 1, 4):
            k1, k2, k3 = min(k + 1, last), min(k + 2, last), min(k + 3, last)
            a, b = left[row, k], left[row, k1] * np.float32(k + 1 <= last)
            c = left[row, k2] * np.float32(k + 2 <= last)
            d = left[row, k3] * np.float32(k + 3 <= last)
            first, second, third, fourth = right[k], right[k1], right[k2], right[k3]
            for x in range(len(output)):
                output[x] += a * first[x] + b * second[x] + c * third[x] + d * fourth[x]
