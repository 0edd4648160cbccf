"""Write the keypoints table: all of it after training, or deltas for the new images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbir.arrays import iterate_runs, matrix_to_bytes
from cbir.executors.base import Dataset, Executor, Tables
from cbir.filesystem import Directory
from cbir.matching.keypoints import vocabulary
from cbir.matching.keypoints.codes import WORD_BIT_COUNT, Codes
from cbir.matching.keypoints.features import ImageKeypoints
from cbir.matching.keypoints.postings import POSTINGS_PER_IMAGE, Postings, list_terms
from cbir.pipelines.indexing import training
from cbir.pipelines.indexing.clustering import VectorTable
from cbir.pipelines.indexing.diff import ADDED, REPLACED, SnapshotDiff
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.job import Job
from cbir.pipelines.operations import choose_partition_count, set_columns
from cbir.pipelines.record_messages import RECORDS, decode_records_column, encode_by_task
from cbir.pipelines.snapshot_tables import map_image_column
from cbir.store import layout, parquet, posting_files, schema
from cbir.store.file_list import ListedFile, build_file_table, parse_file_table
from cbir.store.layout import Run
from cbir.store.model import Archive, write_keypoint_centroids
from cbir.store.segments import drop_deleted_rows

_IMAGE_ROW = pa.schema(
    [*map(schema.VECTOR_ROW.field, ("id", "part", "row")), ("cluster", pa.int32())]
)
_POSTING = np.dtype([("code", "<u8", 2), ("key", "<i8"), ("frame", "<u4"), ("cluster", "<i4")])
_POINT = pa.schema([("id", pa.int64()), ("vector", pa.binary())])
_IMAGES_PER_TASK = 10_000
_POINTS_PER_IMAGE = 8  # in the training sample, which so has many images


@dataclass(frozen=True)
class KeypointTable:
    files: list[ListedFile]  # both new and retained
    model_archive: Archive


def write_keypoints(
    job: Job, plan: IndexPlan, diff: SnapshotDiff, vectors: VectorTable
) -> KeypointTable:
    """Nothing is decoded, as the images table has each image's keypoints."""
    job.start_stage("keypoints", "Indexing keypoints")
    executor, run, base = job.executor, plan.run, plan.base
    # A key holds its image's cluster of the vectors table, so new clusters need new postings.
    if base and vectors.new_rows and base.keypoint_files and not base.parts_without_keypoints:
        rows = executor.select_columns(vectors.new_rows, _IMAGE_ROW.names)
        image_count = diff.state_counts[ADDED] + diff.state_counts[REPLACED]
        centroids, files = base.keypoint_centroids, base.keypoint_files
        archive = base.get_archive(base.manifest.keypoint_model_file_name or "")
    else:
        parts = filter(layout.has_keypoints, diff.part_counts)
        image_count, files = sum(diff.part_counts[part] for part in parts), []
        rows = _read_live_rows(executor, run.directory, vectors.files)
        centroids = _fit_centroids(executor, run.directory, rows, image_count)
        archive = write_keypoint_centroids(run, centroids)
    if image_count:
        files = _write_clusters(executor, run, rows, image_count, centroids, files)
    return KeypointTable(files, archive)


def _read_live_rows(executor: Executor, directory: Directory, files: list[ListedFile]) -> Dataset:
    def read_file(file: ListedFile) -> Tables:
        rows = parquet.read_table(directory, file.name, ["id", "part", "row"], file.row_count)
        yield drop_deleted_rows(file, set_columns(rows, cluster=np.full(len(rows), file.cluster)))

    task_count = choose_partition_count(executor, len(files), 1024, 64)
    return executor.map_items(files, read_file, _IMAGE_ROW, task_count)


def _map_terms(
    executor: Executor,
    directory: Directory,
    rows: Dataset,
    image_count: int,
    function: Callable[[pa.Table, Sequence[tuple[Any, Any]]], Tables],
    output_schema: pa.Schema,
) -> Dataset:
    """Call `function` on batches of `rows`, with the codes and frames to post for each."""

    def convert_batch(batch: pa.Table, records: pa.Array) -> Tables:
        images = map(ImageKeypoints.from_bytes, records.to_pylist())
        return function(batch, [list_terms(image, POSTINGS_PER_IMAGE) for image in images])

    task_count = choose_partition_count(executor, image_count, _IMAGES_PER_TASK, 1000)
    return map_image_column(
        executor, directory, rows, task_count, "keypoints", convert_batch, output_schema
    )


