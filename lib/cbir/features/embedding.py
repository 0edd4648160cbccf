"""The projection of raw descriptors to the low-dimensional unit vectors that an index stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats, Ints
from cbir.features.extractor import DescriptorSpec

COMPONENT_COUNT = 95
# Regularisers for a descriptor's standard deviation, relative to its norm, and for a principal
# component's variance. Without them, scaling would amplify the noise of a feature that is nearly
# constant in the sample (colour, in greyscale scans) until it dominated the distances.
MIN_RELATIVE_STD = 0.05
MIN_VARIANCE = 2e-3
# A constant appended to every vector before L2 normalisation. It gives the sample mean a direction,
# so that images near the mean remain near each other.
BIAS_COORDINATE = 0.5
_ROWS_PER_BATCH = 64


@dataclass(frozen=True, eq=False)
class Embedding:
    """Power normalisation, per-descriptor scaling, partially whitened PCA and L2 normalisation."""

    sqrt_counts: Ints  # (raw dimension,)
    mean: Floats  # (raw dimension,)
    projection: Floats  # (raw dimension, dimension_count - 1)

    @classmethod
    def fit(cls, descriptors: Floats, specs: Sequence[DescriptorSpec]) -> Self:
        """Fit to a sample of raw `descriptors`, one row per image, with the layout of `specs`."""
        sqrt_counts = np.repeat(
            [spec.sqrt_count for spec in specs], [spec.dimension_count for spec in specs]
        )
        rows = _apply_signed_sqrt(descriptors, sqrt_counts).astype(np.float64)
        mean = rows.mean(0)
        rows -= mean
        column_scales = _compute_column_scales(rows, mean, specs)
        rows *= column_scales
        # Near 1 unless the sample is homogeneous. BIAS_COORDINATE then needs more relative weight,
        # or a slightly edited image would be as distant from its original as an unrelated one.
        total_std = np.sqrt(np.einsum("ij,ij->", rows, rows) / len(rows) + MIN_VARIANCE)
        # A query vector is recognised as raw or stored by its dimension, or else by its signs.
        # Signed descriptors must therefore not have the dimension of their embedding.
        is_signed = not all(spec.is_non_negative for spec in specs)
        is_ambiguous = is_signed and descriptors.shape[1] == COMPONENT_COUNT + 1
        component_count = COMPONENT_COUNT + 1 if is_ambiguous else COMPONENT_COUNT
        whitening_exponent = min(spec.whitening_exponent for spec in specs)
        components = _compute_whitened_components(rows, whitening_exponent)[:, :component_count]
        projection = np.ascontiguousarray(
            total_std * column_scales[:, None] * components, np.float32
        )
        return cls(sqrt_counts, mean.astype(np.float32), projection)

    @property
    def dimension_count(self) -> int:
        return int(self.projection.shape[1]) + 1

    def embed_descriptors(self, descriptors: Floats) -> Floats:
        """Return a unit vector per row of `descriptors`, bitwise independent of the other rows."""
        vectors = np.full((len(descriptors), self.dimension_count), BIAS_COORDINATE, np.float32)
        for start in range(0, len(descriptors), _ROWS_PER_BATCH):
            span = slice(start, start + _ROWS_PER_BATCH)
            centred_rows = _apply_signed_sqrt(descriptors[span], self.sqrt_counts) - self.mean
            for vector, row in zip(vectors[span], centred_rows, strict=True):
                # Not BLAS, whose summation order depends on the shapes and the thread count.
                np.einsum("j,jk->k", row, self.projection, out=vector[:-1])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays under the keys that a model file stores."""
        return {"roots": self.sqrt_counts, "mean": self.mean, "projection": self.projection}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        return cls(arrays["roots"], arrays["mean"], arrays["projection"])


