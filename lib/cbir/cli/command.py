"""The classes that wrap each command's function."""

from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from cbir.cli.jobs import create_executor_factory
from cbir.cli.options import load_config
from cbir.cli.output import print_message
from cbir.errors import CbirError
from cbir.executors.submission import is_submitted


class Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except EOFError as error:  # Typer would take it for Ctrl-D at a prompt
            raise CbirError(f"a file or connection ended unexpectedly: {error!r}") from error
        except MemoryError as error:
            raise CbirError(
                f"out of memory: {error!r}; free some, or use a larger machine"
            ) from error


class JobCommand(Command):
    """Under spark-submit, starts Spark before the job opens its inputs."""

    def invoke(self, ctx: Any) -> Any:
        if not is_submitted():
            return super().invoke(ctx)
        config_file = ctx.params["config_file"]
        factory = create_executor_factory(load_config(config_file and Path(config_file)), ctx)
        print_message("Starting Spark")
        with factory.start_if_submitted():
            return super().invoke(ctx)
