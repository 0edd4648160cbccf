"""The CBIRC distance of Raikwar and Jain, which compares two images' regions of similar colour.

The pixels of both images are pooled and clustered by colour. Each cluster adds the difference
between the two images in its pixel count, and in the spatial spread of those pixels.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Pixels
from cbir.errors import UsageError
from cbir.jit import compile_kernel

# One integer per pixel, so that a split moves one word. High bits first: index, blue, green, red.
PackedPixels = NDArray[np.int64]


def compute_distances(
    query: Pixels,
    targets: Pixels,
    *,
    alpha: float = 0.5,
    threshold: float = 300.0,
    split: Literal["principal", "sum"] = "principal",
) -> Doubles:
    """Return the distance from `query` (h, w, 3) to each of `targets` (n, h, w, 3).

    A cluster is split while its variance, summed over R, G and B, is above `threshold`. The
    paper's rule, "sum", splits by brightness; "principal" splits along the cluster's principal
    axis. `alpha` is the weight of the spread relative to the pixel count.
    """
    if query.ndim != 3 or query.shape[2] != 3 or targets.shape[1:] != query.shape:
        raise UsageError(
            f"`query` has shape {query.shape} and each of `targets` has shape {targets.shape[1:]}, "
            "expected RGB images of equal size"
        )
    coordinates = np.indices(query.shape[:2]).reshape(2, -1).T + 1.0
    coordinate_terms = np.column_stack(
        [coordinates, np.log(coordinates), (coordinates**2).sum(axis=1)]
    )
    images = np.concatenate([query[None], targets]).reshape(len(targets) + 1, -1, 3)
    return _compute_pooled_distances(
        images,
        np.ascontiguousarray(coordinate_terms),
        float(alpha),
        float(threshold),
        split == "principal",
    )


@compile_kernel()
def _compute_pooled_distances(
    images: Pixels,
    coordinate_terms: Doubles,
    alpha: float,
    threshold: float,
    use_principal_axis: bool,
) -> Doubles:
    """Return the distance from `images[0]` to each of the other `images`."""
    pixel_count = images.shape[1]
    distances = np.zeros(len(images) - 1)
    pixels, scratch = np.empty(2 * pixel_count, np.int64), np.empty(2 * pixel_count, np.int64)
    scatter, sums = np.empty((3, 3)), np.empty((2, 6))
    for target_index in range(len(distances)):
        for i in range(2 * pixel_count):
            pixel = images[0, i] if i < pixel_count else images[target_index + 1, i - pixel_count]
            pixels[i] = i << 24 | np.int64(pixel[2]) << 16 | np.int64(pixel[1]) << 8 | pixel[0]
        stack = [(0, 2 * pixel_count)]
        while stack:
            start, stop = stack.pop()
            cluster = pixels[start:stop]
            colour_sum = _compute_moments(cluster, scatter)
            below_count = 0
            if scatter[0, 0] + scatter[1, 1] + scatter[2, 2] > threshold * len(cluster) ** 2:
                axis = _compute_principal_axis(scatter) if use_principal_axis else (1, 1, 1)
                below_count = _split_cluster(cluster, scratch, axis, colour_sum)
            if 0 < below_count < len(cluster):
                stack.append((start, start + below_count))
                stack.append((start + below_count, stop))
            else:
                distances[target_index] += _compute_cluster_distance(
                    cluster, coordinate_terms, alpha, sums
                )
    return distances


@compile_kernel()
def _unpack_colour(pixel: int) -> tuple[int, int, int]:
    return pixel & 255, pixel >> 8 & 255, pixel >> 16 & 255


@compile_kernel()
def _compute_moments(cluster: PackedPixels, scatter: Doubles) -> tuple[int, int, int]:
    """Return the colour sum of `cluster`, and set `scatter` to its covariance × size²."""
    red_sum = green_sum = blue_sum = rr = gg = bb = rg = rb = gb = 0
    for i in range(len(cluster)):
        r, g, b = _unpack_colour(cluster[i])
        red_sum, green_sum, blue_sum = red_sum + r, green_sum + g, blue_sum + b
        rr, gg, bb = rr + r * r, gg + g * g, bb + b * b
        rg, rb, gb = rg + r * g, rb + r * b, gb + g * b
    colour_sum = red_sum, green_sum, blue_sum
    products = (rr, rg, rb), (rg, gg, gb), (rb, gb, bb)
    for i in range(3):
        for j in range(3):
            scatter[i, j] = (
                float(products[i][j]) * len(cluster) - float(colour_sum[i]) * colour_sum[j]
            )
    return colour_sum


@compile_kernel()
def _compute_principal_axis(scatter: Doubles) -> tuple[int, int, int]:
    """Return the dominant eigenvector of `scatter`, computed by repeated squaring.

    It is scaled to integers, so that rounding errors never decide a pixel's side of the mean.
    """
    (rr, rg, rb), (_, gg, gb), (_, _, bb) = scatter[0], scatter[1], scatter[2]
    for _ in range(12):
        scale = 1 / (rr + gg + bb) ** 2
        rr, gg, bb, rg, rb, gb = (
            scale * (rr * rr + rg * rg + rb * rb),
            scale * (rg * rg + gg * gg + gb * gb),
            scale * (rb * rb + gb * gb + bb * bb),
            scale * (rr * rg + rg * gg + rb * gb),
            scale * (rr * rb + rg * gb + rb * bb),
            scale * (rg * rb + gg * gb + gb * bb),
        )
    r, g, b = (rr, rg, rb) if rr >= max(gg, bb) else (rg, gg, gb) if gg >= bb else (rb, gb, bb)
    return round(r * 2**26), round(g * 2**26), round(b * 2**26)


@compile_kernel()
def _split_cluster(
    cluster: PackedPixels,
    scratch: PackedPixels,
    axis: tuple[int, int, int],
    colour_sum: tuple[int, int, int],
) -> int:
    """Stably move the pixels below the mean along `axis` to the front, and return their count."""
    projection_sum = axis[0] * colour_sum[0] + axis[1] * colour_sum[1] + axis[2] * colour_sum[2]
    mean = -(-projection_sum // len(cluster))  # rounded up, as the projections are integers
    below_count = above_count = 0
    for i in range(len(cluster)):
        pixel = cluster[i]
        r, g, b = _unpack_colour(pixel)
        is_below = axis[0] * r + axis[1] * g + axis[2] * b < mean
        # Writing to both sides avoids an unpredictable branch.
        cluster[below_count] = scratch[above_count] = pixel
        below_count += is_below
        above_count += 1 - is_below
    for i in range(above_count):
        cluster[below_count + i] = scratch[i]
    return below_count


@compile_kernel()
def _compute_cluster_distance(
    cluster: PackedPixels, coordinate_terms: Doubles, alpha: float, sums: Doubles
) -> float:
    """Return a leaf cluster's term of the distance.

    Each pixel's row of `coordinate_terms` is y, x, log y, log x and y² + x².
    `sums` is a scratch buffer.
    """
    sums[:] = 0
    for i in range(len(cluster)):
        pixel_index = cluster[i] >> 24
        image_index = int(pixel_index >= len(coordinate_terms))
        for term in range(5):
            sums[image_index, term] += coordinate_terms[
                pixel_index - image_index * len(coordinate_terms), term
            ]
        sums[image_index, 5] += 1
    count_difference = abs(sums[0, 5] - sums[1, 5])
    overlap_fraction = 1 - count_difference / len(cluster)
    return float(
        count_difference
        + alpha * overlap_fraction * abs(_compute_spread(sums[0]) - _compute_spread(sums[1]))
    )


@compile_kernel()
def _compute_spread(sums: Doubles) -> float:
    """Return the root of the summed squared distances of pixels from their geometric mean."""
    sum_y, sum_x, sum_log_y, sum_log_x, sum_of_squares, count = sums
    if count < 2:
        return 0.0
    centre_y, centre_x = np.exp(sum_log_y / count), np.exp(sum_log_x / count)
    cross_term = centre_y * sum_y + centre_x * sum_x
    return float(np.sqrt(sum_of_squares - 2 * cross_term + count * (centre_y**2 + centre_x**2)))
