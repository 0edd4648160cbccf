"""Let the tasks on one machine share the driver's copy of a neural model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, Self

from cbir.executors.base import Executor


class _Shareable(Protocol):
    def share_model(self) -> AbstractContextManager[Self]: ...


def share_model[Encoder: _Shareable](
    executor: Executor, encoder: Encoder
) -> AbstractContextManager[Encoder]:
    """Yield `encoder` for the tasks of `executor`, which must end within the block."""
    return encoder.share_model() if executor.is_single_machine else nullcontext(encoder)
