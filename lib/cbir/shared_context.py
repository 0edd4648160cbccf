"""Change a library's global setting for as long as any thread needs that."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class SharedContext[Value]:
    """A reference-counted context: the first block to enter applies it, the last to exit undoes it.

    Blocks that overlap, in one thread or several, would otherwise restore each other's values.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[Value]]) -> None:
        self._create_context = create_context
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self.reference_count = 0

    def __enter__(self) -> Value:
        with self._lock:
            if not self.reference_count:
                self._value = self._stack.enter_context(self._create_context())
            self.reference_count += 1
            return self._value

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.reference_count -= 1
            if not self.reference_count:
                self._stack.close()
