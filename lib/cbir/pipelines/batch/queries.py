"""Open a job's queries, describe them, and route each to the clusters that it probes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import pyarrow as pa

from cbir.arrays import bytes_to_matrix
from cbir.errors import CbirError, UsageError
from cbir.executors.base import Counter, Dataset, Executor, Tables, pad_columns
from cbir.filesystem import Directory, open_directory
from cbir.filesystem.locations import Location
from cbir.images.decode import DecodedImage
from cbir.pipelines.batch.blocks import RECORD, ROUTED, encode_blocks, route_queries
from cbir.pipelines.batch.routed import SKIPPED_QUERY, RoutedQueries, compute_routes
from cbir.pipelines.batch.searchers import create_searcher, precount_matching_rows
from cbir.pipelines.containers import distribute_splits, iterate_query_records
from cbir.pipelines.decoding import choose_task_count, decode_records
from cbir.pipelines.inputs import ImageSource, VectorSource
from cbir.pipelines.job import Job
from cbir.pipelines.listing import REJECTED_STATUSES, Listing
from cbir.pipelines.model_sharing import share_model
from cbir.pipelines.operations import filter_by_value, map_tables, take_first_by_key
from cbir.search.queries import create_vector_queries, describe_queries
from cbir.search.searcher import Searcher
from cbir.sources.records import ImageRecord
from cbir.store.snapshot import Snapshot

_IMAGES_PER_BATCH = 1024


def open_query_images(
    snapshot: Snapshot, location: Location, output_directory: Directory, reads_containers: bool
) -> ImageSource:
    _ = snapshot.extractor  # raises for an index of vectors
    excluded_locations = [output_directory.location, snapshot.directory.location]
    source = ImageSource.open(
        open_directory(location).location, excluded_locations, reads_containers
    )
    if not source.may_have_images():
        hint = source.format_container_hint()
        raise CbirError(f"{source.name} has no images{hint}; give a directory of query images")
    return source


def open_query_vectors(searcher: Searcher, location: Location) -> VectorSource:
    source = VectorSource.open(open_directory(location).location)
    try:
        if source.dimension_count:
            create_vector_queries(searcher, [[0.0] * source.dimension_count])
    except UsageError as error:
        raise UsageError(str(error).replace("`matrix`", source.name)) from None
    return source


def route_vector_source(job: Job, searcher: Searcher, source: VectorSource) -> RoutedQueries:
    job.start_stage("route", "Reading queries")
    executor = job.executor
    rows = source.read_vectors(executor, with_metadata=False)
    routed = route_vectors(executor, searcher, rows, source.table.count_rows())
    routed.reject_repeated_ids(executor, source.name)
    return routed


def route_image_source(
    job: Job,
    searcher: Searcher,
    source: ImageSource,
    listing: Listing,
    with_thumbnails: bool = False,
) -> RoutedQueries:
    executor, file_count = job.executor, listing.known_image_count
    with job.track_stage("describe", "Describing queries", file_count) as counter:
        files = distribute_query_files(executor, source, listing)
        routed = route_images(
            executor, searcher, files, source.directory, file_count, counter, with_thumbnails
        )
    return replace(routed, skipped=list_skipped_queries(executor, listing, routed.skipped))


def distribute_query_files(executor: Executor, source: ImageSource, listing: Listing) -> Dataset:
    """Return rows for `iterate_query_records`, in partitions sized for decoding."""
    files = filter_by_value(executor, listing.rows, "status", "image")
    task_count = choose_task_count(executor, listing.counts["image"], listing.image_byte_count)
    files = executor.select_columns(files, ["path", "file_size"])
    files = executor.repartition(files, "path", task_count, [("path", "ascending")])
    if not listing.containers:
        return files
    splits = distribute_splits(executor, source.directory, listing.containers)
    row_schema = pa.schema([*files.schema, *splits.schema])
    pad = partial(pad_columns, schema=row_schema)
    return executor.concatenate(
        [map_tables(executor, rows, pad, row_schema) for rows in (splits, files)]
    )


def list_skipped_queries(executor: Executor, listing: Listing, failures: pa.Table) -> pa.Table:
    """Return the decoding `failures`, and the files that `listing` rejected."""
    if listing.rejected_count:
        rejected = filter_by_value(executor, listing.rows, "status", *REJECTED_STATUSES)
        rejected = executor.select_columns(rejected, SKIPPED_QUERY.names)
        failures = pa.concat_tables([failures, executor.collect(rejected)])
    failures = failures.sort_by([("path", "ascending"), ("reason", "ascending")])
    return take_first_by_key(failures, failures["path"])  # each split reports a damaged container


def route_vectors(
    executor: Executor, searcher: Searcher, rows: Dataset, query_count: int | None = None
) -> RoutedQueries:
    """Route `rows` of `path`, which names the query, and `vector` as bytes."""
    snapshot, options = searcher.snapshot, searcher.options
    matching_counts = precount_matching_rows(executor, searcher, query_count)

    def route_partition(tables: Tables) -> Tables:
        searcher = create_searcher(snapshot, options, matching_counts)
        for table in tables:
            queries = create_vector_queries(searcher, bytes_to_matrix(table["vector"]))
            yield from route_queries(searcher, pa.table({"name": table["path"]}), queries)

    routed = executor.map_partitions(
        rows, lambda tables: encode_blocks(route_partition(tables)), ROUTED
    )
    return RoutedQueries.compute(executor, routed)


def route_images(
    executor: Executor,
    searcher: Searcher,
    files: Dataset,
    directory: Directory,
    query_count: int | None = None,
    counter: Counter | None = None,
    with_thumbnails: bool = False,
) -> RoutedQueries:
    """Describe and route `files`: `path` or `content`, and `name` if that is not the path."""
    snapshot, options = searcher.snapshot, searcher.options
    matching_counts = precount_matching_rows(executor, searcher, query_count)

    def iterate_images(
        decoded: Iterable[tuple[ImageRecord, DecodedImage | None]], records: list[ImageRecord]
    ) -> Iterator[DecodedImage]:
        for record, image in decoded:
            record.name = record.name or record.path
            record.thumbnail = record.thumbnail if with_thumbnails else None
            records.append(record)
            if image:
                yield image

    def route_records(tables: Tables, failures: list[pa.Table]) -> Tables:
        searcher = create_searcher(snapshot, options, matching_counts)
        size = extractor.decode_size
        decoded = decode_records(directory, iterate_query_records(directory, tables), size)
        for first in decoded:  # `batched` would hold the pixels of a whole batch
            batch, records = (
                chain([first], islice(decoded, _IMAGES_PER_BATCH - 1)),
                list[ImageRecord](),
            )
            queries = describe_queries(searcher, extractor, iterate_images(batch, records))
            rows = pa.Table.from_pylist([record.to_dict() for record in records], RECORD)
            yield from route_queries(searcher, rows.filter(rows["reason"].is_null()), queries)
            failures.append(pad_columns(rows.filter(rows["reason"].is_valid()), ROUTED))
            if counter:
                counter.add(len(records))

    with share_model(executor, snapshot.extractor) as extractor:
        return compute_routes(executor, files, route_records)
