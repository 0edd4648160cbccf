"""`cbir batch`."""

from functools import partial
from typing import Annotated

from typer import Argument, Context, Option

from cbir.cli import options
from cbir.cli.jobs import open_job, print_ignored, print_skipped
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_message, print_record
from cbir.formatting import format_count


@options.add_flags(options.declare_search_flags, options.declare_executor_flags)
def search_batch(
    context: Context,
    index_location: options.IndexLocation,
    queries: Annotated[
        str,
        Argument(
            metavar="QUERIES",
            help="A directory or container of images, or a CSV or Parquet list of paths.",
        ),
    ],
    output_location: options.OutputLocation,
    vectors: Annotated[
        bool, Option("--vectors", help="QUERIES is Parquet with columns id and vector.")
    ] = False,
    match: Annotated[
        bool, Option("--match", help="Write the rows of `cbir match`: verified copies only.")
    ] = False,
    text: Annotated[
        bool, Option("--text", help="QUERIES is CSV or Parquet with a column text.")
    ] = False,
    containers: options.ReadsContainers = False,
    k: options.HitCount = None,
    columns: options.Columns = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Search for many queries, and write their hits as Parquet."""
    config = load_config(config_file)
    search_options = apply_flags(config.search, context)
    from cbir.cli.display import format_duration
    from cbir.filesystem import open_directory
    from cbir.pipelines.batch.pipeline import choose_query_kind, run_batch
    from cbir.pipelines.match.pipeline import reject_search_settings, run_batch_match
    from cbir.store.snapshot import Snapshot

    if match:
        explicit_flags = {
            name
            for name, value in context.params.items()
            if value is not None and value is not False
        }
        reject_search_settings(explicit_flags, "--")
    query_kind = choose_query_kind("--", vectors=vectors, text=text, containers=containers)
    run_job = run_batch_match if match else partial(run_batch, query_kind=query_kind)
    with open_job(config, context) as job:
        snapshot = Snapshot.open(open_directory(decode_argument(index_location)), snapshot_number)
        summary = run_job(
            job,
            snapshot,
            decode_argument(queries),
            decode_argument(output_location),
            search_options,
            reads_containers=containers,
            column_names=list(map(decode_argument, columns or ())),
        )
    print_skipped(summary.skipped, output_location, "query", "queries")
    print_ignored(summary.ignored, summary.ignored_containers)
    query_count = format_count(summary.queries, "query", "queries")
    print_message(
        f"Answered {query_count} into {output_location}, in {format_duration(summary.seconds)}."
    )
    print_record(summary.to_dict(), output_format)
