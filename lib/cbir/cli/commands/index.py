"""`cbir index`."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from cbir.cli import options
from cbir.cli.jobs import open_job, print_ignored
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_message, print_record
from cbir.formatting import format_count

if TYPE_CHECKING:
    from cbir.pipelines.indexing.pipeline import IndexSummary


@options.add_flags(options.declare_executor_flags)
def build_index(
    context: Context,
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A directory or container (tar, zip, Parquet) of images, or a list of paths.",
        ),
    ],
    index_location: options.IndexLocation,
    features: Annotated[
        str | None,
        Option(
            metavar="NAMES",
            help="rich (default), classic, a list of descriptors, or hf:MODEL[:int8].",
        ),
    ] = None,
    clusters: Annotated[int | None, Option(metavar="N", help="By default, √(images).")] = None,
    metadata: Annotated[
        str | None,
        Option(metavar="FILE", help="A CSV or Parquet table with a path column; '' drops it."),
    ] = None,
    keypoints: Annotated[
        bool | None,
        Option(help="Store keypoints, for match and duplicates --edited; later runs keep this."),
    ] = None,
    containers: Annotated[
        bool | None,
        Option(help="Also read the tar, zip and Parquet files in SOURCE; later runs keep this."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Leave out matching paths; may be repeated, and '' drops all."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print what would change, and write nothing.")
    ] = False,
    vectors: Annotated[
        bool, Option("--vectors", help="SOURCE is Parquet with columns id and vector.")
    ] = False,
    retrain: Annotated[
        bool, Option("--retrain", help="Fit the embedding and the clusters again.")
    ] = False,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Decode every image again, as for other features.")
    ] = False,
    allow_removals: Annotated[
        bool, Option("--allow-removals", help="Continue though many images are gone or replaced.")
    ] = False,
    allow_failures: Annotated[
        bool, Option("--allow-failures", help="Continue though most images cannot be read.")
    ] = False,
    keep_days: options.KeepDays = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Create an index, or bring it up to date."""
    config = load_config(config_file)
    index_options = apply_flags(config.index, context)
    from cbir.cli.display import format_duration
    from cbir.pipelines.indexing.pipeline import run_indexing

    with open_job(config, context) as job:
        summary = run_indexing(
            job, decode_argument(source), decode_argument(index_location), index_options
        )
    if summary.skipped and not summary.dry_run:
        command = f"cbir info {shlex.quote(index_location)} --skipped"
        print_message(
            f"Skipped {format_count(summary.skipped, 'file')}; `{command}` gives the reasons."
        )
    print_ignored(summary.ignored, summary.ignored_containers)
    if summary.dry_run:
        _print_preview(summary)
        print_record(summary.to_dict(), output_format)
        return
    outcome = "Nothing changed since" if summary.action == "none" else "Committed"
    size = format_count(summary.images, "vector" if index_options.vectors else "image")
    print_message(
        f"{outcome} snapshot {summary.snapshot}: {size}, in {format_duration(summary.seconds)}."
    )
    print_record(summary.to_dict(), output_format)


def _print_preview(summary: IndexSummary) -> None:
    rows = summary.preview.to_pylist() if summary.preview else []
    counts = {"add": summary.added, "change": summary.changed, "remove": summary.removed}
    for change, count in counts.items():
        paths = [row["path"] for row in rows if row["change"] == change]
        for path in paths:
            print_message(f"Would {change} {path}")
        if count > len(paths):
            print_message(f"Would {change} {count - len(paths):,} more")
    print_message(
        f"A run would add {summary.added:,}, change {summary.changed:,} and remove "
        f"{summary.removed:,}. Nothing was written."
    )
