"""The page of `cbir info`."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cbir.index import Index
from cbir.report import charts
from cbir.report.collection import count_values, describe_collection
from cbir.report.rendering import get_basename, render_template
from cbir.report.thumbnails import Card, get_image_file

MAX_CLUSTER_COUNT = 48
SAMPLES_PER_CLUSTER = 6
MAX_SKIPPED_FILE_COUNT = 200
MAX_REASON_COUNT = 10


class ClusterView(NamedTuple):
    number: int
    row_count: int
    top_labels: list[tuple[str, int]]  # (label, count), most frequent first
    cards: list[Card]


def render_info_page(index: Index) -> str:
    """Return a page of the collection, the clusters with sample images, and the skipped files."""
    cluster_sizes = index.snapshot.cluster_sizes
    clusters_by_size = np.argsort(-cluster_sizes, kind="stable")[: np.count_nonzero(cluster_sizes)]
    cluster_views = [
        _create_cluster_view(index, cluster)
        for cluster in clusters_by_size[:MAX_CLUSTER_COUNT].tolist()
    ]
    info = index.info()
    info["source"] = get_basename(info["source"])
    info["features"] = re.sub(r"(?<=hf:)/.*/", "", info["features"])  # a local model's parent path
    skipped_files = index.skipped()
    reason_counts = count_values(skipped_files["reason"])
    return render_template(
        "info.html",
        index,
        (card for cluster in cluster_views for card in cluster.cards),
        info=info,
        distributions=describe_collection(index.snapshot) if len(clusters_by_size) else [],
        data_files=index.snapshot.files,
        clusters=cluster_views,
        nonempty_cluster_count=len(clusters_by_size),
        cluster_sizes=charts.downsample_bars(cluster_sizes[clusters_by_size]),
        size_axis=charts.create_linear_axis("size", int(cluster_sizes.max(initial=0)), min_step=1),
        skipped_files=skipped_files.slice(0, MAX_SKIPPED_FILE_COUNT).to_pylist(),
        top_reasons=reason_counts.most_common(MAX_REASON_COUNT),
        reason_count=len(reason_counts),
    )


def _create_cluster_view(index: Index, cluster: int) -> ClusterView:
    """Sample `cluster` at even quantiles of the distance to its centroid, to show its variance."""
    snapshot, reader = index.snapshot, index.row_reader
    segment_indices = snapshot.segment_indices_by_cluster[cluster]
    labels = pa.chunked_array([reader.read_column(i, "label") for i in segment_indices])
    residuals = reader.read_matrix(segment_indices[0]) - snapshot.model.centroids[cluster]
    order = np.argsort(np.linalg.norm(residuals, axis=1), kind="stable")
    sample_count = min(SAMPLES_PER_CLUSTER, len(order))
    sample_ranks = np.linspace(0, len(order), sample_count, endpoint=False, dtype=int)
    paths = reader.read_column(segment_indices[0], "path").take(order[sample_ranks])
    cards = [Card(get_image_file(index, path), path) for path in paths.to_pylist()]
    top_labels = count_values(labels).most_common(3)
    return ClusterView(cluster, int(snapshot.cluster_sizes[cluster]), top_labels, cards)
