"""The Numba decorator that compiles and caches every kernel."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, cast
from zlib import crc32

import numba

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def compile_kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a `numba.njit` decorator that releases the GIL and, if possible, caches on disk.

    A kernel may call other kernels only from its own directory or a subdirectory, because a change
    to any other file does not invalidate its cache.
    """
    create_dispatcher = partial(numba.njit, nogil=True, **_OPTIONS, **options)

    def decorate_function(function: Function) -> Function:
        source_file = Path(function.__code__.co_filename)
        # A module in a zip has a new path in each Spark application, so its cache would never hit.
        if source_file.is_file():
            # Numba checks only `source_file`, although it inlines code from other files. It names
            # cache files after `__qualname__`, so a new checksum is a cache miss.
            checksum = _compute_source_checksum(source_file.parent)
            function.__qualname__ += f"_{checksum}"
            # RuntimeError: no cache directory is writable. OSError: a cache file is unreadable.
            with suppress(RuntimeError, OSError):
                dispatcher = create_dispatcher(cache=True)(function)
                if not numba.config.DISABLE_JIT:
                    _remove_truncated_cache_files(dispatcher.stats.cache_path, checksum)
                return cast(Function, dispatcher)
        return cast(Function, create_dispatcher()(function))

    return decorate_function


def compile_subroutine[Function: Callable[..., Any]](
    **options: Any,
) -> Callable[[Function], Function]:
    """Return a decorator for a function that only kernels call, and that they cache as their own.

    It has no wrapper for calls from Python, which would take about as long to compile as itself.
    """
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS, **options)  # type: ignore[no-any-return]


@cache
def _compute_source_checksum(package_directory: Path) -> str:
    source = b"".join(file.read_bytes() for file in sorted(package_directory.rglob("*.py")))
    return f"{crc32(source):08x}"


@cache
def _remove_truncated_cache_files(cache_directory: str, checksum: str) -> None:
    """Delete incomplete pickles, as left by a power failure. Numba would raise on each load."""
    for path in Path(cache_directory).glob(f"*_{checksum}-*.nb[ic]"):
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            is_complete = file.read() == pickle.STOP
        if not is_complete:
            path.unlink(missing_ok=True)
