"""The page of `cbir audit`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cbir.errors import UsageError
from cbir.index import Index
from cbir.report.rendering import format_settings, render_template
from cbir.report.thumbnails import Card, get_image_file

if TYPE_CHECKING:
    from cbir.pipelines.audit.pipeline import AuditSummary


class FindingView(NamedTuple):
    score: float
    label: str | None
    suggested_label: str | None
    card: Card
    neighbour_cards: list[Card]


def render_audit_page(
    index: Index, summary: AuditSummary, *, settings: Mapping[str, Any] | None = None
) -> str:
    """Return a page that shows the worst images by each score, beside their nearest neighbours.

    `summary` is the result of `cbir.audit`, and `index` must be open at `summary.snapshot`.
    """
    if (number := index.snapshot.manifest.snapshot_number) != summary.snapshot:
        raise UsageError(
            f"`index` is open at snapshot {number}, expected {summary.snapshot}, which `summary` "
            f"describes; open it with snapshot={summary.snapshot}"
        )
    findings = {
        score_name: [_create_finding_view(index, row, score_name) for row in rows.to_pylist()]
        for score_name, rows in summary.preview.items()
    }
    views = (view for views in findings.values() for view in views)
    return render_template(
        "audit.html",
        index,
        (card for view in views for card in (view.card, *view.neighbour_cards)),
        summary=summary,
        findings=findings,
        settings=format_settings(settings),
    )


def _create_finding_view(index: Index, row: dict[str, Any], score_name: str) -> FindingView:
    addresses = np.frombuffer(row["neighbours"], np.int64)
    paths, labels = index.row_reader.take_columns(addresses[addresses >= 0], "path", "label")
    neighbour_cards = [
        Card(get_image_file(index, path), path, label)
        for path, label in zip(paths.to_pylist(), labels.to_pylist(), strict=True)
    ]
    path, label = row["path"], row["label"]
    card = Card(get_image_file(index, path), path, label, has_priority=True)
    return FindingView(row[score_name], label, row["suggested_label"], card, neighbour_cards)
