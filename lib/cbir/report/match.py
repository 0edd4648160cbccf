"""The page of `cbir match`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa

from cbir.index import Index
from cbir.report.rendering import format_settings, render_template
from cbir.report.search import MAX_QUERY_COUNT, create_query_card
from cbir.report.thumbnails import Card, get_image_file
from cbir.search.inputs import QueryImages, map_images_by_name

MAX_PAIR_COUNT = 100


class PairView(NamedTuple):
    query_card: Card
    match_card: Card
    facts: list[str]


class MatchView(NamedTuple):
    query_card: Card  # shown alone if there is no match
    pairs: list[PairView]
    match_count: int


def render_match_page(
    index: Index,
    matches: pa.Table,
    queries: QueryImages | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
) -> str:
    """Return a page that shows each pair of `Index.match`, with the shared region outlined.

    `queries` is the argument of `Index.match`. It is required for queries that are not paths.
    """
    images_by_name = {} if queries is None else map_images_by_name(queries)
    rows_by_name: dict[str, dict[int | None, dict[str, Any]]] = {}
    for name, rows in groupby(matches.to_pylist(), itemgetter("query")):
        rows_by_name[name] = {row["rank"]: row for row in rows}  # a repeated query repeats ranks
    names = list(rows_by_name)[:MAX_QUERY_COUNT]

    def create_match_view(name: str) -> MatchView:
        query_card = replace(create_query_card(index, name, images_by_name), badge="Query")
        rows = [row for row in rows_by_name[name].values() if row["path"] is not None]
        pairs = [
            _create_pair_view(index, query_card, row)
            for row in rows[: MAX_PAIR_COUNT // len(names)]
        ]
        return MatchView(query_card, pairs, len(rows))

    results = list(map(create_match_view, names))
    cards = [card for result in results for pair in result.pairs for card in pair[:2]]
    return render_template(
        "match.html",
        index,
        [*cards, *(result.query_card for result in results if not result.pairs)],
        results=results,
        query_count=len(rows_by_name),
        settings=format_settings(settings),
    )


def _create_pair_view(index: Index, query_card: Card, row: dict[str, Any]) -> PairView:
    match_card = Card(
        get_image_file(index, row["path"]),
        row["path"],
        row["label"],
        badge=f"Match {row['rank']}",
        has_priority=True,
        outline=tuple(row["match_box"]),
    )
    direction = "clockwise" if row["rotation"] > 0 else "anticlockwise"
    facts = [
        f"{row['inliers']} keypoints agree" if row["inliers"] else "the whole images agree",
        f"the query shows {row['coverage']:.0%} of it",
        *(["mirrored"] if row["mirrored"] else []),
        *([f"turned {abs(row['rotation']):.0f}° {direction}"] if abs(row["rotation"]) >= 1 else []),
    ]
    return PairView(replace(query_card, outline=tuple(row["query_box"])), match_card, facts)
