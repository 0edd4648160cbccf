"""What a function can ask about the task that runs it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from cbir.images.isolation import IsolatedDecoder

_isolates_decoders = False


def start_task(attempt_index: int, max_attempts: int) -> None:
    """Prepare this worker process for a task. `attempt_index` counts from 0.

    There is a worker per core, so its libraries get one thread.
    """
    import cv2
    import pyarrow as pa

    global _isolates_decoders
    _isolates_decoders = attempt_index > 0 or max_attempts == 1
    cv2.setNumThreads(1)
    pa.set_cpu_count(1)


def isolate_decoder[Result](
    function: Callable[[bytes], Result],
) -> AbstractContextManager[Callable[[bytes], Result]]:
    """Return a context that runs `function` in a child process, unless a crash would be retried.

    The usual first attempt therefore pays nothing, and its retry finds the file that crashed it.
    """
    return IsolatedDecoder(function) if _isolates_decoders else nullcontext(function)
