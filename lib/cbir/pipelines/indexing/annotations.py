"""Give the images of containers the label and the metadata of their samples."""

import pyarrow as pa
import pyarrow.compute as pc

from cbir.executors.base import Dataset, Executor, Tables
from cbir.pipelines.operations import Column, map_tables, set_columns, take_first_by_key
from cbir.sources.containers.names import get_sample_keys, get_stems

_SAMPLE = pa.field("sample", pa.string())
_USED_COLUMN = pa.schema([("name", pa.string())])


def join_annotations(
    executor: Executor, images: Dataset, members: Dataset, partition_count: int
) -> Dataset:
    """Return `images` with the values of `members`, which are those of a `ContainerSet`.

    A join, because an archive can hold a sample's sidecars anywhere.
    """
    metadata_fields = [field for field in members.schema if field.name == "metadata"]
    names = ["path", "priority", "label", *(field.name for field in metadata_fields)]

    def add_sample_keys(rows: Dataset) -> Dataset:
        return map_tables(
            executor,
            rows,
            lambda table: set_columns(table, sample=get_sample_keys(table["path"])),
            rows.schema.append(_SAMPLE),
        )

    datasets = list(map(add_sample_keys, [images, executor.select_columns(members, names)]))
    output_schema = pa.schema([*images.schema, *metadata_fields])
    rows = executor.cogroup(datasets, "sample", partition_count, attach_annotations, output_schema)
    return _drop_unused_columns(executor, executor.materialize(rows)) if metadata_fields else rows


def attach_annotations(images: pa.Table, members: pa.Table) -> Tables:
    """For `a.b.jpg`, a value comes from `a.b.cls`, or else `a.b.json`, or else `a.cls`."""
    members = members.sort_by("priority")
    members = take_first_by_key(members, members["path"]).sort_by("path")
    member_stems, image_stems = get_stems(members["path"]), get_stems(images["path"])

    def look_up_values(column: Column) -> Column:
        stems, values = member_stems.filter(column.is_valid()), column.drop_null()
        indices = pc.coalesce(pc.index_in(image_stems, stems), pc.index_in(images["sample"], stems))
        return values.take(indices)

    columns = {"label": pc.coalesce(look_up_values(members["label"]), images["label"])}
    if "metadata" in members.column_names:
        values = members.select(["metadata"]).flatten().columns
        columns["metadata"] = pa.table(
            list(map(look_up_values, values)), members["metadata"].type.names
        ).to_struct_array()
    if images:
        yield set_columns(images, **columns)


def _drop_unused_columns(executor: Executor, rows: Dataset) -> Dataset:
    """A file such as `dataset_info.json` looks like a sidecar, but belongs to no image."""

    def list_used_columns(table: pa.Table) -> pa.Table:
        values = pa.Table.from_struct_array(table["metadata"])
        names = [name for name in values.column_names if values[name].null_count < len(values)]
        return pa.table([names], schema=_USED_COLUMN)

    metadata = executor.select_columns(rows, ["metadata"])
    used_names = set(
        executor.collect(map_tables(executor, metadata, list_used_columns, _USED_COLUMN))[
            "name"
        ].to_pylist()
    )
    fields = [field for field in rows.schema.field("metadata").type if field.name in used_names]
    other_fields = [field for field in rows.schema if field.name != "metadata"]
    # The cast to a struct of fewer fields drops the others.
    output_schema = pa.schema(
        [*other_fields, *([("metadata", pa.struct(fields))] if fields else [])]
    )
    return executor.map_partitions(rows, iter, output_schema)
