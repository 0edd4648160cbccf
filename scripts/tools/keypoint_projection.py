"""Fit the projection from keypoint descriptors to bits, and write it into the package.

    python scripts/tools/keypoint_projection.py DIRECTORY

DIRECTORY holds JPEG photos of about 300 × 300 pixels; docs/matching.md names those in use. A new
projection makes stored codes incomparable, and needs a new `KEYPOINTS_VERSION`.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import KDTree
from scipy.stats import ortho_group

from cbir.arrays import Doubles, Floats, Pixels
from cbir.matching.keypoints import codes
from cbir.matching.keypoints.description import IS_SYMMETRIC, describe_patches, estimate_angles
from cbir.matching.keypoints.detection import Blobs, build_scale_space, detect_blobs

KEYPOINT_COUNT = 300
COMPONENT_COUNT = 40  # of each parity


def distort_image(image: Pixels, rng: np.random.Generator) -> tuple[Pixels, Doubles]:
    """Return a warped, blurred and recompressed copy of `image`, and the warp's 2 × 3 matrix."""
    centre = np.array(image.shape[::-1]) / 2
    matrix = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 2 ** rng.uniform(-0.4, 0.4))
    matrix[:, :2] = matrix[:, :2] @ (np.eye(2) + rng.normal(0, 0.1, (2, 2)))
    matrix[:, 2] = centre - matrix[:, :2] @ centre
    warped = cv2.warpAffine(image, matrix, image.shape[::-1], borderMode=cv2.BORDER_REFLECT)
    blurred = cv2.GaussianBlur(warped, (0, 0), rng.uniform(0.3, 1.8))
    toned = (255 * (blurred / 255) ** rng.uniform(0.6, 1.6)).astype(np.uint8)
    _, data = cv2.imencode(".jpg", toned, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 90))])
    return cv2.imdecode(data, cv2.IMREAD_GRAYSCALE), matrix


def describe_image(image: Pixels) -> tuple[Blobs, Floats, Floats]:
    octaves = build_scale_space(image)
    blobs = detect_blobs(octaves, KEYPOINT_COUNT)
    angles = estimate_angles(octaves, blobs)
    return blobs, angles, describe_patches(octaves, blobs, angles).T


def collect_pairs(images: Iterable[Pixels], rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return the descriptors of the keypoints that are detected again in a distorted copy."""
    originals, copies = [], []
    for image in images:
        copy, matrix = distort_image(image, rng)
        blobs, angles, descriptors = describe_image(image)
        copy_blobs, copy_angles, copy_descriptors = describe_image(copy)
        points = np.column_stack([blobs.x, blobs.y]) @ matrix[:, :2].T + matrix[:, 2]
        distances, nearest = KDTree(np.column_stack([copy_blobs.x, copy_blobs.y])).query(points)
        similarity = complex(matrix[0, 0] + matrix[1, 1], matrix[1, 0] - matrix[0, 1]) / 2
        axes = blobs.sigma * np.exp(1j * angles) * similarity
        copy_axes = (copy_blobs.sigma * np.exp(1j * copy_angles))[nearest]
        is_repeated = (distances < 0.7 * abs(axes)) & (abs(copy_axes / axes - 1) < 0.35)
        originals.append(descriptors[is_repeated])
        copies.append(copy_descriptors[nearest[is_repeated]])
    return np.concatenate(originals), np.concatenate(copies)


def fit_weights(originals: Floats, copies: Floats, rng: np.random.Generator) -> Doubles:
    """Whiten the pairs' differences, keep the principal components, and spread them over bits."""
    variances, axes = np.linalg.eigh(np.cov((originals - copies).T))
    whitening = axes / np.sqrt(variances + 0.01 * variances.mean())
    variances, axes = np.linalg.eigh(np.cov((originals @ whitening).T))
    components = whitening @ (axes / variances**0.25)[:, -COMPONENT_COUNT:]
    weights = components @ ortho_group.rvs(codes.WORD_BIT_COUNT, random_state=rng)[:COMPONENT_COUNT]
    return weights / abs(weights).max(axis=0)


def fit_projection(images: Iterable[Pixels], rng: np.random.Generator) -> Doubles:
    originals, copies = collect_pairs(images, rng)
    table = np.empty((len(IS_SYMMETRIC), 1 + codes.WORD_BIT_COUNT))
    table[:, 0] = copies.mean(axis=0) * IS_SYMMETRIC
    for mask in (IS_SYMMETRIC, ~IS_SYMMETRIC):
        table[mask, 1:] = fit_weights(originals[:, mask], copies[:, mask], rng)
    return table


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).rglob("*.jpg"))
    photos = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths)
    projection = fit_projection(photos, np.random.default_rng(0))
    np.save(Path(codes.__file__).with_name(codes.PROJECTION_FILE_NAME), projection.astype("<f2"))
