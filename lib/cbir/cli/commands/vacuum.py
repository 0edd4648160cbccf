"""`cbir vacuum`."""

from typer import Context

from cbir.cli import options
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_message, print_record


def vacuum_index(
    context: Context,
    index_location: options.IndexLocation,
    keep_days: options.KeepDays = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Expire old snapshots, and delete the files that no kept one needs."""
    keep_days = apply_flags(load_config(config_file).index, context).keep_days
    from cbir.filesystem import open_directory
    from cbir.store import history

    summary = history.vacuum_snapshots(
        open_directory(decode_argument(index_location)), keep_days, print_message
    )
    print_record(summary.to_dict(), output_format)