def _fit_centroids(
    executor: Executor, directory: Directory, rows: Dataset, image_count: int
) -> Codes:
    def sample_points(_: pa.Table, terms: Sequence[tuple[Any, Any]]) -> Tables:
        step = -(-POSTINGS_PER_IMAGE // points_per_image)
        points = vocabulary.unpack_points(np.concatenate([codes[::-step] for codes, _ in terms]))
        yield pa.table([np.zeros(len(points), np.int64), matrix_to_bytes(points)], schema=_POINT)

    if not image_count:
        return np.empty((0, 2), np.uint64)
    cluster_count = vocabulary.choose_cluster_count(image_count * POSTINGS_PER_IMAGE)
    point_count = max(training.POINTS_PER_CENTROID * cluster_count, training.SAMPLE_SIZE)
    sample_size = min(point_count // _POINTS_PER_IMAGE, image_count)
    points_per_image = point_count // sample_size
    sample = training.sample_rows(executor, rows, image_count, sample_size)
    points = _map_terms(executor, directory, sample, sample_size, sample_points, _POINT)
    return vocabulary.pack_centroids(
        training.fit_centroids(executor, points, point_count, WORD_BIT_COUNT, cluster_count)
    )


def _write_clusters(
    executor: Executor,
    run: Run,
    rows: Dataset,
    image_count: int,
    centroids: Codes,
    stored_files: list[ListedFile],
) -> list[ListedFile]:
    """Shuffle the postings of `rows` to their clusters, and return the files of the new table."""
    task_count = min(
        choose_partition_count(executor, image_count, _IMAGES_PER_TASK, 1000), len(centroids)
    )
    handle = executor.broadcast((centroids, stored_files))

    def send_postings(batch: pa.Table, terms: Sequence[tuple[Any, Any]]) -> Tables:
        codes, frames = map(np.concatenate, zip(*terms, strict=True))
        keys = posting_files.compute_keys(batch["cluster"].to_numpy(), batch["id"].to_numpy())
        postings = np.empty(len(codes), _POSTING)
        postings["code"], postings["frame"] = codes, frames
        postings["key"] = keys.repeat([len(image_codes) for image_codes, _ in terms])
        postings["cluster"] = vocabulary.find_nearest_centroids(codes, handle.value[0], 1)[:, 0]
        yield encode_by_task(postings, postings["cluster"] % task_count)

    def write_files(messages: pa.Table) -> Tables:
        postings = decode_records_column(messages["records"], _POSTING)
        # An image's postings arrive together, so this order does not depend on the tasks.
        postings = postings.take(np.lexsort((postings["key"], postings["cluster"])))
        for start, stop in iterate_runs(postings["cluster"]):
            cluster = int(postings["cluster"][start])
            files = [file for file in handle.value[1] if file.cluster == cluster]
            yield build_file_table(_append_postings(run, cluster, files, postings[start:stop]))

    messages = _map_terms(executor, run.directory, rows, image_count, send_postings, RECORDS)
    written = executor.cogroup([messages], "task", task_count, write_files, schema.FILE_LIST)
    files = parse_file_table(executor.collect(written))
    written_clusters = {file.cluster for file in files}
    return [*files, *(file for file in stored_files if file.cluster not in written_clusters)]


def _append_postings(
    run: Run, cluster: int, files: list[ListedFile], postings: NDArray[Any]
) -> list[ListedFile]:
    """Return the files of `cluster` with `postings` added. Its first postings train its words."""
    codes = postings["code"].copy()
    words = (
        posting_files.read_words(run.directory, files[0])
        if files
        else vocabulary.train_words(codes)
    )
    word_indices = vocabulary.find_nearest_centroids(codes, words, 1)[:, 0]
    parts = [
        Postings.group_by_word(len(words), word_indices, codes, postings["frame"], postings["key"])
    ]
    retained_count = len(files) - posting_files.count_files_to_merge(files, len(postings))
    if merged_files := files[retained_count:]:
        parts.insert(0, posting_files.read_cluster(run.directory, merged_files)[1])
    new_file = posting_files.write_postings(run, cluster, words, Postings.merge_parts(parts))
    return [*files[:retained_count], new_file]
