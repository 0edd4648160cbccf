from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.report import charts

fast_settings = settings(derandomize=True, deadline=None, max_examples=60)


def test_linear_ticks_are_round_numbers():
    labels = [label for _, label in charts.create_linear_axis("", 0.727).ticks]
    assert labels == ["0", "0.2", "0.4", "0.6", "0.8"]
    assert charts.create_linear_axis("", 2, min_step=1).ticks == [(0, "0"), (0.5, "1"), (1, "2")]
    assert charts.create_linear_axis("", 41_000).ticks[-1] == (1, "50,000")


@fast_settings
@given(st.floats(0, 1e9))
def test_linear_axis_includes_max_value(max_value):
    axis = charts.create_linear_axis("", max_value)
    assert 0 <= axis.to_position(max_value) <= 1 + 1e-9
    assert 2 <= len(axis.ticks) <= 6


@fast_settings
@given(st.sets(st.integers(1, 10**6), min_size=1))
def test_log_axis_ticks_do_not_overlap(cutoffs):
    positions = [position for position, _ in charts.create_log_axis("", sorted(cutoffs)).ticks]
    assert 0 < positions[0] <= positions[-1] < 1
    assert all(right - left > 0.08 for left, right in pairwise(positions))


def test_downsampled_bars_include_maximum_and_minimum():
    heights = charts.downsample_bars(np.arange(5000, 0, -1))
    assert (heights[0], heights[-1], len(heights)) == (5000, 1, 120)
    assert charts.downsample_bars(np.array([], int)) == []
