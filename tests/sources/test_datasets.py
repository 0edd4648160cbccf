from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbir.errors import CbirError
from cbir.filesystem import open_directory
from cbir.sources.datasets import append_partition_columns, list_parquet_files, parse_partitions


def read_dataset(directory):
    names = list_parquet_files(open_directory(directory))
    partitions = parse_partitions(names, str(directory))
    return pa.concat_tables(
        append_partition_columns(pq.ParquetFile(directory / name).read(), partitions[name])
        for name in names
    )


def test_partition_columns_round_trip(tmp_path):
    table = pa.table(
        {
            "id": [1, 2, 3],
            "label": ["007", "12", None],
            "city": ["a/b=c", "São Paulo 100%", "NA"],
            "_year": [2019, None, -5],
            "day of shoot": [date(2020, 1, day) for day in (1, 2, 3)],
            "score": [0.5, 1.25, 2.0],
            "good": [True, False, True],
        }
    )
    pq.write_to_dataset(table, tmp_path, table.column_names[1:], basename_template="x={i}.parquet")
    (tmp_path / "_temporary").mkdir()
    pq.write_table(table, tmp_path / "_temporary/part.parquet")
    assert read_dataset(tmp_path).sort_by("id") == table


def test_stored_column_overrides_its_partition_value(tmp_path):
    (tmp_path / "label=cat").mkdir()
    table = pa.table({"Label": ["Cat"]})
    pq.write_table(table, tmp_path / "label=cat/part.parquet")
    assert read_dataset(tmp_path) == table


def test_ambiguous_partition_value_is_reported():
    with pytest.raises(CbirError, match="partition value of table: '01-02-2024' may have its day"):
        parse_partitions(["day=01-02-2024/part.parquet"], "table")


@pytest.mark.parametrize(
    ("table_format", "log_file", "data_directory"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json", "year=2020/label=cat"),
        ("Apache Iceberg", "metadata/v1.metadata.json", "data/label=cat"),
        ("Apache Hudi", ".hoodie/hoodie.properties", "label=cat"),
    ],
)
def test_table_format_with_a_log_is_rejected(tmp_path, table_format, log_file, data_directory):
    root = tmp_path / "table"
    (root / data_directory).mkdir(parents=True)
    pq.write_table(pa.table({"id": [1]}), root / data_directory / "part.parquet")
    assert list_parquet_files(open_directory(root / data_directory)) == ["part.parquet"]
    (root / log_file).parent.mkdir()
    (root / log_file).write_text("{}")
    for directory in (tmp_path, root, root / data_directory):
        with pytest.raises(CbirError, match=f"^{root} is a table in {table_format} format"):
            list_parquet_files(open_directory(directory))
