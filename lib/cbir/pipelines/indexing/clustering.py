"""Assign rows to clusters: all of them after training, or only the new ones in an update."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, bytes_to_matrix, lists_to_matrix, matrix_to_bytes
from cbir.executors.base import Dataset, Executor, Tables
from cbir.features.embedding import Embedding
from cbir.filesystem import Directory
from cbir.knn.routing import Router
from cbir.pipelines.indexing import training
from cbir.pipelines.indexing.deltas import update_vector_files
from cbir.pipelines.indexing.diff import ADDED, LIVE_STATES, REPLACED, SnapshotDiff
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.indexing.vector_files import SEGMENT, write_vector_files
from cbir.pipelines.job import Job
from cbir.pipelines.operations import choose_partition_count, map_tables, set_columns
from cbir.pipelines.snapshot_tables import VECTOR, map_image_column
from cbir.store.file_list import ListedFile
from cbir.store.model import Archive, Model, write_covariance
from cbir.store.snapshot import Snapshot

_DESCRIPTORS_PER_TASK = 25_000


@dataclass(frozen=True)
class VectorTable:
    files: list[ListedFile]  # both new and retained
    model: Model
    model_archive: Archive
    covariance_archive: Archive
    sample: Floats | None = None  # of the vectors, if `model` is new
    new_rows: Dataset | None = None  # the added and replaced rows, if the others keep their files


def retrain_clusters(job: Job, plan: IndexPlan, diff: SnapshotDiff) -> VectorTable:
    """Fit a new model and write every cluster. Nothing is decoded, as descriptors are stored."""
    executor, run, row_count = job.executor, plan.run, diff.live_count
    rows = diff.select_rows(executor, *LIVE_STATES)
    sampled_rows = training.sample_rows(executor, diff.rows, row_count, training.SAMPLE_SIZE)
    embedding = None
    if plan.extractor:
        is_fitted = plan.settings.has_fitted_embedding
        job.start_stage("embed", "Fitting the embedding" if is_fitted else "Reading descriptors")
        sampled_rows = _attach_vectors(executor, sampled_rows, row_count, run.directory, None)
        sample = training.collect_vectors(executor, sampled_rows)
        if is_fitted:
            with executor.preload_kmeans():
                embedding = Embedding.fit(sample, plan.extractor.descriptor_specs)
                sample = embedding.embed_descriptors(sample)
        rows = executor.materialize(
            _attach_vectors(executor, rows, row_count, run.directory, embedding)
        )
    job.start_stage("cluster", "Clustering")
    if not plan.extractor:
        sample = training.collect_vectors(executor, sampled_rows)
    dimension_count = sample.shape[1]
    points = rows if plan.extractor else diff.rows  # materialized, so Spark samples it in the JVM
    centroids = training.fit_centroids(
        executor, points, row_count, dimension_count, plan.settings.cluster_count
    )
    model = Model(embedding, centroids)
    archives = model.write(run), write_covariance(run, training.compute_covariance(sample))
    rows = _assign_clusters(executor, rows, centroids)
    rows = map_tables(executor, rows, _assign_first_segment, rows.schema.append(SEGMENT))
    files = write_vector_files(job, run, rows, row_count, dimension_count, None)
    return VectorTable(files, model, *archives, sample)


def update_clusters(job: Job, plan: IndexPlan, base: Snapshot, diff: SnapshotDiff) -> VectorTable:
    """Assign the new rows with the model of `base`, and apply `diff` to its files."""
    job.start_stage("cluster")
    executor, manifest = job.executor, base.manifest
    new_rows = diff.select_rows(executor, ADDED, REPLACED)
    if base.has_images:
        new_count = diff.state_counts[ADDED] + diff.state_counts[REPLACED]
        new_rows = _attach_vectors(
            executor, new_rows, new_count, base.directory, base.model.embedding
        )
    new_rows = executor.materialize(_assign_clusters(executor, new_rows, base.model.centroids))
    files = update_vector_files(job, plan, base, diff, new_rows)
    if manifest.format_version == 1:  # whose model file includes the covariance
        archives = base.model.write(plan.run), write_covariance(plan.run, base.covariance)
        return VectorTable(files, base.model, *archives)
    names = manifest.model_file_name, manifest.covariance_file_name
    model_archive, covariance_archive = map(base.get_archive, names)
    return VectorTable(files, base.model, model_archive, covariance_archive, new_rows=new_rows)


def _assign_first_segment(rows: pa.Table) -> pa.Table:
    return set_columns(rows, segment=np.zeros(len(rows), np.int32))


def _attach_vectors(
    executor: Executor,
    rows: Dataset,
    row_count: int,
    directory: Directory,
    embedding: Embedding | None,
) -> Dataset:
    """Add each image's stored descriptors as `vector`, embedded unless `embedding` is None."""

    def attach_batch(batch: pa.Table, descriptors: pa.Array) -> Tables:
        vectors = lists_to_matrix(descriptors)
        vectors = embedding.embed_descriptors(vectors) if embedding else vectors
        yield batch.append_column(VECTOR, matrix_to_bytes(vectors))

    task_count = choose_partition_count(executor, row_count, _DESCRIPTORS_PER_TASK)
    output_schema = rows.schema.append(VECTOR)
    return map_image_column(
        executor, directory, rows, task_count, "descriptors", attach_batch, output_schema
    )


def _assign_clusters(executor: Executor, rows: Dataset, centroids: Floats) -> Dataset:
    handle = executor.broadcast(centroids)

    def assign_partition(tables: Tables) -> Tables:
        router = Router(handle.value, np.ones(len(handle.value), np.int64))
        for table in tables:
            clusters = router.find_nearest_clusters(bytes_to_matrix(table["vector"]), 1)
            yield set_columns(table, cluster=clusters[:, 0])

    return executor.map_partitions(rows, assign_partition, rows.schema)
