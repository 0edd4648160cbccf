"""`cbir audit`."""

from typer import Context

from cbir.cli import options
from cbir.cli.jobs import open_job
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_message, print_record
from cbir.cli.pages import check_page_location, write_page
from cbir.formatting import format_count


@options.add_flags(options.declare_executor_flags)
def audit_index(
    context: Context,
    index_location: options.IndexLocation,
    output_location: options.OutputLocation,
    where: options.Where = None,
    html: options.HtmlFile = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Score every image as mislabelled, an outlier or blurred, and write the scores as Parquet."""
    config = load_config(config_file)
    conditions = apply_flags(config.search, context).where
    index_location, output_location = map(decode_argument, (index_location, output_location))
    from cbir.cli.display import format_duration
    from cbir.filesystem import open_directory
    from cbir.pipelines.audit.pipeline import run_audit
    from cbir.store.snapshot import Snapshot

    with open_job(config, context) as job:
        if html is not None:
            check_page_location(decode_argument(html), output_location)
        snapshot = Snapshot.open(open_directory(index_location), snapshot_number)
        summary = run_audit(job, snapshot, output_location, conditions)
    if html is not None:
        from cbir import report
        from cbir.index import Index

        index = Index(index_location, summary.snapshot)
        page = report.render_audit_page(index, summary, settings={"where": conditions})
        write_page(page, decode_argument(html))
    if summary.unmeasured:
        print_message(
            f"No blur_score for {format_count(summary.unmeasured, 'image')}: an earlier release "
            "indexed them, and their files are changed or unreadable. Check that the source is "
            "mounted."
        )
    rows = format_count(summary.images, "image" if snapshot.has_images else "vector")
    print_message(f"Scored {rows} into {output_location}, in {format_duration(summary.seconds)}.")
    print_record(summary.to_dict(), output_format)
