"""The jobs through spark-submit, from the zip, on separate executors and against a bucket."""

import os
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq

import cbir
from cbir.filesystem import open_directory
from tests import stored
from tests.data import REPOSITORY_ROOT
from tests.spark_sessions import SPARK_HOME, SUBMIT_VARIABLES

# All launchers run in one application, since starting the cluster is most of the time.
JOBS_SCRIPT = """
import runpy, sys
from cbir.executors.selection import ExecutorFactory

jobs, source, index, output = sys.argv[1:]
with ExecutorFactory().start_if_submitted():
    for sys.argv in (
        [f"{jobs}/index.py", source, index, "--features", "hsv,edges", "--format", "json"],
        [f"{jobs}/batch_query.py", index, source, output, "--probes", "all", "--rerank", "none"],
        [f"{jobs}/duplicates.py", index, f"{output}-groups", "--where", "label = none"],
    ):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            assert stop.code == 0
"""


def test_packaged_jobs_survive_killed_workers(s3, small_collection, tmp_path):
    source, files = small_collection[0], stored.read_tree(small_collection[0])
    remote_source, index, output = (f"{s3}/cluster/{name}" for name in ("photos", "index", "hits"))
    for name, data in files.items():
        open_directory(remote_source).write(name, data)
    subprocess.run(
        [REPOSITORY_ROOT / "scripts/package"], env=os.environ | {"DIST": str(tmp_path)}, check=True
    )
    (home := tmp_path / "spark").mkdir()  # a standalone worker writes its logs under SPARK_HOME
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(SPARK_HOME / name)
    (tmp_path / "jobs.py").write_text(JOBS_SCRIPT)

    command = [
        home / "bin/spark-submit",
        "--master",
        "local-cluster[2,1,1024]",
        "--py-files",
        "cbir.zip",
    ]
    command += ["--conf", "spark.driver.host=127.0.0.1", "--conf", "spark.ui.enabled=false"]
    command += ["jobs.py", REPOSITORY_ROOT / "jobs", remote_source, index, output]
    variables = SUBMIT_VARIABLES | {"SPARK_HOME": str(home), "KILL_WORKERS": "1"}
    variables |= {
        "PYTHONPATH": str(REPOSITORY_ROOT / "tests/faults"),
        "FAULT_LOG_DIRECTORY": str(tmp_path),
    }
    result = subprocess.run(
        command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True
    )
    # spark-submit joins the job's stderr to its stdout, and has only Spark's log on its own.
    assert result.returncode == 0, result.stdout + result.stderr
    assert '"executor": "spark"' in result.stdout
    assert "Listed 0 copies" in result.stdout
    assert "Exception" not in result.stdout
    assert "Traceback" not in result.stdout
    for table_name in ("journal", "vectors", "_staging"):
        assert "cbir.zip" in (tmp_path / table_name).read_text()

    directory, names = open_directory(output), sorted(files)
    parts = [
        directory.read(file.name) for file in directory.list() if file.name.endswith(".parquet")
    ]
    hits = pa.concat_tables(pq.read_table(pa.BufferReader(part)) for part in parts)
    hits = hits.sort_by([("query", "ascending"), ("rank", "ascending")]).drop_columns("query")
    cbir.build(source, tmp_path / "expected", features="hsv,edges")
    expected = cbir.Index(tmp_path / "expected").search(
        [source / name for name in names], probes="all", rerank="none"
    )
    assert sorted(cbir.Index(index).paths()) == names
    assert hits == expected.drop_columns("query")
