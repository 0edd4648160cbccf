"""Score an index by its labels: a hit is relevant if it has the query's label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import eq
from typing import Any

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints
from cbir.config import SearchOptions, require_positive_integer
from cbir.errors import CbirError, UsageError
from cbir.knn.routing import ProbeRule
from cbir.ranking.precision import (
    RelevanceMatrix,
    compute_average_precision,
    compute_precision,
    compute_recall,
)
from cbir.ranking.voting import DEFAULT_VOTER_COUNT, vote_on_label
from cbir.search.searcher import Searcher
from cbir.store.rows import RowReader

DEFAULT_CUTOFFS = (5, 10, 20, 50, 100)
DEFAULT_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class Evaluation:
    """Means over the queries. The `dict[int, float]` values are keyed by cut-off."""

    precision: dict[int, float]
    recall: dict[int, float]
    per_label: dict[str, dict[int, float]]  # precision
    mean_average_precision: float  # at the largest cut-off
    accuracy: float  # of the vote, excluding the query itself
    scanned: float  # fraction of the index, for the largest cut-off
    queries: int
    confusion: dict[str, dict[str | None, int]]  # true label → voted label → query count
    by_query: pa.Table  # path, label, voted, average_precision, and the paths of its top hits

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `cbir evaluate --format json` prints."""
        return {
            "precision": self.precision,
            "recall": self.recall,
            "per_label": self.per_label,
            "mean_average_precision": self.mean_average_precision,
            "accuracy": self.accuracy,
            "scanned": self.scanned,
            "queries": self.queries,
        }


def evaluate_index(
    row_reader: RowReader,
    options: SearchOptions,
    cutoffs: int | Sequence[int],
    exclude_self: bool,
    sample_size: int,
) -> Evaluation:
    """Query with up to `sample_size` labelled rows, and score the hits at each of `cutoffs`."""
    cutoffs = _validate_cutoffs(cutoffs)
    require_positive_integer("sample", sample_size)
    query_addresses, label_counts = _sample_queries(Searcher(row_reader, options), sample_size)
    query_count = len(query_addresses)
    paths, true_labels = (
        column.to_pylist() for column in row_reader.take_columns(query_addresses, "path", "label")
    )
    relevant_counts = np.array([label_counts[label] - exclude_self for label in true_labels])

    relevance: dict[int, RelevanceMatrix] = {}
    for k_values in _group_k_values(row_reader, options, {DEFAULT_VOTER_COUNT, *cutoffs}):
        max_k = k_values[-1]
        hits, scanned_fraction = _search_stored_rows(
            row_reader, replace(options, k=max_k), query_addresses
        )
        non_self_hits = [
            addresses[addresses != query_address]
            for query_address, addresses in zip(query_addresses, hits, strict=True)
        ]
        if DEFAULT_VOTER_COUNT in k_values:
            voters = [addresses[:DEFAULT_VOTER_COUNT] for addresses in non_self_hits]
        hit_labels = _read_lists(row_reader, non_self_hits if exclude_self else hits, "label")
        rank_count = min(max_k, row_reader.snapshot.manifest.image_count)
        relevance |= dict.fromkeys(
            k_values, _compute_relevance(true_labels, hit_labels, rank_count)
        )

    voted_labels = [vote_on_label(labels)[0] for labels in _read_lists(row_reader, voters, "label")]
    precision = {k: compute_precision(relevance[k], k) for k in cutoffs}
    recall = {k: compute_recall(relevance[k], k, relevant_counts) for k in cutoffs}
    max_cutoff = cutoffs[-1]
    average_precision = compute_average_precision(
        relevance[max_cutoff], max_cutoff, relevant_counts
    )
    indices_by_label: dict[str, list[int]] = {label: [] for label in sorted(set(true_labels))}
    for query_index, label in enumerate(true_labels):
        indices_by_label[label].append(query_index)
    query_columns = {
        "path": paths,
        "label": true_labels,
        "voted": pa.array(voted_labels, pa.string()),
        "average_precision": average_precision,
        "hits": _read_lists(row_reader, voters, "path"),
    }
    return Evaluation(
        precision={k: float(precision[k].mean()) for k in cutoffs},
        recall={k: float(recall[k].mean()) for k in cutoffs},
        per_label={
            label: {k: float(precision[k][indices].mean()) for k in cutoffs}
            for label, indices in indices_by_label.items()
        },
        mean_average_precision=float(average_precision.mean()),
        accuracy=sum(map(eq, true_labels, voted_labels, strict=True)) / query_count,
        scanned=scanned_fraction,
        queries=query_count,
        confusion={
            label: dict(Counter(voted_labels[index] for index in indices))
            for label, indices in indices_by_label.items()
        },
        by_query=pa.table(query_columns),
    )


