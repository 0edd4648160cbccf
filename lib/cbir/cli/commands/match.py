"""`cbir match`."""

from typer import Context

from cbir.cli import options
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_message, print_rows
from cbir.cli.pages import write_page
from cbir.errors import UsageError


def match_images(
    context: Context,
    index_location: options.IndexLocation,
    images: options.OptionalImages = None,
    indexed: options.IndexedPaths = None,
    k: options.HitCount = None,
    where: options.Where = None,
    crop: options.CropRegion = None,
    columns: options.Columns = None,
    html: options.HtmlFile = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Find the indexed images that each IMAGE is an edited copy of, or say that there is none."""
    if not images and not indexed:
        raise UsageError("nothing to match; give an IMAGE or --indexed PATH, after INDEX")
    search_options = apply_flags(load_config(config_file).search, context)
    from cbir.index import Index
    from cbir.search.inputs import list_queries

    if html is not None:
        from cbir import report

        report.check_destination(decode_argument(html))
    index = Index(decode_argument(index_location), snapshot_number)
    images, indexed, columns = (
        list(map(decode_argument, each or ())) for each in (images, indexed, columns)
    )
    queries = list_queries(images, indexed)
    matches = index.match(
        queries, search_options.k, where=search_options.where, crop=crop, columns=columns
    )
    if html is not None:
        settings = {"where": search_options.where, "crop": crop}
        page = report.render_match_page(index, matches, queries, settings=settings)
        write_page(page, decode_argument(html))
    rows, names = matches.to_pylist(), matches.column_names
    unmatched = [row["query"] for row in rows if row["path"] is None]
    if output_format is not OutputFormat.table or len(queries) > 1:
        print_rows(rows, names, output_format)
    elif not unmatched:
        print_rows(rows, names[1:], output_format)
    scope = " among the images that meet the conditions" if search_options.where else ""
    for name in unmatched:
        print_message(f"No match for {name}{scope}.")