@dataclass(frozen=True, eq=False)
class ResidualModel:
    """Measures the part of an image's descriptors that `embedding` discards."""

    embedding: Embedding
    column_scales: Doubles  # (raw dimension,)
    basis: Doubles  # orthonormal columns that span the principal components

    @classmethod
    def fit(
        cls, embedding: Embedding, descriptors: Floats, specs: Sequence[DescriptorSpec]
    ) -> Self:
        """Estimate the column scales, which `embedding` does not store, from some `descriptors`."""
        rows = _centre_descriptors(embedding, descriptors)
        column_scales = _compute_column_scales(rows, embedding.mean.astype(np.float64), specs)
        basis = np.linalg.qr(embedding.projection / column_scales[:, None]).Q
        return cls(embedding, column_scales, basis.astype(np.float64))

    def measure_residuals(self, descriptors: Floats) -> Doubles:
        """Return each row's distance from the subspace. A typical row's whole norm is about 1."""
        squared_norms = np.empty(len(descriptors))
        for start in range(0, len(descriptors), _ROWS_PER_BATCH):
            span = slice(start, start + _ROWS_PER_BATCH)
            rows = _centre_descriptors(self.embedding, descriptors[span]) * self.column_scales
            squared_norms[span] = np.square(rows).sum(1) - np.square(rows @ self.basis).sum(1)
        return np.sqrt(squared_norms.clip(0))


def _centre_descriptors(embedding: Embedding, descriptors: Floats) -> Doubles:
    rows = _apply_signed_sqrt(descriptors, embedding.sqrt_counts) - embedding.mean
    return rows.astype(np.float64)


def restore_projections(vectors: Doubles) -> Doubles:
    """Undo the L2 normalisation of embedded `vectors`, and drop their constant coordinate."""
    return vectors[..., :-1] * (BIAS_COORDINATE / vectors[..., -1:])


def _apply_signed_sqrt(descriptors: Floats, sqrt_counts: Ints) -> Floats:
    """Apply sign(x) · √|x| to column `j` of `descriptors`, `sqrt_counts[j]` times."""
    values = np.abs(descriptors)
    for iteration in range(sqrt_counts.max()):
        np.sqrt(values, out=values, where=sqrt_counts > iteration)
    return np.copysign(values, descriptors, out=values)


def _compute_column_scales(
    centred_rows: Doubles, mean: Doubles, specs: Sequence[DescriptorSpec]
) -> Doubles:
    """Return factors that make each descriptor's standard deviation proportional to its weight.

    The total variance of the scaled rows is about 1.
    """
    dimension_counts = [spec.dimension_count for spec in specs]
    offsets = np.cumsum([0, *dimension_counts[:-1]])
    column_variances = np.einsum("ij,ij->j", centred_rows, centred_rows) / len(centred_rows)
    variances = np.add.reduceat(column_variances, offsets)
    min_variances = MIN_RELATIVE_STD**2 * np.maximum(np.add.reduceat(mean**2, offsets), 1)
    weights = np.array([spec.weight for spec in specs])
    scales = weights / np.linalg.norm(weights) / np.sqrt(variances + min_variances)
    return np.repeat(scales, dimension_counts)


def _compute_whitened_components(centred_rows: Doubles, exponent: float) -> Doubles:
    """Return principal components over variance ** `exponent`, as columns by falling variance."""
    from threadpoolctl import threadpool_limits  # imported late, because a search never fits

    # A small sample has a rank below COMPONENT_COUNT. The noise makes the remaining components a
    # random projection, which separates images that differ only outside the sample's span.
    noise = 1e-6 * np.random.default_rng(0).standard_normal(
        (centred_rows.shape[1], COMPONENT_COUNT)
    )
    with threadpool_limits(1):  # for a bitwise identical result on any number of cores
        covariance = centred_rows.T @ centred_rows / len(centred_rows) + noise @ noise.T
        variances, eigenvectors = np.linalg.eigh(covariance)
    components: Doubles = eigenvectors / (variances + MIN_VARIANCE) ** exponent
    return components[:, ::-1]
