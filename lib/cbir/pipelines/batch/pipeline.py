"""The flow of `cbir batch`: list, describe, route, scan, rank, publish."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from cbir.config import SearchOptions
from cbir.errors import UsageError
from cbir.filesystem import open_directory
from cbir.filesystem.locations import Location
from cbir.filesystem.output import JobOutput
from cbir.pipelines.batch.knn import search_routed
from cbir.pipelines.batch.queries import (
    open_query_images,
    open_query_vectors,
    route_image_source,
    route_vector_source,
)
from cbir.pipelines.batch.routed import RoutedQueries, require_queries
from cbir.pipelines.batch.searchers import create_searcher
from cbir.pipelines.batch.texts import route_text_source
from cbir.pipelines.inputs import ImageSource, TableSource, VectorSource, open_text_table
from cbir.pipelines.job import Job, JobSummary
from cbir.pipelines.listing import list_images
from cbir.search.columns import Column, create_column_fields, parse_columns
from cbir.search.hits import Hits
from cbir.search.searcher import HIT, Searcher, TextSearchOptions
from cbir.store.snapshot import Snapshot

STAGED_FILE = pa.schema([("name", pa.string()), ("row_count", pa.int64())])

type QueryKind = Literal["images", "vectors", "text"]


@dataclass(frozen=True)
class BatchSummary(JobSummary):
    queries: int
    hits: int
    skipped: pa.Table  # the path and reason of each query that could not be read
    ignored: int
    ignored_containers: int = 0  # those among `ignored` that `containers` would read

    def to_dict(self) -> dict[str, Any]:
        return (
            {
                "queries": self.queries,
                "hits": self.hits,
                "skipped": len(self.skipped),
                "ignored": self.ignored,
            }
            | super().to_dict()
            | {"ignored_containers": self.ignored_containers}
        )


def choose_query_kind(prefix: str, *, vectors: bool, text: bool, containers: bool) -> QueryKind:
    """The keywords are those of `cbir.batch`. `prefix` precedes their names in a message."""
    if text and (vectors or containers):
        other = "vectors" if vectors else "containers"
        raise UsageError(f"{prefix}{other} does not apply to {prefix}text; drop one of them")
    return "text" if text else "vectors" if vectors else "images"


def run_batch(
    job: Job,
    snapshot: Snapshot,
    queries: Location,
    output_location: Location,
    options: SearchOptions,
    *,
    query_kind: QueryKind,
    reads_containers: bool = False,
    column_names: str | Sequence[str] | None = None,
) -> BatchSummary:
    if query_kind == "text":
        options = TextSearchOptions(**options.to_dict())
    searcher = create_searcher(snapshot, options)
    columns = parse_columns(column_names, snapshot.manifest, HIT.names)
    output = JobOutput(open_directory(output_location), "hits")
    output.check_directory()
    source: ImageSource | VectorSource | TableSource
    if query_kind == "text":
        source = open_text_table(open_directory(queries).location)
    elif query_kind == "vectors":
        source = open_query_vectors(searcher, queries)
    else:
        source = open_query_images(snapshot, queries, output.directory, reads_containers)
    listing = None
    with job.open_executor(), output.clean_up_staged_files():
        if isinstance(source, VectorSource):
            routed = route_vector_source(job, searcher, source)
        elif isinstance(source, ImageSource):
            listing = list_images(job, source)
            routed = route_image_source(job, searcher, source, listing)
        else:
            routed = route_text_source(job, searcher, source)
        require_queries(routed.query_count, routed.skipped, source.name, "query")
        staged_files = _search_queries(job, searcher, routed, output, columns)
        job.start_stage("publish")
        no_hits = pa.schema([*HIT, *create_column_fields(columns)]).empty_table()
        names = staged_files["name"].to_pylist() or [output.stage_table(no_hits)]
        output.publish_results(names, routed.skipped)
    return BatchSummary(
        queries=routed.query_count,
        hits=sum(staged_files["row_count"].to_pylist()),
        skipped=routed.skipped,
        ignored=listing.counts["ignored"] if listing else 0,
        ignored_containers=listing.ignored_container_count if listing else 0,
        **job.summarize_stages(),
    )


def _search_queries(
    job: Job, searcher: Searcher, routed: RoutedQueries, output: JobOutput, columns: list[Column]
) -> pa.Table:
    """Return `STAGED_FILE` rows. The task that ranks a query also writes its hits."""

    def write_hits(searcher: Searcher, hits: Hits, block: pa.Table) -> pa.Table:
        name = output.stage_table(build_hit_table(searcher, hits, block, columns))
        return pa.table([[name], [len(hits.ranks)]], schema=STAGED_FILE)

    executor = job.executor
    with job.track_stage("search", "Searching", routed.query_count) as counter:
        files, handle = search_routed(executor, searcher, routed, write_hits, STAGED_FILE, counter)
        staged_files = executor.collect(files)
    handle.destroy()
    return staged_files


def build_hit_table(
    searcher: Searcher, hits: Hits, block: pa.Table, columns: Sequence[Column] = ()
) -> pa.Table:
    """Return `HIT` rows, naming each query by its `name` in `block`."""
    return searcher.build_hit_table(hits, block["name"].combine_chunks(), columns)
