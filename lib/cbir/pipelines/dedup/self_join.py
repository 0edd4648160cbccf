"""Join an index with itself, shuffled by cluster, to find connected components of copies."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints, bytes_to_matrix, iterate_runs, matrix_to_bytes
from cbir.executors.base import Counter, Dataset, Executor, Tables, concatenate_tables
from cbir.knn.routing import Router
from cbir.matching.grouping import (
    ImageSignatures,
    find_connected_components,
    link_copies,
    match_signatures,
)
from cbir.pipelines.batch.blocks import decode_thumbnails
from cbir.pipelines.batch.searchers import create_searcher
from cbir.pipelines.job import Job
from cbir.pipelines.operations import choose_partition_count, count_rows, join_keys, set_columns
from cbir.pipelines.snapshot_tables import VECTOR
from cbir.search.searcher import Searcher
from cbir.store import schema
from cbir.store.rows import RowReader, read_image_column
from cbir.store.snapshot import Snapshot

PROBE_COUNT = 4  # the clusters that an image is compared with, including its own
IMAGES_PER_TASK = 10_000
COMPONENT_MEMBER = pa.schema([("address", pa.int64()), ("component", pa.int64())])

_MIN_IMAGES_PER_TASK = 250
_ROWS_PER_BATCH = 2048
_STORED_FIELDS = list(map(schema.VECTOR_ROW.field, ("modified", "part", "row")))
_IMAGE = pa.schema(
    [
        ("address", pa.int64()),
        VECTOR,
        *_STORED_FIELDS,
        ("pixel_count", pa.int64()),
        ("row_group", pa.string()),
    ]
)
# An image on its way to a segment. It is a probe unless that file is the one that stores it.
_ROUTED_IMAGE = pa.schema(
    [*_IMAGE, ("thumbnail", pa.binary()), ("segment_index", pa.int32()), ("is_probe", pa.bool_())]
)
# Two addresses that may hold copies. An address paired with itself represents its file.
_PAIR = pa.schema([("first", pa.int64()), ("second", pa.int64())])


def choose_task_count(executor: Executor, snapshot: Snapshot) -> int:
    image_count = snapshot.manifest.image_count
    return choose_partition_count(executor, image_count, IMAGES_PER_TASK, _MIN_IMAGES_PER_TASK)


def find_components(job: Job, searcher: Searcher) -> Dataset:
    """Return `COMPONENT_MEMBER` for each image that passes the filters and may have a copy."""
    executor, snapshot, options = job.executor, searcher.snapshot, searcher.options
    task_count = choose_task_count(executor, snapshot)
    segment_groups = np.array_split(np.arange(len(snapshot.segments)), task_count)

    def map_segments(
        function: Callable[[Searcher, int], pa.Table], segment_indices: Ints
    ) -> Tables:
        return map(partial(function, create_searcher(snapshot, options)), segment_indices.tolist())

    with job.track_stage("nominate", "Comparing images", snapshot.manifest.image_count) as counter:
        identical = executor.map_items(
            segment_groups, partial(map_segments, _pair_identical), _PAIR, executor.parallelism
        )
        images = executor.map_items(segment_groups, partial(map_segments, _read_distinct), _IMAGE)
        # In the order of the images table, each of its row groups is read once.
        images = executor.repartition(
            images, "row_group", task_count, [("part", "ascending"), ("row", "ascending")]
        )
        images = executor.map_partitions(images, partial(_route_images, snapshot), _ROUTED_IMAGE)
        # The first of some linked images represents them, so it should be the least edited.
        images = executor.repartition(
            images,
            "segment_index",
            task_count,
            [
                ("segment_index", "ascending"),
                ("is_probe", "ascending"),
                ("pixel_count", "descending"),
                ("modified", "ascending"),
                ("address", "ascending"),
            ],
        )
        similar = executor.map_partitions(images, partial(_pair_similar, counter), _PAIR)
        pairs = executor.repartition(executor.concatenate([similar, identical]), None, 1)
        components = executor.map_partitions(
            pairs, partial(_connect_pairs, snapshot), COMPONENT_MEMBER
        )
        components = executor.materialize(components)
        count_rows(executor, components)  # so that the work is done within this stage
    return components


def read_signatures(reader: RowReader, addresses: Ints) -> ImageSignatures:
    return ImageSignatures(reader.read_vectors(addresses), reader.read_thumbnails(addresses))


def _find_first_identical(searcher: Searcher, segment_index: int) -> tuple[Ints, Ints]:
    """Return the addresses of a file that pass the filters, and for each the first with its hash.

    Equal bytes give equal vectors, and so one cluster: no shuffle is needed to find them.
    """
    row_indices = searcher.partition_loader.get_matching_rows(segment_index)
    hashes = searcher.row_reader.read_column(segment_index, "hash").take(row_indices)
    codes = hashes.dictionary_encode().indices.to_numpy()
    addresses = searcher.snapshot.segment_offsets[segment_index] + row_indices
    return addresses, addresses[np.unique(codes, return_index=True)[1][codes]]


def _pair_identical(searcher: Searcher, segment_index: int) -> pa.Table:
    addresses, first_addresses = _find_first_identical(searcher, segment_index)
    return pa.table([addresses, first_addresses], schema=_PAIR).filter(addresses != first_addresses)


def _read_distinct(searcher: Searcher, segment_index: int) -> pa.Table:
    addresses = np.unique(_find_first_identical(searcher, segment_index)[1])
    names = ["width", "height", *(field.name for field in _STORED_FIELDS)]
    rows = pa.table(searcher.row_reader.take_columns(addresses, *names), names)
    rows = set_columns(rows, row_group=rows["row"].to_numpy() // schema.IMAGE_ROW_GROUP_SIZE)
    return set_columns(
        rows,
        address=addresses,
        vector=matrix_to_bytes(searcher.row_reader.read_vectors(addresses)),
        pixel_count=rows["width"].to_numpy().astype(np.int64) * rows["height"].to_numpy(),
        row_group=join_keys(rows, ["part", "row_group"]),
    )


def _route_images(snapshot: Snapshot, tables: Tables) -> Tables:
    """Send each image, with its thumbnail, to every segment of its nearest clusters."""
    router = Router(snapshot.model.centroids, snapshot.cluster_sizes)
    for batch in (batch for table in tables for batch in table.to_batches(_ROWS_PER_BATCH)):
        thumbnails = read_image_column(
            snapshot.directory, batch["part"], batch["row"].to_numpy(), "thumbnail"
        )
        own_segments = snapshot.get_segment_indices(batch["address"].to_numpy())
        probes = router.find_nearest_clusters(bytes_to_matrix(batch["vector"]), PROBE_COUNT)
        routes = [
            (row_index, segment_index)
            for row_index, (own_segment, clusters) in enumerate(
                zip(own_segments.tolist(), probes, strict=True)
            )
            for segment_index in {own_segment}.union(
                *(snapshot.segment_indices_by_cluster[c] for c in clusters)
            )
        ]
        row_indices, segment_indices = np.transpose(routes)
        rows = set_columns(pa.table(batch), thumbnail=thumbnails).take(row_indices)
        yield set_columns(
            rows,
            segment_index=segment_indices,
            is_probe=segment_indices != own_segments[row_indices],
        )


def _pair_similar(counter: Counter, tables: Tables) -> Tables:
    """Link the images of each file, then match its probes with one image of each linked set."""
    runs = (
        table[start:stop]
        for table in tables
        for start, stop in iterate_runs(
            2 * table["segment_index"].to_numpy() + table["is_probe"].to_numpy()
        )
    )
    current_segment_index = None
    for (segment_index, is_probe), batches in groupby(runs, _get_run_key):
        if not is_probe:
            addresses, signatures = _parse_signatures(pa.concat_tables(batches))
            roots = link_copies(signatures)
            is_representative = np.arange(len(roots)) == np.bincount(roots).argmax()
            pairs = pa.table([addresses, addresses[roots]], schema=_PAIR)
            yield pairs.filter((addresses != addresses[roots]) | is_representative)
            counter.add(len(roots))
            roots = np.unique(roots)
            current_segment_index, addresses, signatures = (
                segment_index,
                addresses[roots],
                signatures[roots],
            )
        elif (
            segment_index == current_segment_index
        ):  # a filter may have excluded all its own images
            for probe_addresses, probe_signatures in map(_parse_signatures, batches):
                probe_indices, indices = match_signatures(probe_signatures, signatures)
                yield pa.table([probe_addresses[probe_indices], addresses[indices]], schema=_PAIR)


def _get_run_key(images: pa.Table) -> tuple[int, bool]:
    return images["segment_index"][0].as_py(), images["is_probe"][0].as_py()


def _parse_signatures(images: pa.Table) -> tuple[Ints, ImageSignatures]:
    vectors, thumbnails = bytes_to_matrix(images["vector"]), decode_thumbnails(images["thumbnail"])
    return images["address"].to_numpy(), ImageSignatures(vectors, thumbnails)


def _connect_pairs(snapshot: Snapshot, tables: Tables) -> Tables:
    """Runs in one task, which holds only addresses, and only of images that may have a copy."""
    pairs = concatenate_tables(tables, _PAIR)
    if not pairs:
        return
    first, second = pairs["first"].to_numpy(), pairs["second"].to_numpy()
    # Thousands of copies of one image get many centroids, and then probe only nearby ones. So the
    # representatives of each file's largest set are compared here.
    representatives = np.sort(first[first == second])
    roots = representatives[link_copies(read_signatures(RowReader(snapshot, 0), representatives))]
    first, second = np.append(first, representatives), np.append(second, roots)
    is_edge = first != second
    addresses, nodes = np.unique([first[is_edge], second[is_edge]], return_inverse=True)
    labels = find_connected_components(len(addresses), *nodes.reshape(2, -1))
    yield pa.table([addresses, addresses[labels]], schema=COMPONENT_MEMBER)
