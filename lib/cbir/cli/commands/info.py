"""`cbir info`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from cbir.cli import options
from cbir.cli.options import OutputFormat, decode_argument, load_config
from cbir.cli.output import print_message, print_record, print_rows
from cbir.cli.pages import write_page
from cbir.errors import UsageError

if TYPE_CHECKING:
    from cbir.index import Index


def print_info(
    index_location: options.IndexLocation,
    skipped: Annotated[bool, Option("--skipped", help="List the skipped files and why.")] = False,
    files: Annotated[bool, Option("--files", help="List the live data files.")] = False,
    verify: Annotated[bool, Option("--verify", help="Read every file, to check it.")] = False,
    html: options.HtmlFile = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Describe an index, and check that its files are all there."""
    load_config(config_file)
    if skipped and files:
        raise UsageError("--skipped and --files are two lists; ask for one at a time")
    from cbir.index import Index

    if html is not None:
        from cbir import report

        report.check_destination(decode_argument(html))
    index = Index(decode_argument(index_location), snapshot_number)
    if verify:
        index.snapshot.verify_files()
        print_message(
            f"All {len(index.snapshot.files):,} files of the snapshot were read, and are whole."
        )
    if not files:
        index.snapshot.check_files_present()
    if html is not None:
        write_page(report.render_info_page(index), decode_argument(html))
    if skipped:
        table = index.skipped()
        print_rows(table.to_pylist(), table.column_names, output_format)
    elif files:
        _print_files(index, output_format)
    else:
        print_record(index.info(), output_format)


def _print_files(index: Index, output_format: OutputFormat) -> None:
    """A deletion vector is hexadecimal, and too wide for the table format."""
    table = index.files()
    rows, columns = table.to_pylist(), table.column_names
    for row in rows:
        row["deletion_vector"] = row["deletion_vector"] and row["deletion_vector"].hex()
    if output_format is OutputFormat.table:
        columns.remove("deletion_vector")
    print_rows(rows, columns, output_format)
