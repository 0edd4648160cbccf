"""Read an index with only the standard library and pyarrow, as docs/format.md describes."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def read_manifest(index_directory, snapshot_number=None):
    directory = Path(index_directory, "snapshots")
    numbers = (int(path.stem) for path in directory.glob("[0-9]*.json"))
    snapshot_number = snapshot_number or max(numbers)
    return json.loads((directory / f"{snapshot_number}.json").read_text())


def format_manifest(fields):
    """Return the text of a manifest, with the checksum of `fields` if its format has one."""
    if "checksum" in fields:
        covered = {key: value for key, value in fields.items() if key != "checksum"}
        text = json.dumps(covered, sort_keys=True, separators=(",", ":"))
        fields = covered | {"checksum": hashlib.sha256(text.encode()).hexdigest()}
    return json.dumps(fields, indent=1)


def read_parquet(path):
    with open(path, "rb") as stream:
        return pq.ParquetFile(stream).read()


def get_file_list_key(manifest):
    return "files" if manifest["format"] == 1 else "file_list"


def get_file_list_name(manifest):
    return manifest[get_file_list_key(manifest)]


def read_file_rows(index_directory, table_name):
    file_list_path = Path(index_directory, get_file_list_name(read_manifest(index_directory)))
    return [row for row in read_parquet(file_list_path).to_pylist() if row["table"] == table_name]


def list_table_files(index_directory, table_name):
    return [
        Path(index_directory, row["name"]) for row in read_file_rows(index_directory, table_name)
    ]


def read_live_rows(index_directory, file_row):
    """Return the rows of a file of the vectors table that are not deleted, with their cluster."""
    table = read_parquet(Path(index_directory, file_row["name"]))
    table = table.append_column("cluster", [[file_row["cluster"]] * len(table)])
    bits = "".join(f"{byte:08b}" for byte in file_row.get("deletion_vector") or b"")
    return table.filter([bits[index : index + 1] != "1" for index in range(len(table))])


def read_vector_rows(index_directory):
    """Return the vectors table in path order, with each row's cluster."""
    file_rows = read_file_rows(index_directory, "vectors")
    tables = [read_live_rows(index_directory, file_row) for file_row in file_rows]
    return pa.concat_tables(tables).sort_by("path")


def read_vectors(index_directory):
    table = read_vector_rows(index_directory)
    return table["path"].to_pylist(), np.array(table["vector"].to_pylist(), np.float32)


def read_descriptors(index_directory):
    """Map each image path to its raw descriptors."""
    paths = list_table_files(index_directory, "images")
    columns = {path: read_parquet(path)["descriptors"] for path in paths}
    rows = read_vector_rows(index_directory).select(["path", "part", "row"]).to_pylist()
    return {
        row["path"]: columns[Path(index_directory, row["part"])][row["row"]].values.to_numpy()
        for row in rows
    }


def read_tree(directory):
    """Map the relative path of each file under `directory` to its bytes."""
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}
