"""Open a snapshot and search it in this process. No JVM starts."""

import os
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from cbir.arrays import Doubles
from cbir.config import SearchOptions
from cbir.errors import DamagedIndexError
from cbir.filesystem import open_directory
from cbir.images.crop import CropInput, parse_crop
from cbir.ranking.voting import DEFAULT_VOTER_COUNT, vote_on_label
from cbir.search.evaluation import DEFAULT_CUTOFFS, DEFAULT_SAMPLE_SIZE, Evaluation, evaluate_index
from cbir.search.indexed import QueryImage
from cbir.search.inputs import (
    QueryImages,
    format_query_names,
    list_queries,
    read_queries,
    require_queries,
)
from cbir.search.paging import Page
from cbir.search.queries import create_vector_queries
from cbir.search.searcher import TextSearchOptions
from cbir.search.texts import parse_labels, parse_texts, reject_changed_options, score_labels
from cbir.search.view import SearchRequest, SnapshotView
from cbir.store.file_list import build_file_table
from cbir.store.manifest import list_snapshot_numbers
from cbir.store.rows import RowReader
from cbir.store.snapshot import Snapshot

DEFAULT_CACHE_BYTES = 2 << 30

# Callbacks that receive the images, texts and hits of every search, for display in notebooks.
type SearchObserver = Callable[[Index, Sequence[QueryImage], Sequence[str], pa.Table], None]
search_observers: set[SearchObserver] = set()


