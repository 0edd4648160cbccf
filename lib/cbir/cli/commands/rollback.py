"""`cbir rollback`."""

from typing import Annotated

from typer import Argument

from cbir.cli import options
from cbir.cli.commands.history import summarize_manifest
from cbir.cli.options import OutputFormat, decode_argument, load_config
from cbir.cli.output import print_record


def roll_back_index(
    index_location: options.IndexLocation,
    snapshot_number: Annotated[int, Argument(metavar="N", help="The snapshot to go back to.")],
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Commit a new snapshot that holds what snapshot N held."""
    load_config(config_file)
    from cbir.filesystem import open_directory
    from cbir.store import history

    manifest = history.roll_back_snapshot(
        open_directory(decode_argument(index_location)), snapshot_number
    )
    print_record(summarize_manifest(manifest), output_format)
