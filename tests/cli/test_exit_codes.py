import signal
import subprocess
import sys

import pytest

# sqlite3 stands for obstore: its query releases the GIL, and checks for no signal.
BLOCKED_IN_NATIVE_CODE = """
import os, signal, sqlite3, threading
from cbir.cli import startup

signal.signal(signal.SIGINT, signal.default_int_handler)
startup._CLEANUP_TIMEOUT_SECONDS = 0.1
startup.enforce_interrupt()
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
sqlite3.connect(":memory:").execute(
    "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t) SELECT max(n) FROM t"
)
"""


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (EOFError("Ran out of input"), 1, "ended unexpectedly: EOFError('Ran out of input')"),
        (MemoryError(), 1, "out of memory"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_only_an_interrupt_exits_with_130(cli, monkeypatch, error, exit_code, message):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr("cbir.cli.commands.index.load_config", raise_error)
    result = cli("index", "photos", "index")
    assert (result.exit_code, result.stderr.count("\n")) == (exit_code, bool(message))
    assert message in result.stderr


def test_interrupt_ends_a_command_that_is_blocked_in_native_code():
    result = subprocess.run([sys.executable, "-c", BLOCKED_IN_NATIVE_CODE], timeout=60)
    assert result.returncode == 128 + signal.SIGINT
