"""The flow of `cbir audit`: count labels, search the index with its own rows, score, publish."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from cbir.filesystem import open_directory
from cbir.filesystem.locations import Location
from cbir.filesystem.output import JobOutput
from cbir.pipelines.audit.class_sizes import count_class_sizes
from cbir.pipelines.audit.image_table import add_image_scores, fit_residual_model
from cbir.pipelines.audit.queries import route_indexed_rows
from cbir.pipelines.audit.results import stage_results
from cbir.pipelines.audit.scoring import SCORED, score_hits
from cbir.pipelines.batch.knn import search_routed
from cbir.pipelines.batch.searchers import create_searcher
from cbir.pipelines.job import Job, JobSummary
from cbir.pipelines.operations import create_empty_dataset
from cbir.ranking.neighbourhoods import NEIGHBOUR_COUNT
from cbir.search.searcher import GraphSearchOptions
from cbir.store.snapshot import Snapshot


@dataclass(frozen=True)
class AuditSummary(JobSummary):
    snapshot: int
    images: int
    labelled: int
    disputed: int  # labelled images whose `suggested_label` is another label
    unmeasured: int  # images with no `blur_score`; 0 for an index of vectors
    # The worst rows for each score. Rounding differs between executors, so it is not compared.
    preview: dict[str, pa.Table] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "snapshot": self.snapshot,
            "images": self.images,
            "labelled": self.labelled,
            "disputed": self.disputed,
            "unmeasured": self.unmeasured,
        } | super().to_dict()


def run_audit(
    job: Job, snapshot: Snapshot, output_location: Location, where: str | Sequence[str]
) -> AuditSummary:
    """Only the rows that match `where` are scored, and only they are neighbours."""
    conditions: Any = where  # the options validate it
    # One of the hits is the image itself, or its first copy.
    options = GraphSearchOptions(k=NEIGHBOUR_COUNT + 1, rerank="none", where=conditions)
    searcher = create_searcher(snapshot, options)
    output = JobOutput(open_directory(output_location), "audit")
    output.check_directory()
    with job.open_executor(), output.clean_up_staged_files():
        executor = job.executor
        job.start_stage("count", "Counting labels")
        class_sizes = executor.broadcast(count_class_sizes(executor, searcher))
        job.start_stage("route", "Reading vectors")
        routed = route_indexed_rows(executor, searcher)
        if searcher.conditions and not routed.query_count:
            job.progress.report_warning("no indexed row meets the conditions of `where`")
        with job.track_stage("score", "Scoring", routed.query_count) as counter:
            rows, plan, residual_model = create_empty_dataset(executor, SCORED), None, None
            if routed.query_count:
                score_group = partial(score_hits, class_sizes)
                rows, plan = search_routed(executor, searcher, routed, score_group, SCORED, counter)
            if routed.query_count and snapshot.has_images:
                residual_model = executor.broadcast(fit_residual_model(snapshot))
                rows = add_image_scores(
                    executor, snapshot, rows, routed.query_count, residual_model
                )
            results = stage_results(executor, rows, output)
        for handle in filter(None, (class_sizes, plan, residual_model)):
            handle.destroy()
        job.start_stage("publish")
        output.publish_results(results.file_names)
    return AuditSummary(
        snapshot=snapshot.manifest.snapshot_number,
        images=results.row_count,
        labelled=results.labelled_count,
        disputed=results.disputed_count,
        unmeasured=results.unmeasured_count if snapshot.has_images else 0,
        preview=results.preview,
        **job.summarize_stages(),
    )
