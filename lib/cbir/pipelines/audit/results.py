"""Write the scored rows, and return to the driver only their counts and the worst of them."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cbir.executors.base import Dataset, Executor, Tables, group_tables, pad_columns
from cbir.filesystem.output import JobOutput
from cbir.pipelines.audit.scoring import AUDIT_ROW, SCORE_NAMES, SCORED
from cbir.pipelines.operations import take_first_by_key

PREVIEW_ROW_COUNT = 24  # for each score

_FILE_BYTES = 64 << 20
_COUNT_NAMES = ("row_count", "labelled_count", "disputed_count", "unmeasured_count")
# A row is either a staged file with its counts, or one of the worst rows of a file.
_TASK_RESULT = pa.schema(
    [("file_name", pa.string()), *((name, pa.int64()) for name in _COUNT_NAMES), *SCORED]
)


class StagedResults(NamedTuple):
    file_names: list[str]
    preview: dict[str, pa.Table]  # by score name: `SCORED` rows, the worst first
    row_count: int
    labelled_count: int
    disputed_count: int
    unmeasured_count: int


def stage_results(executor: Executor, rows: Dataset, output: JobOutput) -> StagedResults:
    def stage_files(tables: Tables) -> Tables:
        for table in group_tables(tables, _FILE_BYTES):
            is_disputed = pc.not_equal(table["label"], table["suggested_label"])
            file = {
                "file_name": output.stage_table(table.select(AUDIT_ROW.names)),
                "row_count": len(table),
                "labelled_count": pc.count(table["label"]).as_py(),
                "disputed_count": pc.sum(is_disputed, min_count=0).as_py(),
                "unmeasured_count": table["blur_score"].null_count,
            }
            yield pa.Table.from_pylist([file], _TASK_RESULT)
            for score_name in SCORE_NAMES:
                yield pad_columns(_select_worst(table, score_name), _TASK_RESULT)

    results = executor.collect(executor.map_partitions(rows, stage_files, _TASK_RESULT))
    file_names = results["file_name"].drop_null().to_pylist()
    return StagedResults(
        file_names or [output.stage_table(AUDIT_ROW.empty_table())],
        {name: _select_worst(results.select(SCORED.names), name) for name in SCORE_NAMES},
        *(sum(results[name].drop_null().to_pylist()) for name in _COUNT_NAMES),
    )


def _select_worst(rows: pa.Table, score_name: str) -> pa.Table:
    """Return the rows with the highest `score_name`. One row represents all identical files."""
    rows = rows.filter(rows[score_name].is_valid())
    rows = rows.sort_by([(score_name, "descending"), ("path", "ascending")])
    return take_first_by_key(rows, rows["hash"])[:PREVIEW_ROW_COUNT]