def _validate_cutoffs(cutoffs: int | Sequence[int]) -> list[int]:
    """Return the distinct `cutoffs`, ascending."""
    values = np.ravel(np.array(cutoffs, object)).tolist()
    if not values:
        raise UsageError("`at` is empty; expected cut-offs such as 5,10,20")
    for value in values:
        require_positive_integer("a cut-off", value)
    return sorted(set(map(int, values)))


def _group_k_values(
    row_reader: RowReader, options: SearchOptions, k_values: set[int]
) -> list[list[int]]:
    """Group the `k_values` with equal probes and re-ranking, which one search can score."""
    cluster_count = row_reader.snapshot.manifest.cluster_count

    def get_group_key(k: int) -> tuple[ProbeRule, int, int]:
        searcher = Searcher(row_reader, replace(options, k=k))
        min_row_count = searcher.min_row_count if searcher.probe_rule.count < cluster_count else 0
        is_reranked = searcher.uses_diffusion or searcher.reads_thumbnails
        return searcher.probe_rule, min_row_count, searcher.candidate_count if is_reranked else 0

    return [list(group) for _, group in groupby(sorted(k_values), get_group_key)]


def _sample_queries(searcher: Searcher, sample_size: int) -> tuple[Ints, Counter[str]]:
    """Return the addresses of up to `sample_size` labelled rows, and each label's row count.

    Ids are hashes, so the rows with the smallest ids are a deterministic random sample.
    """
    row_reader, snapshot = searcher.row_reader, searcher.snapshot
    label_counts: Counter[str] = Counter()
    sample = np.empty((0, 2), np.int64)  # id, address
    for segment_index in range(len(snapshot.segments)):
        matching_rows = searcher.partition_loader.get_matching_rows(segment_index)
        labels = row_reader.read_column(segment_index, "label").take(matching_rows)
        label_counts.update(labels.drop_null().to_pylist())
        labelled_rows = matching_rows[labels.is_valid().to_numpy(zero_copy_only=False)]
        ids = row_reader.read_column(segment_index, "id").to_numpy()[labelled_rows]
        addresses = snapshot.segment_offsets[segment_index] + labelled_rows
        sample = np.vstack([sample, np.column_stack([ids, addresses])])
        sample = sample[np.argsort(sample[:, 0], kind="stable")[:sample_size]]
    if not len(sample):
        raise CbirError(
            "no image to evaluate has a label; put the images in one directory per label, or "
            "index them with a --metadata file that has a label column"
        )
    return np.sort(sample[:, 1]), label_counts


def _search_stored_rows(
    row_reader: RowReader, options: SearchOptions, query_addresses: Ints
) -> tuple[list[Ints], float]:
    """Return the addresses of each query's hits, and the mean fraction of the index scanned.

    A query gets k + 1 hits, so that k remain if the query itself is excluded.
    """
    snapshot, searcher = row_reader.snapshot, Searcher(row_reader, options)
    extended_searcher = Searcher(row_reader, replace(options, k=options.k + 1))
    # The extra hit must not change the re-ranker's input, or the hits would differ from `search`.
    if searcher.candidate_count > options.k:
        extended_searcher.candidate_count = searcher.candidate_count
    hit_addresses, scanned_row_count = [], 0
    batch_size = searcher.query_batch_size
    for start in range(0, len(query_addresses), batch_size):
        queries = searcher.read_stored_queries(query_addresses[start : start + batch_size])
        for span, routes in searcher.iterate_routes(queries):
            batch = queries[span]
            hits = extended_searcher.rank(batch, extended_searcher.scan(batch, routes))
            offsets = np.searchsorted(hits.query_indices, range(1, len(batch)))
            hit_addresses += np.split(hits.addresses, offsets)
            scanned_row_count += int(snapshot.cluster_sizes[routes.clusters].sum())
    return hit_addresses, scanned_row_count / len(query_addresses) / snapshot.manifest.image_count


def _compute_relevance(
    true_labels: list[str], hit_labels: list[list[str | None]], rank_count: int
) -> RelevanceMatrix:
    """Compare each query's first `rank_count` of `hit_labels` with its entry in `true_labels`."""
    relevance = np.zeros((len(true_labels), rank_count), bool)
    for row, true_label, labels in zip(relevance, true_labels, hit_labels, strict=True):
        row[: len(labels)] = [label == true_label for label in labels[:rank_count]]
    return relevance


def _read_lists(row_reader: RowReader, addresses: list[Ints], column: str) -> list[list[Any]]:
    """Return the values of `column` as one list for each array in `addresses`."""
    offsets = np.cumsum([0, *map(len, addresses)])
    values = row_reader.take_columns(np.concatenate(addresses), column)[0]
    return list(pa.LargeListArray.from_arrays(offsets, values).to_pylist())
