"""Open a job's text queries, embed them, and route each to the clusters that it probes."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from cbir.executors.base import Counter, Dataset, Executor, Tables, pad_columns
from cbir.features.neural.text import TEXT_BATCH_SIZE
from cbir.pipelines.batch.blocks import ROUTED, route_queries
from cbir.pipelines.batch.routed import RoutedQueries, compute_routes
from cbir.pipelines.batch.searchers import create_searcher, precount_matching_rows
from cbir.pipelines.inputs import TableSource
from cbir.pipelines.job import Job
from cbir.pipelines.model_sharing import share_model
from cbir.pipelines.operations import choose_partition_count
from cbir.search.searcher import Queries, Searcher
from cbir.sources.tables import select_texts

_TEXTS_PER_TASK = 2000
_NAMED_TEXT = pa.schema([("name", pa.string()), ("text", pa.string())])


def route_text_source(job: Job, searcher: Searcher, source: TableSource) -> RoutedQueries:
    """Route each distinct `text` of `source`. A query is named by its text."""
    executor, row_count = job.executor, source.count_rows()

    def list_distinct(rows: pa.Table) -> Tables:
        texts = pc.unique(rows["text"]).sort()
        yield pa.table([texts, texts], schema=_NAMED_TEXT)

    with job.track_stage("describe", "Embedding texts", row_count) as counter:
        rows = source.read_rows(executor, partial(select_texts, table_name=source.name))
        task_count = choose_partition_count(executor, row_count, _TEXTS_PER_TASK, TEXT_BATCH_SIZE)
        rows = executor.cogroup([rows], "text", task_count, list_distinct, _NAMED_TEXT)
        return route_texts(executor, searcher, rows, row_count, counter)


def route_texts(
    executor: Executor,
    searcher: Searcher,
    rows: Dataset,
    query_count: int | None = None,
    counter: Counter | None = None,
) -> RoutedQueries:
    """Embed and route `rows` of `name` and `text`. An invalid text is skipped, with its reason."""
    snapshot, options = searcher.snapshot, searcher.options
    matching_counts = precount_matching_rows(executor, searcher, query_count)

    def route_batches(tables: Tables, failures: list[pa.Table]) -> Tables:
        searcher = create_searcher(snapshot, options, matching_counts)
        for batch in (batch for table in tables for batch in table.to_batches(TEXT_BATCH_SIZE)):
            vectors, reasons = encoder.encode_texts(batch["text"].fill_null("").to_pylist())
            records = pa.table({"name": batch["name"], "reason": pa.array(reasons, pa.string())})
            is_valid = records["reason"].is_null()
            yield from route_queries(searcher, records.filter(is_valid), Queries(vectors))
            failures.append(pad_columns(records.filter(pc.invert(is_valid)), ROUTED))
            if counter:
                counter.add(len(batch))

    with share_model(executor, snapshot.extractor.get_text_encoder()) as encoder:
        return compute_routes(executor, rows, route_batches)
