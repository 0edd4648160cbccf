"""The flow of `cbir batch --match`: list, extract keypoints, route, scan, verify, publish."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from cbir.config import SearchOptions
from cbir.errors import UsageError
from cbir.filesystem import open_directory
from cbir.filesystem.locations import Location
from cbir.filesystem.output import JobOutput
from cbir.matching.keypoints.features import ImageKeypoints
from cbir.pipelines.batch.pipeline import STAGED_FILE, BatchSummary
from cbir.pipelines.batch.queries import open_query_images
from cbir.pipelines.batch.routed import require_queries
from cbir.pipelines.job import Job
from cbir.pipelines.listing import list_images
from cbir.pipelines.match.blocks import extract_query_blocks
from cbir.pipelines.match.shuffle import create_matcher, match_blocks
from cbir.search.columns import parse_columns
from cbir.search.matcher import MATCH, Matcher
from cbir.store.snapshot import Snapshot


def run_batch_match(
    job: Job,
    snapshot: Snapshot,
    queries: Location,
    output_location: Location,
    options: SearchOptions,
    *,
    reads_containers: bool = False,
    column_names: str | Sequence[str] | None = None,
) -> BatchSummary:
    """Of `options`, only `k` and `where` apply."""
    matcher = create_matcher(snapshot, options.k, options.where)
    columns = parse_columns(column_names, snapshot.manifest, MATCH.names)
    output = JobOutput(open_directory(output_location), "hits")
    output.check_directory()
    source = open_query_images(snapshot, queries, output.directory, reads_containers)
    with job.open_executor(), output.clean_up_staged_files():
        listing = list_images(job, source)
        blocks = extract_query_blocks(job, source, listing)
        require_queries(blocks.query_count, blocks.skipped, source.name, "query")
        with job.track_stage("match", "Matching", blocks.query_count) as counter:

            def write_matches(
                matcher: Matcher, rows: pa.Table, images: list[ImageKeypoints], votes: NDArray[Any]
            ) -> pa.Table:
                results = matcher.verify_block(images, votes)
                table = matcher.build_match_table(rows["path"].to_pylist(), results, columns)
                counter.add(len(rows))
                match_count = len(table) - table["path"].null_count
                return pa.table([[output.stage_table(table)], [match_count]], schema=STAGED_FILE)

            files = job.executor.collect(
                match_blocks(job.executor, matcher, blocks, write_matches, STAGED_FILE)
            )
        job.start_stage("publish")
        output.publish_results(files["name"].to_pylist(), blocks.skipped)
    return BatchSummary(
        queries=blocks.query_count,
        hits=sum(files["row_count"].to_pylist()),
        skipped=blocks.skipped,
        ignored=listing.counts["ignored"],
        ignored_containers=listing.ignored_container_count,
        **job.summarize_stages(),
    )


def reject_search_settings(names: set[str], prefix: str) -> None:
    """`names` are the flags or keywords that were given together with `match`."""
    if unused := sorted(names & {"vectors", "text", *SearchOptions().to_dict()} - {"k", "where"}):
        raise UsageError(f"{prefix}{unused[0]} does not apply to {prefix}match; drop one of them")
