"""The page of `cbir evaluate`."""

from collections.abc import Mapping
from math import ceil
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cbir.index import Index
from cbir.report import charts
from cbir.report.rendering import format_settings, render_template
from cbir.report.thumbnails import Card, get_image_file
from cbir.search.evaluation import Evaluation

MAX_LABEL_COUNT = 100
MAX_CURVE_COUNT = 30
MAX_CONFUSION_LABEL_COUNT = 20
MAX_CUTOFF_COUNT = 10
MAX_WORST_QUERY_COUNT = 10


class ConfusionMatrix(NamedTuple):
    row_labels: list[str]
    column_labels: list[str]  # `row_labels`, then "(other)" if any vote is for none of them
    counts: list[list[int]]


class ScoredQueryView(NamedTuple):
    query_card: Card
    hit_cards: list[Card]
    voted_label: str | None
    average_precision: float


def render_evaluation_page(
    index: Index, scores: Evaluation, *, settings: Mapping[str, Any] | None = None
) -> str:
    """Return a page of precision curves, per-label scores, a confusion matrix and worst queries.

    The page lists the `settings` that differ from the defaults.
    """
    cutoffs = list(scores.precision)
    sorted_labels = sorted(
        scores.per_label, key=lambda label: sum(scores.per_label[label].values())
    )
    worst_queries = _select_worst_queries(index, scores)
    return render_template(
        "evaluation.html",
        index,
        (card for query in worst_queries for card in (query.query_card, *query.hit_cards)),
        scores=scores,
        settings=format_settings(settings),
        cutoffs=cutoffs[:: ceil(len(cutoffs) / MAX_CUTOFF_COUNT)],
        summary_cutoff=min(cutoffs, key=lambda cutoff: abs(cutoff - 20)),
        table_labels=sorted_labels[:MAX_LABEL_COUNT],
        curve_labels=sorted_labels[:: ceil(len(sorted_labels) / MAX_CURVE_COUNT)],
        cutoff_axis=charts.create_log_axis("hits", cutoffs),
        precision_axis=charts.create_linear_axis("precision", 1),
        recall_axis=charts.create_linear_axis("recall", max(scores.recall.values())),
        precision_recall_points=[(scores.recall[k], scores.precision[k]) for k in cutoffs],
        confusion=_build_confusion_matrix(scores.confusion),
        worst_queries=worst_queries,
    )


def _build_confusion_matrix(votes: dict[str, dict[str | None, int]]) -> ConfusionMatrix:
    """Restrict `votes[true_label][voted_label]` to the most often confused labels."""
    misclassifications = sorted(
        (-count, true_label, voted_label)
        for true_label, vote_counts in votes.items()
        for voted_label, count in vote_counts.items()
        if voted_label is not None and voted_label != true_label and voted_label in votes
    )
    confused_labels = [label for _, *pair in misclassifications for label in pair]
    labels = sorted(list(dict.fromkeys([*confused_labels, *votes]))[:MAX_CONFUSION_LABEL_COUNT])
    counts = [[votes[label].get(voted_label, 0) for voted_label in labels] for label in labels]
    other_counts = [
        sum(votes[label].values()) - sum(row) for label, row in zip(labels, counts, strict=True)
    ]
    if not any(other_counts):
        return ConfusionMatrix(labels, labels, counts)
    counts = [[*row, other_count] for row, other_count in zip(counts, other_counts, strict=True)]
    return ConfusionMatrix(labels, [*labels, "(other)"], counts)


def _select_worst_queries(index: Index, scores: Evaluation) -> list[ScoredQueryView]:
    """Return the queries with the lowest average precision, excluding those that score 1."""
    candidates = scores.by_query.filter(pc.field("average_precision") < 1)
    sort_keys = [("average_precision", "ascending"), ("path", "ascending")]
    queries = candidates.sort_by(sort_keys).slice(0, MAX_WORST_QUERY_COUNT).to_pylist()
    label_by_path = _read_labels(index, {path for query in queries for path in query["hits"]})

    def create_hit_card(path: str, query_label: str) -> Card:
        label = label_by_path.get(path)
        badge, variant = ("✓", "positive") if label == query_label else ("✗", "negative")
        return Card(get_image_file(index, path), path, label, badge=badge, variant=variant)

    def create_query_view(query: dict[str, Any]) -> ScoredQueryView:
        path, label = query["path"], query["label"]
        query_card = Card(get_image_file(index, path), path, label, has_priority=True)
        hit_cards = [create_hit_card(hit_path, label) for hit_path in query["hits"]]
        return ScoredQueryView(query_card, hit_cards, query["voted"], query["average_precision"])

    return list(map(create_query_view, queries))


def _read_labels(index: Index, paths: set[str]) -> dict[str, str | None]:
    """Return the label of each of `paths`, by path."""
    requested_paths = pa.array(paths, pa.string())
    label_by_path: dict[str, str | None] = {}
    for segment_index in range(len(index.snapshot.segments)):
        if len(label_by_path) == len(paths):
            break
        stored_paths = index.row_reader.read_column(segment_index, "path")
        for row_index in pc.indices_nonzero(pc.is_in(stored_paths, requested_paths)).to_pylist():
            label = index.row_reader.read_column(segment_index, "label")[row_index]
            label_by_path[stored_paths[row_index].as_py()] = label.as_py()
    return label_by_path
