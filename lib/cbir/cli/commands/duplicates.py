"""`cbir duplicates`."""

from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from cbir.cli import options
from cbir.cli.jobs import open_job, print_ignored, print_skipped
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_message, print_record
from cbir.cli.pages import check_page_location, write_page
from cbir.formatting import format_count

if TYPE_CHECKING:
    from cbir.pipelines.dedup.pipeline import DuplicatesSummary


@options.add_flags(options.declare_executor_flags)
def find_duplicates(
    context: Context,
    index_location: options.IndexLocation,
    output_location: options.OutputLocation,
    against: Annotated[
        str | None,
        Option(
            metavar="OTHER",
            help="List the images of this directory, container or list that the index holds.",
        ),
    ] = None,
    edited: Annotated[
        bool, Option("--edited", help="Also list edited versions; the index needs --keypoints.")
    ] = False,
    containers: options.ReadsContainers = False,
    where: options.Where = None,
    html: options.HtmlFile = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Find copies, and write their groups as Parquet. No image is deleted or moved."""
    config = load_config(config_file)
    conditions = apply_flags(config.search, context).where
    index_location, output_location = map(decode_argument, (index_location, output_location))
    other = None if against is None else decode_argument(against)
    from cbir.cli.display import format_duration
    from cbir.filesystem import open_directory
    from cbir.pipelines.dedup.pipeline import run_dedup
    from cbir.store.snapshot import Snapshot

    with open_job(config, context) as job:
        if html is not None:
            check_page_location(decode_argument(html), output_location)
        snapshot = Snapshot.open(open_directory(index_location), snapshot_number)
        summary = run_dedup(
            job,
            snapshot,
            output_location,
            against=other,
            where=conditions,
            edited=edited,
            reads_containers=containers,
        )
    if html is not None:
        _write_duplicates_page(summary, index_location, other, decode_argument(html))
    print_skipped(summary.skipped, output_location, "file")
    print_ignored(summary.ignored, summary.ignored_containers)
    if summary.stale:
        print_message(
            f"{format_count(summary.stale, 'file')} changed or became unavailable since indexing. "
            "Check that the source is mounted, and run `cbir index` and this command again before "
            "you delete any."
        )
    copies, groups = (
        format_count(summary.copies, "copy", "copies"),
        format_count(summary.groups, "group"),
    )
    if edited:
        copies += f" and {format_count(summary.edited, 'edited version')}"
    duration = format_duration(summary.seconds)
    print_message(f"Listed {copies} in {groups} into {output_location}, in {duration}.")
    if other is not None:
        print_message(
            f"The index has a version of {format_count(summary.matched, 'image')} of {against}."
        )
    print_record(summary.to_dict(), output_format)


def _write_duplicates_page(
    summary: DuplicatesSummary, index_location: str, other: str | None, page_location: str
) -> None:
    from cbir import report
    from cbir.index import Index
    from cbir.pipelines.inputs import ImageSource

    other_root = other and ImageSource.open(other).location  # for a list, its directory
    totals = summary.groups, summary.copies, summary.saving
    html = report.render_duplicates_page(
        Index(index_location, summary.snapshot), summary.preview, totals, other_root
    )
    write_page(html, page_location)
