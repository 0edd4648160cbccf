"""The threads that run requests, with a bound on the memory that their decoders take together."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import RLock

from cbir.images import formats

_MAX_THREAD_COUNT = 16
_LARGE_DECODE_BYTES = 64 << 20
_large_decode_lock = RLock()


class WorkerPool:
    """A request that decodes a large image waits until no other such request is running."""

    def __init__(self, name: str, is_io_bound: bool) -> None:
        core_count = max(os.process_cpu_count() or 1, 2)
        thread_count = _MAX_THREAD_COUNT if is_io_bound else min(core_count, _MAX_THREAD_COUNT)
        self._executor = ThreadPoolExecutor(thread_count, f"cbir-{name}")

    async def run_task[Result](
        self, task: Callable[[], Result], max_decode_bytes: int = formats.MAX_MEMORY_BYTES
    ) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._executor, _run_in_budget, task, max_decode_bytes)

    def shut_down(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def _run_in_budget[Result](task: Callable[[], Result], max_decode_bytes: int) -> Result:
    with ExitStack() as stack:

        def reserve_bytes(byte_count: int) -> None:
            if byte_count > _LARGE_DECODE_BYTES:
                stack.enter_context(_large_decode_lock)

        stack.enter_context(
            formats.memory_budget.set(formats.MemoryBudget(max_decode_bytes, reserve_bytes))
        )
        return task()
