"""`cbir classify`."""

from dataclasses import replace
from typing import Annotated

from typer import Context, Option

from cbir.cli import options
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_rows
from cbir.config import SearchOptions


@options.add_flags(options.declare_search_flags)
def classify_images(
    context: Context,
    index_location: options.IndexLocation,
    images: options.Images,
    k: Annotated[
        int | None, Option("-k", "--k", metavar="N", help="Hits that vote; by default 10.")
    ] = None,
    labels: Annotated[
        list[str] | None,
        Option(metavar="A,B,...", help="Choose among these words instead; needs SigLIP or CLIP."),
    ] = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Label each IMAGE by a vote of its nearest indexed images, or with one of --labels."""
    from cbir.index import Index
    from cbir.ranking.voting import DEFAULT_VOTER_COUNT

    defaults = load_config(config_file).search
    defaults = SearchOptions() if labels else defaults  # --labels refuses any search setting
    search_options = apply_flags(replace(defaults, k=DEFAULT_VOTER_COUNT), context)
    index = Index(decode_argument(index_location), snapshot_number)
    votes = index.classify(
        list(map(decode_argument, images)),
        labels=decode_argument(",".join(labels)) if labels else None,
        **search_options.to_dict(),
    )
    print_rows(votes.to_pylist(), votes.column_names, output_format)