class Index:
    """A snapshot of an index, by default the newest when it is opened.

    The search methods take the fields of `cbir.config.SearchOptions` as keywords: `k`, `metric`,
    `p`, `recall`, `probes`, `rerank`, `where`, `alpha`, `threshold` and `split`. It is thread-safe.
    Cached index data and scan buffers take up to `cache_bytes`. Large batches run on `threads`
    threads.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        snapshot: int | None = None,
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        threads: int | None = None,
    ) -> None:
        self._is_pinned = snapshot is not None
        self._cache_bytes = cache_bytes
        self._thread_count = threads or os.cpu_count() or 1
        row_reader = RowReader(Snapshot.open(open_directory(location), snapshot), cache_bytes)
        self._view = SnapshotView(row_reader, self._thread_count)
        self._refresh_lock = Lock()

    @property
    def row_reader(self) -> RowReader:
        return self._view.row_reader

    @property
    def snapshot(self) -> Snapshot:
        return self.row_reader.snapshot

    def __len__(self) -> int:
        return self.snapshot.manifest.image_count

    def __repr__(self) -> str:
        return (
            f"Index({self.snapshot.directory.location!r}, {self.snapshot.manifest.snapshot_number})"
        )

    def refresh(self) -> bool:
        """Switch to the newest snapshot, and return whether that differs from the open one.

        Cached data stays if its files are in both. An index that was opened at a snapshot number
        stays there.
        """
        with self._refresh_lock:
            previous = self.row_reader
            if self._is_pinned:
                return False
            snapshot = Snapshot.open(previous.snapshot.directory)
            if (snapshot.manifest, snapshot.source) == (
                self.snapshot.manifest,
                self.snapshot.source,
            ):
                return False
            row_reader = RowReader(snapshot, self._cache_bytes)
            row_reader.inherit_cache(previous)
            self._view = SnapshotView(row_reader, self._thread_count)
            return True

    def search(
        self,
        images: QueryImages | None = None,
        k: int = SearchOptions.k,
        *,
        indexed: str | Sequence[str] | None = None,
        like: QueryImages = (),
        unlike: QueryImages = (),
        crop: CropInput | None = None,
        columns: str | Sequence[str] | None = None,
        offset: int = 0,
        max_distance: float | None = None,
        **options: Any,
    ) -> pa.Table:
        """Return the top `k` hits for each of `images`: query, rank, path, label, distance.

        An image is a path, a URL, a file's bytes, a PIL image or an RGB array. `indexed` are
        further queries, each the `path` of an indexed image, whose stored vector is used. `like`
        and `unlike` are positive and negative examples for relevance feedback. `crop` is the region
        of each query to search for: left, top, right and bottom, in upright pixels.

        `columns` are added to each hit. Hits beyond `max_distance` are dropped, and then the first
        `offset` are skipped.
        """
        queries, region = (
            require_queries(images, indexed),
            None if crop is None else parse_crop(crop),
        )
        request = SearchRequest(
            SearchOptions(k, **options), Page(offset, max_distance), columns, like, unlike
        )
        hits = self.read_snapshot(lambda view: view.search_images(request, queries, region))
        for observer in search_observers:
            observer(self, queries, (), hits)
        return hits

    def search_text(
        self,
        texts: str | Sequence[str],
        k: int = SearchOptions.k,
        *,
        like: QueryImages = (),
        unlike: QueryImages = (),
        columns: str | Sequence[str] | None = None,
        offset: int = 0,
        max_distance: float | None = None,
        **options: Any,
    ) -> pa.Table:
        """Return the table of `search` for the images that each of `texts` describes.

        `query` is the text. The index needs the features of a two-tower model, such as SigLIP.
        """
        query_texts = parse_texts("texts", texts)
        request = SearchRequest(
            TextSearchOptions(k, **options), Page(offset, max_distance), columns, like, unlike
        )
        hits = self.read_snapshot(lambda view: view.search_texts(request, query_texts))
        for observer in search_observers:
            observer(self, (), query_texts, hits)
        return hits

    def match(
        self,
        images: QueryImages | None = None,
        k: int = SearchOptions.k,
        *,
        indexed: str | Sequence[str] | None = None,
        where: str | Sequence[str] = (),
        crop: CropInput | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> pa.Table:
        """Return up to `k` indexed images that each of `images` is verified to show.

        The columns are query, rank, path, label, inliers, coverage, mirrored, rotation, query_box
        and match_box. A query with no match has one row, whose `path` is null. The parameters are
        as in `search`. The index needs `keypoints`.
        """
        options = SearchOptions(k, where=where)  # type: ignore[arg-type]
        queries, region = (
            require_queries(images, indexed),
            None if crop is None else parse_crop(crop),
        )
        return self.read_snapshot(lambda view: view.match_images(options, queries, region, columns))

    def search_vectors(
        self, matrix: ArrayLike, k: int = SearchOptions.k, **options: Any
    ) -> pa.Table:
        """Return the table of `search` for the rows of `matrix`; `query` is the row index.

        In an index of images, a row is a stored vector, or raw descriptors from `cbir.describe`.
        """

        def run_search(view: SnapshotView) -> pa.Table:
            searcher = view.get_searcher(SearchOptions(k, **options))
            queries = create_vector_queries(searcher, matrix)
            return searcher.build_hit_table(
                searcher.search_on_threads(queries), np.arange(len(queries))
            )

        return self.read_snapshot(run_search)

    def classify(
        self,
        images: QueryImages,
        k: int = DEFAULT_VOTER_COUNT,
        *,
        labels: str | Sequence[str] | None = None,
        **options: Any,
    ) -> pa.Table:
        """Return the most frequent label in each image's top `k` hits: query, label, share.

        With `labels`, the index's two-tower model chooses one of those instead, with no search.
        `share` is then its probability among them.
        """
        query_images = list_queries(images)
        if labels is None:
            votes = [
                vote_on_label(self.search([image], k, **options)["label"].to_pylist())
                for image in query_images
            ]
        else:
            reject_changed_options(SearchOptions(k, **options), DEFAULT_VOTER_COUNT)
            votes = self._choose_labels(query_images, parse_labels(labels))
        columns = {
            "query": format_query_names(query_images),
            "label": pa.array([label for label, _ in votes], pa.string()),
            "share": pa.array([fraction for _, fraction in votes], pa.float64()),
        }
        return pa.table(columns)

    def evaluate(
        self,
        at: int | Sequence[int] = DEFAULT_CUTOFFS,
        *,
        exclude_self: bool = False,
        sample: int = DEFAULT_SAMPLE_SIZE,
        **options: Any,
    ) -> Evaluation:
        """Query with up to `sample` labelled images, and score the hits at the cut-offs `at`."""
        search_options = SearchOptions(**options)
        return self.read_snapshot(
            lambda view: evaluate_index(view.row_reader, search_options, at, exclude_self, sample)
        )

    def info(self) -> dict[str, Any]:
        manifest = self.snapshot.manifest
        return {
            "snapshot": manifest.snapshot_number,
            "images": manifest.image_count,
            "clusters": manifest.cluster_count,
            "probes": manifest.probe_counts[str(SearchOptions.k)],
            "features": manifest.settings.features or "vectors",
            "dimensions": manifest.dimension_count,
            "skipped": manifest.skipped_count,
            "source": self.snapshot.source,
            "created": manifest.created_at,
            "keypoints": bool(manifest.settings.keypoints_version),
        }

    def skipped(self) -> pa.Table:
        """Return the path and reason of each file that could not be indexed."""
        return self.read_snapshot(lambda view: view.snapshot.read_skipped())

    def files(self) -> pa.Table:
        """Return the data files: `path`, then the columns of the file list in docs/format.md.

        `path` is null if the file has a `deletion_vector`, since it must not be read without that.
        """
        root = self.snapshot.directory.location
        files = [file for file in self.snapshot.files if file.table != "models"]
        paths = [None if file.deletion_vector else f"{root}/{file.name}" for file in files]
        return build_file_table(files).add_column(0, "path", pa.array(paths, pa.string()))

    def paths(self, limit: int | None = None) -> list[str]:
        """Return up to `limit` indexed paths, in cluster order."""
        addresses = np.arange(len(self) if limit is None else min(limit, len(self)))
        return list(self.row_reader.read_paths(addresses).to_pylist())

    def locate(self, path: str) -> str:
        """Return the file path or URL of a hit's `path`."""
        return open_directory(self.snapshot.source).locate(str(path))

    def read_snapshot[Result](self, operation: Callable[[SnapshotView], Result]) -> Result:
        """Run `operation` on one snapshot. If a vacuum expired it, retry on the newest one."""
        while True:
            view = self._view
            try:
                return operation(view)
            except DamagedIndexError:
                directory, number = view.snapshot.directory, view.snapshot.manifest.snapshot_number
                if view is self._view and number in list_snapshot_numbers(directory):
                    raise
                if self._is_pinned:
                    Snapshot.open(directory, number)  # raises that it has expired
                    raise
                self.refresh()

    def _choose_labels(
        self, images: Sequence[QueryImage], labels: Sequence[str]
    ) -> list[tuple[str | None, float]]:
        def run_scoring(view: SnapshotView) -> Doubles:
            searcher = view.get_searcher(TextSearchOptions())
            encoder = searcher.snapshot.extractor.get_text_encoder()
            return score_labels(encoder, labels, read_queries(searcher, images).vectors)

        return [(labels[row.argmax()], row.max()) for row in self.read_snapshot(run_scoring)]
