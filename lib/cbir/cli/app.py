"""The table of commands."""

from typing import Annotated

import typer

from cbir import __version__
from cbir.cli.command import Command, JobCommand
from cbir.cli.commands.audit import audit_index
from cbir.cli.commands.batch import search_batch
from cbir.cli.commands.classify import classify_images
from cbir.cli.commands.duplicates import find_duplicates
from cbir.cli.commands.evaluate import evaluate_index
from cbir.cli.commands.history import print_history
from cbir.cli.commands.index import build_index
from cbir.cli.commands.info import print_info
from cbir.cli.commands.match import match_images
from cbir.cli.commands.rollback import roll_back_index
from cbir.cli.commands.search import search_images
from cbir.cli.commands.serve import serve_index
from cbir.cli.commands.vacuum import vacuum_index

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command("index", cls=JobCommand)(build_index)
app.command("search", cls=Command)(search_images)
app.command("match", cls=Command)(match_images)
app.command("serve", cls=Command)(serve_index)
app.command("batch", cls=JobCommand)(search_batch)
app.command("classify", cls=Command)(classify_images)
app.command("evaluate", cls=Command)(evaluate_index)
app.command("duplicates", cls=JobCommand)(find_duplicates)
app.command("audit", cls=JobCommand)(audit_index)
app.command("info", cls=Command)(print_info)
app.command("history", cls=Command)(print_history)
app.command("rollback", cls=Command)(roll_back_index)
app.command("vacuum", cls=Command)(vacuum_index)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cbir {__version__}")
        raise typer.Exit


@app.callback()
def declare_global_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Index images, on this machine or on Spark, and find the ones that look like a query."""
