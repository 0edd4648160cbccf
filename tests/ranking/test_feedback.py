import numpy as np
import pytest
from numpy.testing import assert_allclose

from cbir.ranking.feedback import refine_query

AXES = np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("positive_axes", "negative_axes", "expected_direction"),
    [
        ([], [], [1, 0, 0]),
        ([1], [], [1, 1, 0]),
        ([], [2], [1, 0, -0.35]),
        ([1, 1, 1], [2] * 6, [0.25, 0.75, -0.6]),
        ([], [0], [1, 0, 0]),
    ],
)
def test_refined_query_has_expected_direction_and_original_norm(
    positive_axes, negative_axes, expected_direction
):
    refined = refine_query(2 * AXES[0], 2 * AXES[positive_axes], 2 * AXES[negative_axes])
    assert refined.dtype == np.float32
    assert_allclose(
        refined, 2 * np.array(expected_direction) / np.linalg.norm(expected_direction), atol=1e-6
    )


def test_zero_result_falls_back_to_original_query():
    assert refine_query(AXES[0], -AXES[[0]], AXES[[]]).tolist() == [1, 0, 0]
