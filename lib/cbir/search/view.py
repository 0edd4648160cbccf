"""The searches of one snapshot, from a caller's queries to a table of hits."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import pyarrow as pa

from cbir.config import SearchOptions
from cbir.images.crop import Crop
from cbir.search.columns import parse_columns
from cbir.search.indexed import QueryImage
from cbir.search.inputs import (
    QueryImages,
    embed_examples,
    format_query_names,
    list_queries,
    read_queries,
)
from cbir.search.matcher import MATCH, Matcher, match_images
from cbir.search.paging import Page, search_page
from cbir.search.searcher import HIT, Queries, Searcher
from cbir.store.rows import RowReader

_MAX_CACHED_SEARCHER_COUNT = 64


class SearchRequest(NamedTuple):
    options: SearchOptions
    page: Page
    columns: str | Sequence[str] | None
    like: QueryImages
    unlike: QueryImages


class SnapshotView:
    """Successive searches usually have equal options, and then share their setup."""

    def __init__(self, row_reader: RowReader, thread_count: int) -> None:
        self.row_reader, self.snapshot = row_reader, row_reader.snapshot
        add_cache = lru_cache(_MAX_CACHED_SEARCHER_COUNT, typed=True)
        self.get_searcher = add_cache(partial(Searcher, row_reader, thread_count=thread_count))
        self._get_matcher = add_cache(partial(Matcher, row_reader))

    def search_images(
        self, request: SearchRequest, images: Sequence[QueryImage], crop: Crop | None
    ) -> pa.Table:
        return self._run_search(
            request, partial(read_queries, images=images, crop=crop), format_query_names(images)
        )

    def search_texts(self, request: SearchRequest, texts: Sequence[str]) -> pa.Table:
        def embed_texts(searcher: Searcher) -> Queries:
            return Queries(searcher.snapshot.extractor.get_text_encoder().embed_texts(texts))

        return self._run_search(request, embed_texts, pa.array(texts, pa.string()))

    def match_images(
        self,
        options: SearchOptions,
        images: Sequence[QueryImage],
        crop: Crop | None,
        column_names: str | Sequence[str] | None,
    ) -> pa.Table:
        matcher = self._get_matcher(options.k, options.where)
        columns = parse_columns(column_names, self.snapshot.manifest, MATCH.names)
        results = match_images(matcher, images, crop)
        return matcher.build_match_table(format_query_names(images).to_pylist(), results, columns)

    def _run_search(
        self, request: SearchRequest, create_queries: Callable[[Searcher], Queries], names: pa.Array
    ) -> pa.Table:
        searcher = self.get_searcher(request.options)
        columns = parse_columns(request.columns, self.snapshot.manifest, HIT.names)
        queries, refined_queries = create_queries(searcher), None
        examples = list_queries(request.like), list_queries(request.unlike)
        if any(examples):
            vectors = (embed_examples(searcher, images) for images in examples)
            refined_queries = searcher.refine_queries(queries, *vectors)
        hits = search_page(
            self.get_searcher, request.options, request.page, queries, refined_queries
        )
        return searcher.build_hit_table(hits, names, columns)
