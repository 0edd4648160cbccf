"""`cbir search`."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from cbir.cli import options
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_message, print_rows
from cbir.cli.pages import write_page
from cbir.errors import CbirError, UsageError

if TYPE_CHECKING:
    from cbir.index import Index


@options.add_flags(options.declare_search_flags)
def search_images(
    context: Context,
    index_location: options.IndexLocation,
    images: options.OptionalImages = None,
    indexed: options.IndexedPaths = None,
    text: Annotated[
        list[str] | None,
        Option(
            metavar="WORDS...",
            help="Queries in quotes, after INDEX and any IMAGE; needs SigLIP or CLIP features.",
        ),
    ] = None,
    k: options.HitCount = None,
    like: Annotated[
        list[str] | None,
        Option(metavar="IMAGE...", help="Find more like these: files, or paths of hits."),
    ] = None,
    unlike: Annotated[
        list[str] | None, Option(metavar="IMAGE...", help="Find fewer like these.")
    ] = None,
    crop: options.CropRegion = None,
    columns: options.Columns = None,
    offset: Annotated[
        int, Option(metavar="N", show_default=False, help="Skip this many hits, for a later page.")
    ] = 0,
    max_distance: Annotated[
        float | None, Option(metavar="D", help="Drop the hits that are farther than this.")
    ] = None,
    html: options.HtmlFile = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Find the indexed images that look like each IMAGE, or that --text describes."""
    if not images and not indexed and not text:
        raise UsageError(
            "nothing to search for; give an IMAGE, --indexed PATH or --text WORDS, after INDEX"
        )
    if files := [each for each in text or () if os.path.splitext(each)[1] and os.path.isfile(each)]:
        raise UsageError(f"{files[0]} is a file, and --text takes words; give IMAGE before --text")
    if crop and not images and not indexed:
        raise UsageError("--crop selects a region of each IMAGE, and there is none; drop it")
    search_options = apply_flags(load_config(config_file).search, context)
    import pyarrow as pa

    from cbir.index import Index
    from cbir.search.inputs import list_queries

    if html is not None:
        from cbir import report

        report.check_destination(decode_argument(html))
    index = Index(decode_argument(index_location), snapshot_number)
    images, indexed, texts, like, unlike, columns = (
        list(map(decode_argument, each or ()))
        for each in (images, indexed, text, like, unlike, columns)
    )
    queries = list_queries(images, indexed)
    keywords: dict[str, Any] = dict(search_options.to_dict(), like=like, unlike=unlike)
    keywords |= {"columns": columns, "offset": offset, "max_distance": max_distance}
    with _suggest_flags(index, images):
        tables = [index.search(queries, crop=crop, **keywords)] if queries else []
    hits = pa.concat_tables([*tables, index.search_text(texts, **keywords)] if texts else tables)
    if html is not None:
        settings = keywords | {"crop": crop, "columns": ()}
        page = report.render_search_page(index, hits, queries, texts=texts, settings=settings)
        write_page(page, decode_argument(html))
    omits_query = output_format is OutputFormat.table and len(queries) + len(texts) == 1
    print_rows(hits.to_pylist(), hits.column_names[1 if omits_query else 0 :], output_format)
    if not hits:
        print_message(_explain_no_hits(len(index), offset, max_distance))


def _explain_no_hits(image_count: int, offset: int, max_distance: float | None) -> str:
    if not image_count:
        return "The index is empty."
    if offset:
        return f"There are no hits after the first {offset:,}."
    if max_distance is not None:
        return f"No hit is within a distance of {max_distance:g}."
    return "No indexed image meets the conditions."


@contextmanager
def _suggest_flags(index: Index, queries: list[str]) -> Iterator[None]:
    """Extend the error for a query that is no file, but a column, an indexed path or words.

    It is not searched as one of those, since a mistyped file name would then get plausible hits.
    """
    from cbir.search.columns import list_columns

    try:
        yield
    except CbirError as error:
        for query in queries:
            if os.path.lexists(query) or not str(error).startswith(f"cannot read {query}:"):
                continue
            if query.lower() in list_columns(index.snapshot.manifest):
                suggestion = "separate the names of --columns with commas, also before"
            elif index.row_reader.find_addresses([query])[0] >= 0:
                suggestion = "search from that indexed image with --indexed"
            elif not re.search(r"/|\.\w", query):
                suggestion = "search by words with --text"
            else:
                continue
            raise CbirError(f"{error}, or {suggestion} {shlex.quote(query)}") from None
        raise
