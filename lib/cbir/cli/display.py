"""Show a job's progress on stderr: a live bar on a terminal, and plain lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich import progress as rich_progress
from rich.console import Console
from rich.text import Text

from cbir.cli.output import print_message
from cbir.formatting import escape_unprintable
from cbir.progress import Progress

_SECONDS_BETWEEN_LINES = 10


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, remainder = divmod(round(seconds), 60)
    return (
        f"{minutes} min {remainder} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
    )


class LineProgress(Progress):
    def __init__(self) -> None:
        self._name, self._total, self._completed = "", 0, 0
        self._start_time = self._print_time = monotonic()

    def start_step(self, name: str, total: int | None = None) -> None:
        self._reset_step(name, total)
        print_message(f"{name} ({total:,})" if total else name)

    def set_completed(self, completed: int) -> None:
        if completed > self._completed and monotonic() > self._print_time + _SECONDS_BETWEEN_LINES:
            self._print_time, self._completed = monotonic(), completed
            print_message(f"{self._name}: {self._format_rate(completed)}")

    def report_warning(self, message: str) -> None:
        print_message(f"warning: {message}")

    def _reset_step(self, name: str, total: int | None) -> None:
        self._name, self._total, self._completed = name, total or 0, 0
        self._start_time = self._print_time = monotonic()

    def _format_rate(self, completed: int) -> str:
        count = f"{completed:,}/{self._total:,}"
        if not completed:
            return count
        rate = completed / max(monotonic() - self._start_time, 1e-3)
        if not self._total:
            return f"{completed:,}, {rate:,.0f}/s"
        return f"{count}, {rate:,.0f}/s, {format_duration((self._total - completed) / rate)} left"


class BarProgress(LineProgress):
    """One live line for the current step, and a line with a check mark for each finished one."""

    def __init__(self, live: rich_progress.Progress) -> None:
        super().__init__()
        self._live = live

    def start_step(self, name: str, total: int | None = None) -> None:
        self.finish_step()
        self._reset_step(name, total)
        self._task = self._live.add_task(name, total=total, rate="")

    def set_completed(self, completed: int) -> None:
        if completed > self._completed:
            self._completed = completed
            self._live.update(self._task, completed=completed, rate=self._format_rate(completed))

    def report_warning(self, message: str) -> None:
        self._live.console.print(
            Text.assemble(("warning: ", "yellow"), escape_unprintable(message))
        )

    def finish_step(self) -> None:
        if not self._name:
            return
        self._live.remove_task(self._task)
        seconds = monotonic() - self._start_time
        count = self._total or self._completed
        rate = f"{count:,} at {count / seconds:,.0f}/s, " if count else ""
        self._live.console.print(
            Text.assemble(
                ("✓ ", "green"), self._name, (f"  {rate}{format_duration(seconds)}", "dim")
            )
        )


@contextmanager
def open_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield LineProgress()
        return
    columns = (
        rich_progress.SpinnerColumn(),
        rich_progress.TextColumn("{task.description}"),
        rich_progress.BarColumn(),
        rich_progress.TextColumn("{task.fields[rate]}"),
    )
    console = Console(stderr=True, soft_wrap=True)
    with rich_progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False
    ) as live:
        bar = BarProgress(live)
        yield bar
        bar.finish_step()
