import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbir.errors import CbirError
from cbir.filesystem import open_directory
from cbir.filesystem.output import JobOutput
from tests import stored


def publish_value(output_directory, value, is_file_missing=False, job_name="hits"):
    output = JobOutput(open_directory(output_directory), job_name)
    output.check_directory()
    with output.clean_up_staged_files():
        output.stage_table(pa.table({"x": [-1]}))  # from a failed task attempt
        stem = output.stage_table(pa.table({"x": [value]}))
        output.publish_results([f"{stem}-missing" if is_file_missing else stem])


def test_results_are_replaced_only_on_success(tmp_path):
    publish_value(tmp_path, 1)
    original_tree = stored.read_tree(tmp_path)
    with pytest.raises(CbirError, match="cannot see"):
        publish_value(tmp_path, 2, is_file_missing=True)
    assert stored.read_tree(tmp_path) == original_tree
    publish_value(tmp_path, 3)
    assert pq.read_table(tmp_path).to_pydict() == {"x": [3]}


@pytest.mark.parametrize("name", ["part-0.parquet", "notes/a.txt", "_staging/foreign"])
def test_directory_with_foreign_files_is_rejected(tmp_path, name):
    open_directory(tmp_path).write(name, b"foreign")
    with pytest.raises(CbirError, match=name):
        publish_value(tmp_path, 1)
    assert stored.read_tree(tmp_path) == {name: b"foreign"}


def test_results_of_another_job_are_foreign_files(tmp_path):
    publish_value(tmp_path, 1, job_name="duplicates")
    with pytest.raises(CbirError, match="other files"):
        publish_value(tmp_path, 2)
