"""Timing and memory measurement, and the table row that reports a result."""

import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median
from threading import Event
from typing import NamedTuple

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
CORE_COUNT = 2
SPARK_MASTER = f"local[{CORE_COUNT}]"
LOCAL_FLAGS = ("--workers", str(CORE_COUNT))
SPARK_FLAGS = ("--master", SPARK_MASTER)
_SAMPLE_INTERVAL_SECONDS = 0.2
_SAMPLES_PER_CHILD_SCAN = 10


class ResultRow(NamedTuple):
    """A row of the comparison table in docs/performance.md."""

    workload: str
    cbir_result: str
    baseline_result: str
    ratio: str


class ResourceUsage(NamedTuple):
    seconds: float
    peak_bytes: int  # of the process itself: for `cbir`, the Python driver
    peak_child_bytes: int  # of its largest child: a worker, or a JVM that includes the executor


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_interleaved(round_count: int, *functions: Callable[[], object]) -> list[float]:
    """Return each function's median seconds. Interleaving spreads background load evenly."""
    rounds = [[measure_seconds(function) for function in functions] for _ in range(round_count)]
    return [median(samples) for samples in zip(*rounds, strict=True)]


def measure_interleaved(
    round_count: int, *functions: Callable[[], ResourceUsage]
) -> list[ResourceUsage]:
    """Like `time_interleaved`, for `functions` that measure a process after an untimed setup."""
    rounds = [[function() for function in functions] for _ in range(round_count)]
    return [
        ResourceUsage(*map(median, zip(*samples, strict=True)))
        for samples in zip(*rounds, strict=True)
    ]


def run_process(*command: object) -> tuple[ResourceUsage, str]:
    """Run `command`, and return its usage and its stdout and stderr. Exit if it fails."""
    arguments, has_exited = list(map(str, command)), Event()
    # Reading a pipe would also wait for the children that inherit it.
    with tempfile.TemporaryFile("w+", errors="replace") as log, ThreadPoolExecutor(1) as sampler:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        peaks = sampler.submit(_sample_peak_memory, psutil.Process(process.pid), has_exited)
        try:
            process.wait()
            seconds = time.perf_counter() - start_time
        finally:
            has_exited.set()
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{output}`{shlex.join(arguments)}` exited with code {process.returncode}")
    return ResourceUsage(seconds, *peaks.result()), output


def run_cbir(*arguments: object) -> tuple[ResourceUsage, str]:
    return run_process(Path(sys.executable).with_name("cbir"), *arguments)


def _sample_peak_memory(process: psutil.Process, has_exited: Event) -> tuple[int, int]:
    """Return the peak resident bytes of `process` and of its largest child."""
    peak_bytes = peak_child_bytes = 0
    children: list[psutil.Process] = []
    for sample_index in count():
        if has_exited.wait(_SAMPLE_INTERVAL_SECONDS):
            break
        # Listing children reads every process's status, on the cores that are being timed.
        if sample_index % _SAMPLES_PER_CHILD_SCAN == 0:
            with suppress(psutil.Error):
                children = process.children()
        peak_bytes = max(peak_bytes, _read_peak_bytes(process))
        peak_child_bytes = max([peak_child_bytes, *map(_read_peak_bytes, children)])
    return peak_bytes, peak_child_bytes


def _read_peak_bytes(process: psutil.Process) -> int:
    """Prefer Linux's high-water mark, which includes peaks between two samples."""
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        if match := re.search(r"VmHWM:\s+(\d+) kB", status):
            return int(match[1]) * 1024
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
