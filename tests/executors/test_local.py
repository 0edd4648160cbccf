"""What only the local executor promises: no Java, any caller, and no leftover process or file."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pyarrow as pa
import pytest

from cbir.errors import CbirError
from cbir.executors.local import open_local_executor

TEXT = pa.schema([("text", pa.string())])

# It has no `__main__` guard, so a worker that imported it would print a second line.
ALL_COMMANDS_SCRIPT = """
import contextlib, io, sys
from cbir.cli import main

source, index, output = sys.argv[1:]
query, exit_codes = f"{source}/a/000.jpg", []
for arguments in (
    ["index", source, index],
    ["batch", index, source, f"{output}/hits"],
    ["duplicates", index, f"{output}/groups"],
    ["search", index, query],
    ["classify", index, query],
    ["evaluate", index],
    ["info", index],
    ["rollback", index, "1"],
    ["history", index],
    ["vacuum", index],
):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
        try:
            main(arguments)
        except SystemExit as stop:
            exit_codes.append(stop.code)
print(exit_codes)
"""

BLOCKED_TASK_SCRIPT = """
import os, pathlib, signal, time
import pyarrow as pa
from cbir.executors.local import open_local_executor

def block_task(path):
    pathlib.Path(path).write_text(str(os.getpid()))
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
try:
    with open_local_executor(1) as executor:
        executor.collect(executor.map_items(["pid"], block_task, pa.schema([])))
except KeyboardInterrupt:
    print("interrupted")
"""


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_every_command_runs_from_a_script_without_java_or_pyspark(small_collection, tmp_path):
    (tmp_path / "pyspark.py").write_text("raise SystemExit('pyspark was imported')")
    (tmp_path / "script.py").write_text(ALL_COMMANDS_SCRIPT)
    command = [
        sys.executable,
        tmp_path / "script.py",
        small_collection[0],
        tmp_path / "index",
        tmp_path,
    ]
    variables = os.environ | {"PATH": str(tmp_path), "JAVA_HOME": str(tmp_path)}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert json.loads(result.stdout) == [0] * 10, result.stderr
    assert {line.split()[0] for line in result.stderr.splitlines()} == {
        *("Listing", "Describing", "Fitting", "Clustering", "Writing", "Calibrating", "Committed"),
        *("Searching", "Answered", "Comparing", "Verifying", "Listed"),
    }


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_signal_leaves_no_worker_and_no_temporary_file(signal_number, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKED_TASK_SCRIPT],
        env=os.environ | {"TMPDIR": str(temporary)},
        cwd=tmp_path,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as driver:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        assert any(temporary.iterdir())
        # A terminal signals the whole group, and the out-of-memory killer one process.
        (os.kill if signal_number == signal.SIGKILL else os.killpg)(driver.pid, signal_number)
        if signal_number == signal.SIGINT:
            assert driver.communicate(timeout=60)[0] == "interrupted\n"
        wait_until(lambda: has_exited(int((tmp_path / "pid").read_text())))
        wait_until(lambda: not any(temporary.iterdir()))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_daemon_process_can_run_a_job():
    def run_job():
        with open_local_executor(1) as executor:
            sys.exit(len(executor.collect(executor.from_table(pa.table({"text": ["a"] * 7})))))

    process = multiprocessing.get_context("fork").Process(target=run_job, daemon=True)
    process.start()
    process.join(50)
    assert process.exitcode == 7


def test_task_that_always_kills_its_worker_fails_with_one_line():
    with open_local_executor(1) as executor, pytest.raises(CbirError, match="died 3 times"):
        executor.collect(executor.map_items([1], lambda code: os._exit(code), TEXT))


def test_worker_that_dies_while_idle_is_replaced():
    with open_local_executor(1) as executor:
        pids = executor.map_items([0], lambda _: [pa.table({"text": [str(os.getpid())]})], TEXT)
        first_pid = int(executor.collect(pids)["text"][0].as_py())
        os.kill(first_pid, signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(first_pid))
        assert int(executor.collect(pids)["text"][0].as_py()) != first_pid


def test_reused_worker_follows_the_directory_and_environment(tmp_path, monkeypatch):
    def read_context(name):
        yield pa.table({"text": [os.getcwd(), os.environ.get(name)]})

    with open_local_executor(1) as executor:
        context = executor.map_items(["CBIR_TEST_VALUE"], read_context, TEXT)
        assert executor.collect(context)["text"].to_pylist() == [os.getcwd(), None]
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("CBIR_TEST_VALUE", "1")
        assert executor.collect(context)["text"].to_pylist() == [str(tmp_path), "1"]


def test_files_of_an_unreferenced_dataset_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with open_local_executor(1) as executor:
        rows = executor.select_columns(executor.from_table(pa.table({"text": ["a"]})), ["text"])
        assert len(executor.collect(rows)) == len(list(tmp_path.rglob("*.arrow"))) == 1
        del rows
        assert not list(tmp_path.rglob("*.arrow"))


def test_missing_tmpdir_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    with pytest.raises(CbirError, match="missing: No such file or directory; set TMPDIR"):
        open_local_executor().__enter__()
