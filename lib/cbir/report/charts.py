"""Axis scales and bar heights for the SVG charts in `templates/charts.html`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cbir.arrays import Ints

_MAX_BAR_COUNT = 120  # narrower bars are indistinguishable
_MIN_TICK_SPACING = 0.09  # as a fraction of the axis; closer labels would overlap


class Axis(NamedTuple):
    title: str
    to_position: Callable[[float], float]  # maps a value to [0, 1] along the axis
    tick_values: Sequence[float]

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The (position, label) of each tick that does not overlap the previous one."""
        ticks: list[tuple[float, str]] = []
        for value in self.tick_values:
            position = self.to_position(value)
            if not ticks or position - ticks[-1][0] >= _MIN_TICK_SPACING:
                ticks.append((position, f"{value:,.10g}"))
        return ticks


def create_linear_axis(title: str, max_value: float, min_step: float = 0.01) -> Axis:
    """Return an axis from 0 to a round number of at least `max_value`, in at most five steps."""
    unrounded_step = max(max_value / 5, min_step)
    magnitude = 10.0 ** math.floor(math.log10(unrounded_step))
    round_steps = (magnitude * factor for factor in (1, 2, 5, 10))
    step = next(step for step in round_steps if step >= unrounded_step)
    step_count = max(math.ceil(round(max_value / step, 9)), 1)
    tick_values = [index * step for index in range(step_count + 1)]
    return Axis(title, lambda value: value / tick_values[-1], tick_values)


def create_log_axis(title: str, values: Sequence[int]) -> Axis:
    """Return a logarithmic axis that spans the ascending `values`, with a margin at each end."""
    min_value, log_range = values[0], math.log(values[-1] / values[0])

    def to_position(value: float) -> float:
        return 0.04 + 0.92 * math.log(value / min_value) / log_range if log_range else 0.5

    return Axis(title, to_position, values)


def downsample_bars(sorted_values: Ints) -> list[int]:
    """Return at most `_MAX_BAR_COUNT` evenly spaced values, including the first and the last."""
    indices = np.linspace(0, len(sorted_values) - 1, min(len(sorted_values), _MAX_BAR_COUNT))
    return list(sorted_values[indices.round().astype(int)].tolist())
