"""Fit the embedding and the centroids."""

from math import sqrt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Doubles, Floats, bytes_to_matrix, lists_to_matrix, matrix_to_lists
from cbir.executors.base import Dataset, Executor, Tables
from cbir.pipelines.operations import count_rows

SAMPLE_SIZE = 10_000  # rows that the driver holds, to fit the embedding
POINTS_PER_CENTROID = 40

_PRODUCTS_PER_TASK = 200_000_000  # in one iteration of K-Means
_MAX_KMEANS_TASK_COUNT = 64
_POINT = pa.schema([("vector", pa.list_(pa.float32()))])


def sample_rows(executor: Executor, rows: Dataset, row_count: int, sample_size: int) -> Dataset:
    """Keep about `sample_size` of the `row_count` rows that have an `id`, chosen by that alone."""
    return executor.filter_less_than(rows, "id", get_id_limit(row_count, sample_size))


def get_id_limit(row_count: int, sample_size: int) -> int:
    return min(2**63 * sample_size // row_count, 2**63 - 1)


def collect_vectors(executor: Executor, rows: Dataset) -> Floats:
    """Return the vectors in the order of `id`, so that any prefix is a random sample too."""
    table = executor.collect(executor.select_columns(rows, ["id", "path", "vector"]))
    order = pc.sort_indices(table, [("id", "ascending"), ("path", "ascending")])
    return bytes_to_matrix(table["vector"].take(order))  # type: ignore[no-any-return]


def compute_covariance(vectors: Floats) -> Doubles:
    centred = vectors - vectors.mean(axis=0, dtype=np.float64)
    return np.asarray(centred.T @ centred / max(len(vectors) - 1, 1))


def fit_centroids(
    executor: Executor,
    rows: Dataset,
    row_count: int,
    dimension_count: int,
    cluster_count: int | None,
) -> Floats:
    """Return `cluster_count` centroids, √N by default, or one per distinct vector if fewer."""
    cluster_count = cluster_count or round(sqrt(row_count))
    sample_size = min(max(POINTS_PER_CENTROID * cluster_count, SAMPLE_SIZE), row_count)
    # The centroids depend on the partitioning, so that depends only on the data.
    product_count = sample_size * cluster_count * dimension_count
    task_count = min(-(-product_count // _PRODUCTS_PER_TASK), _MAX_KMEANS_TASK_COUNT)
    sample = executor.select_columns(
        sample_rows(executor, rows, row_count, sample_size), ["vector"]
    )
    points = executor.materialize(
        executor.cogroup([sample], "vector", task_count, _list_distinct, _POINT)
    )
    cluster_count = min(cluster_count, count_rows(executor, points))
    if cluster_count == 1:
        vectors = lists_to_matrix(executor.collect(points)["vector"])
        return np.asarray(vectors.mean(axis=0, dtype=np.float64, keepdims=True), np.float32)
    return executor.fit_kmeans(points, cluster_count)


def _list_distinct(rows: pa.Table) -> Tables:
    """MLlib's block solver fails if it draws one point twice among its initial centroids."""
    yield pa.table({"vector": matrix_to_lists(bytes_to_matrix(pc.unique(rows["vector"]).sort()))})
