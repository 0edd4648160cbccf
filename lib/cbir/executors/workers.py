"""The worker processes of the local executor.

loky spawns them without importing `__main__`, and tasks are cloudpickled, so a notebook or a script
with no `__main__` guard can use them. The `cbir` command forks its first ones instead. Each has a
pool of its own, because the death of a worker fails every task in its pool.
"""

import gc
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
from contextlib import contextmanager
from multiprocessing import current_process, get_context
from threading import Lock, Thread
from typing import cast

import cloudpickle
import loky

from cbir.errors import CbirError
from cbir.executors.base import MAX_TASK_ATTEMPTS
from cbir.executors.task_context import start_task

_IDLE_TIMEOUT_SECONDS = 60
_WORKER_VARIABLES = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"),
    "PYTHONFAULTHANDLER": "",  # a crash is reported as the reason of one file
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # loky would take a cache or a model for a leak
}

type Worker = ProcessPoolExecutor | loky.ProcessPoolExecutor

# Later jobs reuse these, since a new worker spends about a second on imports.
_idle_workers: list[Worker] = []
_lock = Lock()
os.register_at_fork(after_in_child=_idle_workers.clear)


def run_tasks[Result](tasks: Sequence[Callable[[], Result]], worker_count: int) -> list[Result]:
    """Return the result of each task. If this raises, no task is running any more."""
    group = _TaskGroup()
    with ThreadPoolExecutor(worker_count, initializer=_block_interrupt) as threads:
        try:
            futures = [threads.submit(group.run_task, task) for task in tasks]
            for future in as_completed(futures):
                future.result()
        except BaseException:
            group.cancel_tasks()
            raise
    return [future.result() for future in futures]


def fork_workers(worker_count: int) -> None:
    """Start idle workers by forking, so that they need not import this process's modules again.

    This is safe only on Linux, and before the process has used an object store, PyTorch or OpenMP.
    """
    from threadpoolctl import threadpool_limits

    gc.freeze()  # so that a worker's garbage collections do not copy the shared pages
    previous_mask = _block_interrupt()
    with threadpool_limits(1):
        for _ in range(worker_count):
            worker = ProcessPoolExecutor(1, get_context("fork"), _initialize_worker, (os.getpid(),))
            worker.submit(int)  # which forks
            _idle_workers.append(worker)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class _TaskGroup:
    """The workers that one call of `run_tasks` occupies."""

    def __init__(self) -> None:
        self._busy_workers: set[Worker] = set()
        self._is_cancelled = False

    def run_task[Result](self, task: Callable[[], Result]) -> Result:
        """Run `task` in a worker, and again in another if that one dies."""
        context = cloudpickle.dumps(task), os.getcwd(), os.environ | _WORKER_VARIABLES
        for attempt_index in range(MAX_TASK_ATTEMPTS):
            with _lock, _allow_child_processes():
                if self._is_cancelled:
                    raise CancelledError
                worker = _idle_workers.pop() if _idle_workers else _spawn_worker()
                try:
                    future = worker.submit(_run_in_worker, *context, attempt_index)
                except BrokenExecutor:  # it died while it was idle
                    worker = _spawn_worker()
                    future = worker.submit(_run_in_worker, *context, attempt_index)
                self._busy_workers.add(worker)
            has_died = isinstance(future.exception(), BrokenExecutor)
            with _lock:
                self._busy_workers.discard(worker)
                if not has_died and not self._is_cancelled:
                    _idle_workers.append(worker)
            if not has_died:
                return cast(Result, future.result())
        raise CbirError(
            f"a worker process died {MAX_TASK_ATTEMPTS} times on one task, as when the machine "
            "runs out of memory; free some, or use fewer processes with --workers"
        ) from future.exception()

    def cancel_tasks(self) -> None:
        with _lock:
            self._is_cancelled = True
            workers = list(self._busy_workers)
        for worker in workers:
            if isinstance(worker, ProcessPoolExecutor):
                worker.kill_workers()
            else:
                worker.shutdown(kill_workers=True)


@contextmanager
def _allow_child_processes() -> Iterator[None]:
    """Let a daemon, such as a `multiprocessing.Pool` worker, start workers.

    Python forbids that because they could be orphaned, but these exit with their driver.
    """
    process = current_process()
    was_daemon, process.daemon = process.daemon, False
    try:
        yield
    finally:
        process.daemon = was_daemon


def _block_interrupt() -> set[int | signal.Signals]:
    """A worker inherits this signal mask, so Ctrl-C reaches only the driver, which kills it."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _spawn_worker() -> Worker:
    return loky.ProcessPoolExecutor(
        1,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=_WORKER_VARIABLES,
    )


def _initialize_worker(driver_pid: int) -> None:
    def exit_with_driver() -> None:
        while os.getppid() == driver_pid:
            time.sleep(1)
        os._exit(1)

    gc.set_threshold(200_000)  # imports allocate many objects and no garbage
    Thread(target=exit_with_driver, daemon=True).start()


def _run_in_worker(
    pickled_task: bytes, working_directory: str, variables: dict[str, str], attempt_index: int
) -> object:
    """Run a task in the driver's current directory and environment, which may have changed."""
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(variables)
    start_task(attempt_index, MAX_TASK_ATTEMPTS)
    return cloudpickle.loads(pickled_task)()
