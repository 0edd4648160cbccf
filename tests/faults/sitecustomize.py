"""Faults for real processes. Python loads this file at start when its directory is on PYTHONPATH.

KILL_AT=N       SIGKILL the whole job at the Nth change under KILL_UNDER; `commit` and `vacuum` are
                the points just before and just after the commit
KILL_WORKERS=1  SIGKILL a Python worker after its first write of each kind to a bucket
CAP_WORKERS=N   cap each Python worker's memory at N bytes
"""

import fcntl
import os
import resource
import signal
import sys
from pathlib import Path

LOG_DIRECTORY = Path(os.environ["FAULT_LOG_DIRECTORY"])
IS_WORKER = not {"pyspark.daemon", "loky.backend.popen_loky_posix"}.isdisjoint(sys.orig_argv)


def count_change():
    with open(LOG_DIRECTORY / "changes", "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(b".")
        file.flush()
        return os.fstat(file.fileno()).st_size


def kill_job(event, arguments):
    if event not in ("os.rename", "os.link", "os.remove", "os.mkdir"):
        return
    if not os.fsdecode(arguments[0]).startswith(os.environ["KILL_UNDER"]):
        return
    kill_points = {str(count_change())}
    if "snapshots/" in os.fsdecode(arguments[0]):
        kill_points.add("commit" if event == "os.link" else "vacuum")
    if os.environ["KILL_AT"] in kill_points:
        os.killpg(0, signal.SIGKILL)  # the driver and its workers


def patch_object_store(event, _):
    if event != "pickle.find_class":
        return
    directory_class = getattr(
        sys.modules.get("cbir.filesystem.object_store"), "ObjectStoreDirectory", None
    )
    if directory_class and directory_class.write.__name__ == "write":

        def write_and_die(self, name, data, write=directory_class.write):
            write(self, name, data)
            marker = LOG_DIRECTORY / name.partition("/")[0]
            if marker.name != "images" and not marker.exists():
                marker.write_text(sys.modules["cbir"].__file__)
                os.kill(os.getpid(), signal.SIGKILL)

        directory_class.write = write_and_die


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (int(os.environ["CAP_WORKERS"]),) * 2)
    (LOG_DIRECTORY / "capped").touch()


if "KILL_AT" in os.environ:
    sys.addaudithook(kill_job)
if IS_WORKER and "KILL_WORKERS" in os.environ:
    sys.addaudithook(patch_object_store)
if "CAP_WORKERS" in os.environ:
    os.register_at_fork(after_in_child=cap_memory)
    if IS_WORKER:
        cap_memory()
