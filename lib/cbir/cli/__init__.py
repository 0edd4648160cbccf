"""The `cbir` command: arguments in, tables out."""

import os
import re
import sys
from collections.abc import Sequence

from cbir.cli.startup import enforce_interrupt, reduce_startup_time
from cbir.errors import CbirError, UsageError, format_error

_MULTI_VALUE_FLAGS = ("--indexed", "--like", "--unlike", "--where")


def _is_condition(argument: str) -> bool:
    """Return whether `argument` is a further condition after `--where`, not INDEX or an IMAGE."""
    has_operator = re.match(r"[^/]+(?:[<>=~]|\s(?:in|contains)\s)", argument, re.IGNORECASE)
    return bool(has_operator) and not os.path.exists(argument)


def _repeat_flags(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--like a b` as `--like a --like b`, the only form that the parser accepts."""
    rewritten: list[str] = []
    # In `batch`, --text takes no value.
    flags = (*_MULTI_VALUE_FLAGS, "--text") if "search" in arguments[:1] else _MULTI_VALUE_FLAGS
    flag = ""
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument if argument in flags else ""
        elif flag and rewritten[-1] != flag and (flag != "--where" or _is_condition(argument)):
            rewritten.append(flag)
        rewritten.append(argument)
    return rewritten


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: 0 on success, 1 on failure, 2 on a usage error."""
    owns_process = arguments is None
    if arguments is None:
        arguments = sys.argv[1:]
        reduce_startup_time()
        enforce_interrupt()
    try:
        exit_code = _run_command(arguments, owns_process)
    except KeyboardInterrupt:
        exit_code = 130
    sys.exit(exit_code)


def _run_command(arguments: Sequence[str], owns_process: bool) -> int:
    import typer

    from cbir.cli.app import app
    from cbir.cli.output import print_message

    try:
        exit_code = app(
            _repeat_flags(arguments), prog_name="cbir", standalone_mode=False, obj=owns_process
        )
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = 0
    except (CbirError, OSError) as error:
        print_message(f"cbir: {format_error(error)}")
        exit_code = 2 if isinstance(error, UsageError) else 1
    except typer.TyperException as error:
        if message := error.format_message().strip():
            print_message(f"cbir: {message.rstrip('.')}; see --help")
        exit_code = error.exit_code
    return int(exit_code or 0)
