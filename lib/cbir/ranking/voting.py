"""Label a query by the labels of its hits."""

from collections import Counter
from collections.abc import Iterable

DEFAULT_VOTER_COUNT = 10


def vote_on_label(labels: Iterable[str | None]) -> tuple[str | None, float]:
    """Return the most frequent of `labels` and its fraction of the votes.

    `labels` is in rank order, and a tie goes to the earlier label. None is not counted.
    """
    votes = Counter(label for label in labels if label is not None)
    if not votes:
        return None, 0.0
    label, count = votes.most_common(1)[0]
    return label, count / votes.total()
