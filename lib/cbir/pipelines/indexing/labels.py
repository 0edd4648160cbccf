"""Join the `label` and `metadata` of a user's table to the images that its paths refer to."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from cbir.errors import CbirError
from cbir.executors.base import Dataset, Executor, Tables
from cbir.formatting import format_count
from cbir.pipelines.inputs import TableSource, read_path_table
from cbir.pipelines.job import Job
from cbir.pipelines.operations import (
    aggregate_rows,
    build_table,
    choose_partition_count,
    collect_smallest,
    count_rows,
    count_values,
    filter_by_value,
    find_repeated_value,
    join_keys,
    map_tables,
    set_columns,
    take_first_by_key,
)
from cbir.sources.path_resolution import BaseMatches, choose_bases, interpret_path
from cbir.store.hashing import compute_digests

_EXAMPLE_COUNT = 3
_BASE_COLUMNS = ["style", "base", "prefix"]
# `written` is a path as the table spells it, and `path` an image that it may refer to.
_INTERPRETATION = pa.schema(
    [
        ("written", pa.string()),
        ("rank", pa.int32()),
        ("path", pa.string()),
        ("style", pa.string()),
        ("base", pa.int32()),
        ("prefix", pa.string()),
        ("is_guess", pa.bool_()),
    ]
)
_MATCH_FIELDS = [("written", pa.string()), ("is_guess", pa.bool_()), ("is_matched", pa.bool_())]


def join_metadata(
    job: Job, images: Dataset, partition_count: int, table: TableSource, root: str
) -> Dataset:
    """Return `images` with the values of `table`, whose columns replace any of the same name.

    A null label leaves the image's as it is.
    """
    executor, table_name = job.executor, table.name
    rows = read_path_table(executor, table)
    value_fields = [field for field in rows.schema if field.name != "path"]
    if not value_fields:
        return images
    job.start_stage("metadata")
    partition_count = max(partition_count, choose_partition_count(executor, table.count_rows()))
    rows = _match_rows(
        executor, executor.materialize(rows), images, partition_count, root, table_name
    )
    _report_unmatched(job, rows, images, table_name)
    matched = filter_by_value(executor, rows, "is_matched", True)
    join = partial(_attach_values, table_name=table_name)
    output_schema = _attach_columns(images.schema.empty_table(), rows.schema.empty_table()).schema
    return executor.materialize(
        executor.cogroup([images, matched], "path", partition_count, join, output_schema)
    )


def _match_rows(
    executor: Executor,
    rows: Dataset,
    images: Dataset,
    partition_count: int,
    root: str,
    table_name: str,
) -> Dataset:
    """Return `rows` with `_MATCH_FIELDS`, and with `path` set to the image of each matched row."""
    interpret = partial(_interpret_paths, root=root, table_directory=table_name.rpartition("/")[0])
    paths = executor.select_columns(rows, ["path"])
    datasets = [
        map_tables(executor, paths, interpret, _INTERPRETATION),
        executor.select_columns(images, ["path"]),
    ]
    candidates = executor.cogroup(
        datasets, "path", partition_count, _filter_existing, _INTERPRETATION
    )
    candidates = executor.materialize(candidates)
    groups = aggregate_rows(executor, candidates, _BASE_COLUMNS, [("written", "min")])
    columns = groups.select([*_BASE_COLUMNS, "count", "written"]).to_pydict().values()
    bases = choose_bases(map(BaseMatches, *columns, strict=True), root, table_name)

    output_schema = pa.schema([*rows.schema, *_MATCH_FIELDS])
    choose = partial(_choose_interpretations, bases=bases)
    rows = executor.cogroup(
        [rows, candidates], ["path", "written"], partition_count, choose, output_schema
    )
    return executor.materialize(
        executor.cogroup([rows], "path", partition_count, _reject_guesses, output_schema)
    )


def _interpret_paths(rows: pa.Table, root: str, table_directory: str) -> pa.Table:
    interpretations = (
        (written, rank, *interpretation)
        for written in pc.unique(rows["path"]).to_pylist()
        for rank, interpretation in enumerate(interpret_path(root, table_directory, written))
    )
    return build_table(interpretations, _INTERPRETATION)


def _filter_existing(interpretations: pa.Table, images: pa.Table) -> Tables:
    rows = interpretations.filter(pc.is_in(interpretations["path"], images["path"]))
    yield take_first_by_key(rows, join_keys(rows, ["written", "rank"]))


def _choose_interpretations(
    rows: pa.Table, candidates: pa.Table, bases: Sequence[BaseMatches]
) -> Tables:
    """Give each row its first interpretation that uses one of `bases`."""
    base_rows = build_table((base[:3] for base in bases), candidates.select(_BASE_COLUMNS).schema)
    has_base = pc.is_in(join_keys(candidates, _BASE_COLUMNS), join_keys(base_rows, _BASE_COLUMNS))
    candidates = candidates.filter(has_base).sort_by("rank")
    matches = candidates.take(pc.index_in(rows["path"], candidates["written"]))
    yield set_columns(
        rows,
        written=rows["path"],
        path=pc.coalesce(matches["path"], rows["path"]),
        is_guess=matches["is_guess"].fill_null(True),
        is_matched=matches["path"].is_valid(),
    )


def _reject_guesses(rows: pa.Table) -> Tables:
    """A row that names an image exactly wins over one that may be another file's.

    That other file is in another directory of the source's name, or differs in Unicode form.
    """
    has_exact_row = pc.is_in(rows["path"], rows["path"].filter(pc.invert(rows["is_guess"])))
    is_rejected = pc.and_(rows["is_guess"], has_exact_row)
    yield set_columns(rows, is_matched=pc.and_not(rows["is_matched"], is_rejected))


def _attach_values(images: pa.Table, rows: pa.Table, table_name: str) -> Tables:
    keys = join_keys(set_columns(rows, digest=compute_digests(rows)), ["path", "digest"])
    rows = take_first_by_key(rows, keys)
    if repeated := find_repeated_value(rows["path"]):
        raise CbirError(
            f"{table_name} has {repeated[1]} rows that disagree about {repeated[0]}; keep one"
        )
    yield _attach_columns(images, rows.take(pc.index_in(images["path"], rows["path"])))


def _attach_columns(images: pa.Table, rows: pa.Table) -> pa.Table:
    values = {name: rows[name] for name in ("label", "metadata") if name in rows.column_names}
    if "label" in values and "label" in images.column_names:
        values["label"] = pc.coalesce(values["label"], images["label"])
    if "metadata" in values and "metadata" in images.column_names:
        columns = {
            name: pc.struct_field(table["metadata"], [name])
            for table in (images, rows)
            for name in table["metadata"].type.names
        }
        values["metadata"] = pa.table(columns).to_struct_array()
    return set_columns(images, **values)


def _report_unmatched(job: Job, rows: Dataset, images: Dataset, table_name: str) -> None:
    executor = job.executor
    counts = count_values(executor, rows, "is_matched")
    if not (unmatched_count := counts[False]):
        return
    unmatched = filter_by_value(executor, rows, "is_matched", False)
    examples = ", ".join(
        collect_smallest(executor, unmatched, "written", _EXAMPLE_COUNT)["written"].to_pylist()
    )
    if not counts[True] and count_rows(executor, images):
        raise CbirError(
            f"no row of {table_name} matches an image (it has {examples}); write its paths "
            "relative to SOURCE"
        )
    verb = "matches" if unmatched_count == 1 else "match"
    job.progress.report_warning(
        f"{format_count(unmatched_count, 'row')} of {table_name} {verb} no indexed image, such as "
        f"{examples}"
    )
