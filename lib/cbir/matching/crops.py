"""Estimate from pairs of 32 × 32 thumbnails the crop of the first that matches the second.

A crop is an array (2, 2): the start and stop of its rows, then of its columns, as fractions.
"""

from itertools import product

import numpy as np

from cbir.arrays import Floats
from cbir.images.decode import THUMBNAIL_SIDE

NO_CROP = np.array([[0, 1], [0, 1]], np.float32)
MIN_SEARCH_CORRELATION = 0.88  # below it, refining the best of `search_crops` finds no crop
_GRID_SIDE = 8
_TRIMS = np.array([(0, 0), (0, 2), (1, 1), (2, 0), (0, 4), (2, 2), (4, 0)], np.float32) * 0.055
_SPANS = np.stack([_TRIMS[:, 0], 1 - _TRIMS[:, 1]], axis=1)
_CROPS = np.array(list(product(_SPANS, _SPANS)))
_DERIVATIVE_STEP = 0.02
_MAX_STEP = 0.05


def search_crops(outer: Floats, inner: Floats) -> tuple[Floats, Floats]:
    """For luma (count, 32, 32), return the best of 49 crops of `outer`, and its correlation."""
    pair_count, span_count = len(outer), len(_SPANS)
    weights = _compute_weights(_SPANS).reshape(-1, THUMBNAIL_SIDE)
    grids = (weights @ outer @ weights.T).reshape(
        pair_count, span_count, _GRID_SIDE, span_count, -1
    )
    grids = grids.transpose(0, 1, 3, 2, 4).reshape(pair_count, len(_CROPS), -1)
    targets = average_to_grid(inner, NO_CROP).reshape(pair_count, 1, -1)
    grids -= grids.mean(axis=2, keepdims=True)
    targets -= targets.mean(axis=2, keepdims=True)
    # The constant makes two flat images correlate, and selects the uncropped one for them.
    norms = (np.einsum("nwc,nwc->nw", cells, cells) + 1000 for cells in (grids, targets))
    scores = (np.einsum("nwc,nc->nw", grids, targets[:, 0]) + 1000) / np.sqrt(np.multiply(*norms))
    return _CROPS[scores.argmax(axis=1)], scores.max(axis=1)


def refine_crops(outer: Floats, inner: Floats, crops: Floats) -> Floats:
    """Return `crops` after two Gauss-Newton steps on their edges, a gain and an offset."""
    pair_count = len(outer)
    targets = average_to_grid(inner, NO_CROP).reshape(pair_count, -1, 1)
    offsets = np.eye(5, 4, -1, dtype=np.float32).reshape(5, 2, 2) * _DERIVATIVE_STEP
    for _ in range(2):
        grids = average_to_grid(outer[:, None], crops[:, None] + offsets).reshape(pair_count, 5, -1)
        base = grids[:, :1]
        terms = np.concatenate([grids[:, 1:] - base, base - 128, np.ones_like(base)], axis=1)
        normal = terms @ terms.swapaxes(1, 2) + np.diag([10, 10, 10, 10, 1, 0])
        steps = np.linalg.solve(normal, terms @ (targets - base.swapaxes(1, 2)))[:, :4]
        steps = (steps * _DERIVATIVE_STEP).clip(-_MAX_STEP, _MAX_STEP).reshape(pair_count, 2, 2)
        crops = (crops + steps).clip(0, 1).astype(np.float32)
    return crops


def average_to_grid(thumbnails: Floats, crops: Floats) -> Floats:
    """Average `crops` (..., 2, 2) of `thumbnails` (..., 32, 32) to 8 × 8 cells."""
    rows, columns = _compute_weights(crops[..., 0, :]), _compute_weights(crops[..., 1, :])
    return np.asarray(rows @ thumbnails @ columns.swapaxes(-1, -2))


def _compute_weights(spans: Floats) -> Floats:
    """Return the triangular weights (..., 8, 32) that average `spans` (..., 2) of a line."""
    start, stop = spans[..., :1, None], spans[..., 1:, None]
    edges = np.linspace(0, 1, THUMBNAIL_SIDE + 1, dtype=np.float32)
    positions = ((edges[1:] + edges[:-1]) / 2 - start) / (stop - start) * _GRID_SIDE - 0.5
    cells = np.arange(_GRID_SIDE, dtype=np.float32)[:, None]
    weights = np.maximum(1 - np.abs(positions - cells), 0)
    weights *= np.diff(edges.clip(start, stop))  # the fraction of each pixel inside the span
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
