"""Settings for a process that runs one `cbir` command and exits."""

import atexit
import gc
import os
import signal
import sys
import time
from threading import Thread

_CLEANUP_TIMEOUT_SECONDS = 10


def reduce_startup_time() -> None:
    """Skip the garbage collections during imports and at exit."""
    gc.set_threshold(200_000)  # imports allocate many objects and no garbage
    atexit.register(_freeze_objects)


def _freeze_objects() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # torch imports it, and it lists uncollected objects as leaks
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def enforce_interrupt() -> None:
    """Exit `_CLEANUP_TIMEOUT_SECONDS` after Ctrl-C at the latest, which any command survives.

    Python handles a signal only between bytecodes, and a request can be in obstore's retry loop for
    minutes.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def exit_after_interrupt() -> None:
        while os.read(reader, 1)[0] != signal.SIGINT:
            pass
        time.sleep(_CLEANUP_TIMEOUT_SECONDS)
        os._exit(130)

    Thread(target=exit_after_interrupt, daemon=True).start()
