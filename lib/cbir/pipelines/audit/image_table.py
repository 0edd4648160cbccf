"""The step that reads the images table: it adds the blur score, and completes the outlier score."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, lists_to_matrix
from cbir.executors.base import Dataset, Executor, Handle, Tables
from cbir.features.embedding import ResidualModel
from cbir.pipelines.audit.blur import score_blur
from cbir.pipelines.audit.scoring import convert_scores
from cbir.pipelines.operations import choose_partition_count, set_columns
from cbir.pipelines.snapshot_tables import map_image_column
from cbir.ranking.outliers import add_residuals
from cbir.store import parquet
from cbir.store.rows import read_image_column
from cbir.store.schema import IMAGE_ROW_GROUP_SIZE
from cbir.store.snapshot import Snapshot

_SAMPLED_ROW_GROUP_COUNT = 48
_READER_THREAD_COUNT = 8
_MAX_ROWS_PER_TASK = 50_000
_MIN_ROWS_PER_TASK = 250


def fit_residual_model(snapshot: Snapshot) -> ResidualModel | None:
    """Fit to evenly spaced row groups of the images table, which must not be empty.

    Return None if the vectors are the whole descriptors.
    """
    if not snapshot.model.embedding:
        return None
    row_groups = [
        (file.name, group_index)
        for file in snapshot.get_table_files("images")
        for group_index in range(-(-file.row_count // IMAGE_ROW_GROUP_SIZE))
    ]

    def read_descriptors(row_group: tuple[str, int]) -> Floats:
        name, index = row_group
        table = parquet.read_table(snapshot.directory, name, ["descriptors"], row_groups=[index])
        return lists_to_matrix(table[0])

    step = -(-len(row_groups) // _SAMPLED_ROW_GROUP_COUNT)
    with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
        sample = np.concatenate(list(pool.map(read_descriptors, row_groups[::step])))
    return ResidualModel.fit(snapshot.model.embedding, sample, snapshot.extractor.descriptor_specs)


def add_image_scores(
    executor: Executor,
    snapshot: Snapshot,
    rows: Dataset,
    row_count: int,
    residual_model: Handle[ResidualModel | None],
) -> Dataset:
    """`rows` is a dataset of `SCORED`."""
    directory, source = snapshot.directory, snapshot.source

    def score_batch(batch: pa.Table, descriptors: pa.Array) -> Tables:
        outlier_scores = batch["outlier_score"].to_numpy()
        if residual_model.value:
            residuals = residual_model.value.measure_residuals(lists_to_matrix(descriptors))
            outlier_scores = add_residuals(outlier_scores, residuals)
        parts, row_indices = batch["part"].combine_chunks(), batch["row"].to_numpy()
        sharpness = read_image_column(directory, parts, row_indices, "sharpness")
        yield set_columns(
            batch,
            outlier_score=convert_scores(outlier_scores),
            blur_score=convert_scores(score_blur(source, batch, sharpness)),
        )

    task_count = choose_partition_count(executor, row_count, _MAX_ROWS_PER_TASK, _MIN_ROWS_PER_TASK)
    return map_image_column(
        executor, directory, rows, task_count, "descriptors", score_batch, rows.schema
    )
