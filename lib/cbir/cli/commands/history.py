"""`cbir history`."""

from typing import TYPE_CHECKING, Any

from cbir.cli import options
from cbir.cli.options import OutputFormat, decode_argument, load_config
from cbir.cli.output import print_message, print_rows

if TYPE_CHECKING:
    from cbir.store.manifest import Manifest


def print_history(
    index_location: options.IndexLocation,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """List the snapshots that are kept."""
    load_config(config_file)
    from cbir.filesystem import open_directory
    from cbir.store.history import read_history
    from cbir.store.manifest import require_snapshot_numbers
    from cbir.store.read_errors import strip_remedy

    directory = open_directory(decode_argument(index_location))
    numbers = require_snapshot_numbers(directory)
    manifests, errors = read_history(directory, numbers)
    if rows := [summarize_manifest(manifest) for manifest in manifests.values()]:
        print_rows(rows, list(rows[0]), output_format)
    for number, error in errors.items():
        if number == numbers[-1]:
            raise error
        print_message(f"Snapshot {number} is omitted: {strip_remedy(error)}")


def summarize_manifest(manifest: Manifest) -> dict[str, Any]:
    values = manifest.to_dict()
    row = {key: values[key] for key in ("snapshot", "created", "action", "images")}
    return row | manifest.changes.to_dict() | {"skipped": manifest.skipped_count}
