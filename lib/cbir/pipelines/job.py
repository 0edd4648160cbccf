"""What the stages of one job share: the executor, the progress display and the timer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event, Thread
from time import monotonic
from typing import Any, TypedDict

from cbir.executors.base import Counter, Executor
from cbir.executors.selection import ExecutorFactory
from cbir.progress import Progress

_POLL_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class JobSummary:
    """How a job ran. These fields do not take part in comparisons of summaries."""

    executor: str = field(compare=False)
    seconds: float = field(compare=False)
    stage_seconds: dict[str, float] = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "executor": self.executor,
            "seconds": self.seconds,
            "stage_seconds": self.stage_seconds,
        }


class _SummaryFields(TypedDict):
    executor: str
    seconds: float
    stage_seconds: dict[str, float]


class Job:
    """Times consecutive stages, from `plan`. `executor` is set inside `open_executor`."""

    executor: Executor

    def __init__(self, factory: ExecutorFactory) -> None:
        self.progress = Progress()
        self._factory = factory
        self._stage_name, self._stage_start_time = "plan", monotonic()
        self._stage_seconds: dict[str, float] = {}

    @contextmanager
    def open_executor(self) -> Iterator[None]:
        self.start_stage("start", "Starting Spark" if self._factory.starts_spark else None)
        with self._factory.open_executor() as self.executor:
            yield
            self.start_stage("stop")

    def start_stage(self, name: str, title: str | None = None, total: int | None = None) -> None:
        """End the current stage. `name` is the new one's key in summaries; users see `title`."""
        now, previous_name = monotonic(), self._stage_name
        elapsed = now - self._stage_start_time
        self._stage_seconds[previous_name] = self._stage_seconds.get(previous_name, 0) + elapsed
        self._stage_name, self._stage_start_time = name, now
        if title:
            self.progress.start_step(title, total)

    @contextmanager
    def track_stage(self, name: str, title: str, total: int | None) -> Iterator[Counter]:
        """Start a stage of `total` items, which its tasks count in the yielded counter."""
        counter, is_finished = self.executor.create_counter(), Event()

        def poll_counter() -> None:
            while not is_finished.wait(_POLL_SECONDS):
                self.progress.set_completed(
                    counter.value if total is None else min(counter.value, total)
                )

        self.start_stage(name, title, total)
        thread = Thread(target=poll_counter, daemon=True)
        thread.start()
        try:
            yield counter
        finally:
            is_finished.set()
            thread.join()
        self.progress.set_completed(counter.value if total is None else total)

    def summarize_stages(self) -> _SummaryFields:
        """Return the keyword arguments of `JobSummary`."""
        self.start_stage(self._stage_name)
        return {
            "executor": self.executor.name,
            "seconds": round(sum(self._stage_seconds.values()), 3),
            "stage_seconds": {name: round(value, 3) for name, value in self._stage_seconds.items()},
        }
