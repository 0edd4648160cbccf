import faulthandler
import multiprocessing
import os
import resource
import signal

import pytest

from cbir.errors import InsufficientMemoryError, UnreadableImageError
from cbir.images.isolation import DecoderCrashError, IsolatedDecoder

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def run_command(data):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if data.startswith(b"SIG"):
        signal.raise_signal(signal.Signals[data.decode()])
    if data == b"exit":
        os._exit(3)
    if data == b"raise":
        raise UnreadableImageError("corrupt")
    return os.getpid()


@pytest.mark.parametrize(
    ("data", "error_type", "message"),
    [
        (b"SIGSEGV", DecoderCrashError, r"crashed the decoder \(SIGSEGV\)"),
        (b"SIGABRT", DecoderCrashError, "SIGABRT"),
        (b"SIGKILL", InsufficientMemoryError, "SIGKILL.*memory"),
        (b"exit", DecoderCrashError, "exit status 3"),
        (b"raise", UnreadableImageError, "^corrupt$"),
    ],
)
def test_failure_affects_only_its_own_file(data, error_type, message):
    with IsolatedDecoder(run_command) as decoder:
        with pytest.raises(error_type, match=message):
            decoder(data)
        assert decoder(b"") == decoder(b"") != os.getpid()
    assert all(child.name.startswith("Loky") for child in multiprocessing.active_children())


def test_request_is_retried_if_child_was_already_terminated():
    with IsolatedDecoder(run_command) as decoder:
        child_pid = decoder(b"")
        os.kill(child_pid, signal.SIGKILL)
        assert decoder(bytes(1 << 20)) != child_pid
