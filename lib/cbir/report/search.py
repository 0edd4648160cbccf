"""The page of `cbir search`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cbir.images.crop import Crop, parse_crop
from cbir.index import Index
from cbir.report.rendering import format_settings, render_template
from cbir.report.thumbnails import MAX_CARD_COUNT, Card, get_image_file
from cbir.search.indexed import IndexedImage, QueryImage
from cbir.search.inputs import QueryImages, map_images_by_name
from cbir.search.texts import parse_texts

MAX_QUERY_COUNT = 50
_MIN_CARDS_PER_QUERY = 10


class ResultView(NamedTuple):
    query_card: Card
    hit_cards: list[Card]
    hit_count: int  # including the hits that have no card
    order_caption: str


def render_search_page(
    index: Index,
    hits: pa.Table,
    queries: QueryImages | None = None,
    *,
    texts: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> str:
    """Return a page that shows each query beside its hits.

    `queries` is the argument of `Index.search`. It is required for queries that are not paths or
    have no hits. `texts` is the argument of `Index.search_text`. The page lists the `settings` that
    differ from the defaults.
    """
    crop = parse_crop(settings["crop"]) if settings and settings.get("crop") else None
    return render_hits(
        "search.html",
        index,
        hits,
        queries,
        MAX_CARD_COUNT,
        crop,
        parse_texts("texts", texts),
        settings,
    )


def create_query_card(index: Index, name: str, images_by_name: Mapping[str, QueryImage]) -> Card:
    """The `name` of a query that is not a path is its index among the queries."""
    source = images_by_name.get(name, None if name.isdecimal() else name)
    if isinstance(source, IndexedImage):
        return Card(get_image_file(index, source.path), name, has_priority=True)
    caption = f"number {name}" if name.isdecimal() else name
    return Card(source, caption, has_priority=True)


def render_hits(
    template_name: str,
    index: Index,
    hits: pa.Table,
    queries: QueryImages | None,
    max_card_count: int,
    crop: Crop | None = None,
    texts: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    *,
    is_enlargeable: bool = True,
) -> str:
    """Render the first queries, dividing `max_card_count` cards evenly among them."""
    query_column = hits["query"].cast(pa.string())
    images_by_name = {} if queries is None else map_images_by_name(queries)
    query_names = list(dict.fromkeys([*images_by_name, *texts, *query_column.unique().to_pylist()]))
    displayed_names = query_names[: min(MAX_QUERY_COUNT, max_card_count // _MIN_CARDS_PER_QUERY)]

    def create_result_view(name: str) -> ResultView:
        query_hits = hits.filter(pc.equal(query_column, name))
        hit_count = pc.count_distinct(query_hits["rank"]).as_py()  # a repeated query repeats ranks
        max_hit_count = max_card_count // len(displayed_names) - 1
        rows = query_hits.slice(0, min(hit_count, max_hit_count)).to_pylist()
        order_caption = _describe_order([row["distance"] for row in rows], settings)
        query_card = replace(create_query_card(index, name, images_by_name), outline=crop)
        if name in texts:
            query_card = Card(None, name, variant="text")
        return ResultView(query_card, list(map(create_hit_card, rows)), hit_count, order_caption)

    def create_hit_card(hit: dict[str, Any]) -> Card:
        path, distance = hit["path"], f"{hit['distance']:.4f}"
        return Card(get_image_file(index, path), path, hit["label"], distance, str(hit["rank"]))

    results = list(map(create_result_view, displayed_names))
    cards = (card for result in results for card in (result.query_card, *result.hit_cards))
    return render_template(
        template_name,
        index,
        cards,
        is_enlargeable=is_enlargeable,
        results=results,
        query_count=len(query_names),
        settings=format_settings(settings),
    )


def _describe_order(distances: list[float], settings: Mapping[str, Any] | None) -> str:
    """Return the caption of a query's hits. Only `settings` identify the ranking method."""
    if settings and (settings.get("like") or settings.get("unlike")):
        return "ranked with feedback; distances are to the original query"
    if all(previous <= current for previous, current in pairwise(distances)):
        return "nearest first"
    if settings is None:
        return "best first, not in order of distance"
    return "re-ranked, so not in order of distance"
