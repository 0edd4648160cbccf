"""How a Spark job starts, and how it ends when it is interrupted, runs out of heap or fails."""

import io
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from py4j.clientserver import ClientServerConnection

from cbir.errors import CbirError, UsageError
from cbir.executors.spark import connect
from cbir.executors.spark.failures import get_root_cause
from cbir.executors.spark.interrupts import silence_py4j
from cbir.executors.spark.session import add_task_retries
from cbir.executors.spark.tasks import get_max_attempts
from tests.spark_sessions import JVM_VARIABLES, SPARK_HOME, SUBMIT_VARIABLES

# One JVM serves both cases, since starting it is most of the time.
INTERRUPT_THEN_EXHAUST_HEAP = """
import os, signal, sys, time
from cbir import CbirError
from cbir.config import SparkOptions
from cbir.executors.spark.session import open_session

signal.signal(signal.SIGINT, signal.default_int_handler)
options, driver_pid = SparkOptions("local[1]", conf={"spark.driver.memory": "480m"}), os.getpid()

def interrupt_driver(_):
    os.kill(driver_pid, signal.SIGINT)
    time.sleep(600)

try:
    with open_session(options) as spark:
        spark.sparkContext.pythonExec = sys.executable
        spark.sparkContext.parallelize([0], 1).foreach(interrupt_driver)
except KeyboardInterrupt:
    print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)

try:
    with open_session(options) as spark:
        spark.range(1).selectExpr("repeat('x', int(id) + 1000000000)").persist().count()
except CbirError as error:
    print(error)
"""

BAD_INPUT_THEN_FAILED_TASK = """
from contextlib import suppress
from cbir.cli import main
from cbir.config import SparkOptions
from cbir.executors.spark.session import open_session

with suppress(SystemExit):
    main(["duplicates", "absent", "out", "--config", "cbir.toml"])
try:
    with open_session(SparkOptions()) as spark:
        print("master", spark.sparkContext.master)
        spark.sparkContext.parallelize([0], 1).foreach(lambda zero: 1 / zero)
except Exception as error:
    raise SystemExit(str(error))
"""


def test_interrupt_and_exhausted_heap_print_no_traceback(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", INTERRUPT_THEN_EXHAUST_HEAP],
        env=os.environ | JVM_VARIABLES,
        capture_output=True,
        text=True,
        cwd=tmp_path,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    interrupt_line, heap_line = result.stdout.splitlines()
    assert interrupt_line == "interrupted True"
    assert "heap is exhausted; raise spark.driver.memory" in heap_line


def test_broken_py4j_connection_is_logged_only_outside_a_job(caplog):
    def shut_down_broken_connection():
        closed_socket = socket.socket()
        closed_socket.close()
        connection = SimpleNamespace(is_connected=True, socket=closed_socket, stream=io.BytesIO())
        ClientServerConnection.shutdown_socket(connection, 1, 2)

    with silence_py4j():
        shut_down_broken_connection()
    assert not caplog.records
    shut_down_broken_connection()
    assert [record.name for record in caplog.records] == ["py4j.clientserver"]


def test_submitted_job_starts_spark_first_and_logs_its_failure(tmp_path):
    (tmp_path / "job.py").write_text(BAD_INPUT_THEN_FAILED_TASK)
    (tmp_path / "cbir.toml").write_text('[spark.conf]\nspark.log.level = "INFO"')
    result = subprocess.run(
        [SPARK_HOME / "bin/spark-submit", "--master", "local[1]", "job.py"],
        env=os.environ | SUBMIT_VARIABLES,
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert result.returncode == 1, result.stdout + result.stderr
    assert "absent" in result.stdout
    assert "master local[1,3]" in result.stdout
    assert "Spark failed: division by zero" in result.stdout
    # The first job's context logs at INFO, and exists though the job refused its input.
    assert "INFO SparkContext: Successfully stopped SparkContext" in result.stderr
    assert "ERROR TaskSetManager" in result.stderr
    assert "ZeroDivisionError" in result.stderr.partition("ERROR cbir")[2]


@pytest.mark.parametrize(
    ("java_script", "message"),
    [(None, "none on PATH"), ("echo 'java version \"1.8.0_292\"' >&2", "is version 8")],
)
def test_missing_or_old_java_gives_one_line(small_collection, tmp_path, java_script, message):
    if java_script:
        (tmp_path / "java").write_text(f"#!/bin/sh\n{java_script}\n")
        (tmp_path / "java").chmod(0o755)
    code = "import sys, cbir.cli; sys.prefix = '/nowhere'; cbir.cli.main()"
    command = [
        sys.executable,
        "-c",
        code,
        "index",
        small_collection[0],
        tmp_path / "index",
        "--master",
        "local",
    ]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    step_line, error_line = result.stderr.splitlines()
    assert step_line == "Starting Spark"
    assert message in error_line
    assert "install Java" in error_line
    assert not (tmp_path / "index").exists()


def test_unreachable_connect_server_fails_early_and_hides_the_token(monkeypatch):
    monkeypatch.setattr(connect, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(CbirError, match=f"answered at {endpoint} within") as raised:
            connect.open_connect_session(f"sc://{endpoint}/;token=secret", {}).__enter__()
    assert "secret" not in str(raised.value)
    with pytest.raises(UsageError, match="expected sc://HOST:PORT"):
        connect.open_connect_session(endpoint, {}).__enter__()


def test_stack_trace_is_reduced_to_its_root_cause():
    trace = (
        "a.SparkException: Job aborted\nTraceback:\n  File x\n{}\n\nDriver stacktrace:\nb.Error: c"
    )
    assert get_root_cause(Exception(trace.format("ValueError: bad"))) == "bad"
    assert get_root_cause(Exception(trace.format("MemoryError"))) == "MemoryError"


def test_local_master_gets_task_retries():
    masters = ["local", "local[4]", "local[*]", "local[2,9]", "yarn"]
    expected = ["local[1,3]", "local[4,3]", "local[*,3]", "local[2,9]", "yarn"]
    assert list(map(add_task_retries, masters)) == expected


@pytest.mark.parametrize(
    ("master", "max_failures", "expected"),
    [
        ("local[*,3]", None, 3),
        ("local[2]", "4", 1),
        ("local", None, 1),
        ("local-cluster[2,1,1024]", None, 4),
        ("yarn", "1", 1),
        (None, None, 1),
    ],
)
def test_max_attempts_follow_the_master(master, max_failures, expected):
    assert get_max_attempts(master, max_failures) == expected
