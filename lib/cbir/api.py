"""The jobs as Python functions: each chooses an executor and runs a pipeline."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cbir.config import IndexOptions, SearchOptions
from cbir.errors import UsageError
from cbir.executors.selection import ExecutorFactory
from cbir.filesystem import open_directory
from cbir.filesystem.locations import Location
from cbir.pipelines.audit.pipeline import AuditSummary, run_audit
from cbir.pipelines.batch.pipeline import BatchSummary, choose_query_kind, run_batch
from cbir.pipelines.dedup.pipeline import DuplicatesSummary, run_dedup
from cbir.pipelines.indexing.pipeline import IndexSummary, run_indexing
from cbir.pipelines.job import Job
from cbir.pipelines.match.pipeline import reject_search_settings, run_batch_match
from cbir.store.snapshot import Snapshot

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def build(
    source: Location | DataFrame,
    index: Location,
    *,
    workers: int | None = None,
    spark: SparkSession | None = None,
    master: str | None = None,
    remote: str | None = None,
    **options: Any,
) -> IndexSummary:
    """Create `index` from `source`, or update it, as `cbir index` does.

    `options` are the fields of `cbir.config.IndexOptions`. The job runs on `spark` or the active
    session, and leaves it running; or on a new session on `master` or the Spark Connect server
    `remote`; or else in `workers` local processes. For a DataFrame, see `cbir.spark.build`.
    """
    if isinstance(source, list | tuple):
        raise UsageError("`source` is a list; give one directory, container or table of paths")
    if not isinstance(source, str | bytes | os.PathLike):
        from cbir.spark import indexing

        if workers:
            raise UsageError("`workers` applies to the local executor, and a DataFrame needs Spark")
        return indexing.build(source, index, **options)
    factory = ExecutorFactory.from_keywords(workers, spark, master, remote)
    with factory.start_if_submitted():
        return run_indexing(Job(factory), source, index, IndexOptions(**options))


def batch(
    index: Location,
    queries: Location,
    out: Location,
    *,
    vectors: bool = False,
    match: bool = False,
    text: bool = False,
    containers: bool = False,
    columns: str | Sequence[str] | None = None,
    snapshot: int | None = None,
    workers: int | None = None,
    spark: SparkSession | None = None,
    master: str | None = None,
    remote: str | None = None,
    **options: Any,
) -> BatchSummary:
    """Write the hits of all `queries` to the Parquet directory `out`, as `cbir batch` does.

    `options` are the fields of `SearchOptions`. With `match`, the rows and the keywords are those
    of `Index.match`. With `text`, `queries` is a table with a `text` column. The executor is chosen
    as in `build`.
    """
    if isinstance(queries, list | tuple):
        raise UsageError("`queries` is a list; give one directory or file, or use `cbir.Index`")
    factory = ExecutorFactory.from_keywords(workers, spark, master, remote)
    job, search_options = Job(factory), SearchOptions(**options)
    if match:
        reject_search_settings({*options, *["vectors"] * vectors, *["text"] * text}, "")
    query_kind = choose_query_kind("", vectors=vectors, text=text, containers=containers)
    with factory.start_if_submitted():
        opened = Snapshot.open(open_directory(index), snapshot)
        if match:
            return run_batch_match(
                job,
                opened,
                queries,
                out,
                search_options,
                reads_containers=containers,
                column_names=columns,
            )
        return run_batch(
            job,
            opened,
            queries,
            out,
            search_options,
            query_kind=query_kind,
            column_names=columns,
            reads_containers=containers,
        )


def duplicates(
    index: Location,
    out: Location,
    *,
    against: Location | None = None,
    edited: bool = False,
    containers: bool = False,
    where: str | Sequence[str] = (),
    snapshot: int | None = None,
    workers: int | None = None,
    spark: SparkSession | None = None,
    master: str | None = None,
    remote: str | None = None,
) -> DuplicatesSummary:
    """Write the groups of copies to the Parquet directory `out`, as `cbir duplicates` does.

    With `edited`, groups also have edited versions. The executor is chosen as in `build`.
    """
    factory = ExecutorFactory.from_keywords(workers, spark, master, remote)
    job, conditions = Job(factory), where if isinstance(where, str) else tuple(where)
    with factory.start_if_submitted():
        opened = Snapshot.open(open_directory(index), snapshot)
        return run_dedup(
            job,
            opened,
            out,
            against=against,
            where=conditions,
            edited=edited,
            reads_containers=containers,
        )


def audit(
    index: Location,
    out: Location,
    *,
    where: str | Sequence[str] = (),
    snapshot: int | None = None,
    workers: int | None = None,
    spark: SparkSession | None = None,
    master: str | None = None,
    remote: str | None = None,
) -> AuditSummary:
    """Write each image's mislabel, outlier and blur scores to `out`, as `cbir audit` does.

    The executor is chosen as in `build`.
    """
    factory = ExecutorFactory.from_keywords(workers, spark, master, remote)
    with factory.start_if_submitted():
        return run_audit(Job(factory), Snapshot.open(open_directory(index), snapshot), out, where)
