"""Overlap the latency of independent reads, within a cache's memory limit."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from cbir.store.cache import Cache

MAX_CONCURRENT_READS = 128


def read_ahead[Key: Hashable, Result](
    read: Callable[[Key], Result],
    keys: Iterable[Key],
    is_cached: Callable[[Key], bool],
    estimate_bytes: Callable[[Key], int],
    cache: Cache,
) -> Iterator[Result]:
    """Like `map(read, keys)`, with up to `MAX_CONCURRENT_READS` calls ahead on threads.

    Each such call reserves `estimate_bytes(key)` in `cache` until its result is yielded. A key that
    is cached, is already pending, or does not fit, is read in its turn by the calling thread.
    Errors are raised in order too.
    """
    queue: deque[Key] = deque()
    pending: dict[Key, tuple[Future[Result], int]] = {}  # with the reserved bytes
    pool: ThreadPoolExecutor | None = None

    def take_oldest() -> Result:
        if (key := queue.popleft()) not in pending:
            return read(key)
        future, byte_count = pending.pop(key)
        try:
            return future.result()
        finally:
            cache.release_bytes(byte_count)

    try:
        for key in keys:
            if key not in pending and not is_cached(key):
                while len(pending) == MAX_CONCURRENT_READS:
                    yield take_oldest()
                byte_count = estimate_bytes(key)
                while not (is_reserved := cache.reserve_bytes(byte_count)) and pending:
                    yield take_oldest()
                if is_reserved:
                    pool = pool or ThreadPoolExecutor(MAX_CONCURRENT_READS)
                    pending[key] = pool.submit(read, key), byte_count
            queue.append(key)
            while queue and not pending:
                yield take_oldest()
        while queue:
            yield take_oldest()
    finally:
        if pool:
            pool.shutdown(wait=False, cancel_futures=True)
            cache.release_bytes(sum(byte_count for _, byte_count in pending.values()))
