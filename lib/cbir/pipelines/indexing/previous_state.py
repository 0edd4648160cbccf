"""The rows of the snapshot that a run updates."""

from dataclasses import dataclass

import pyarrow as pa

from cbir.executors.base import Dataset, Executor
from cbir.images.decode import DECODER_VERSION
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.operations import create_empty_dataset, map_tables, set_columns
from cbir.pipelines.snapshot_tables import (
    STORED_POSITION,
    get_metadata_fields,
    read_skipped,
    read_stored_rows,
)
from cbir.store import schema
from cbir.store.hashing import compute_digests

PREVIOUS_ROW = pa.schema([*schema.VECTOR_ROW, *STORED_POSITION])


@dataclass(frozen=True)
class PreviousState:
    rows: Dataset  # `PREVIOUS_ROW`
    skipped: Dataset  # `schema.SKIPPED`
    row_count: int = 0
    skipped_count: int = 0
    has_old_decoder: bool = False


def read_previous_state(executor: Executor, plan: IndexPlan) -> PreviousState:
    if not (base := plan.base):
        return PreviousState(
            create_empty_dataset(executor, PREVIOUS_ROW),
            create_empty_dataset(executor, schema.SKIPPED),
        )
    if base.manifest.format_version == 1:
        columns = pa.schema([*schema.VECTOR_ROW, *get_metadata_fields(base)])
        rows = read_stored_rows(executor, base, columns)
        rows = map_tables(executor, rows, _reset_digests, PREVIOUS_ROW)
    else:
        rows = read_stored_rows(executor, base, schema.VECTOR_ROW)
    return PreviousState(
        executor.materialize(rows) if base.has_images else rows,  # images are joined twice
        read_skipped(executor, base),
        base.manifest.image_count,
        base.manifest.skipped_count,
        base.has_images and base.manifest.settings.decoder_version != DECODER_VERSION,
    )


def _reset_digests(rows: pa.Table) -> pa.Table:
    """Format 1 leaves the function of `digest` to the writer, so a stored one is not comparable."""
    return set_columns(rows, digest=compute_digests(rows))
