"""The division of a page's byte budget, and the encoding of a picture within its limits."""

import io

import numpy as np
import pytest
from PIL import Image

from cbir.report import budget, duplicates
from cbir.report.thumbnails import MAX_CARD_COUNT, Card


@pytest.mark.parametrize("priority_count", [0, 1, 100, MAX_CARD_COUNT])
def test_limits_sum_to_at_most_the_budget(priority_count):
    limits = budget.allocate_limits([index < priority_count for index in range(MAX_CARD_COUNT)])
    assert sum(each.max_bytes for each in limits) * 4 / 3 <= budget.PAGE_BUDGET_BYTES
    assert (limits[0] > limits[-1]) == (0 < priority_count < MAX_CARD_COUNT)


@pytest.mark.parametrize(
    ("group_count", "expected_min_side"), [(20, 1600), (100, 1000), (300, 900)]
)
def test_first_duplicate_groups_have_legible_resolution(group_count, expected_min_side):
    groups = [duplicates.GroupView(1, 2, 0, [Card(None, "")] * 2)] * group_count
    flags = [
        card.has_priority for group in duplicates.prioritize_groups(groups) for card in group.cards
    ]
    assert min(each.max_side for each in budget.allocate_limits(flags)[:100]) >= expected_min_side


@pytest.mark.parametrize("max_bytes", [2000, 30_000, 300_000])
def test_noise_is_reduced_to_max_bytes_and_not_upscaled(max_bytes):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    jpeg_bytes, size = budget.encode_within_limits(pixels, budget.PictureLimits(1600, max_bytes))
    assert Image.open(io.BytesIO(jpeg_bytes)).size == size
    assert len(jpeg_bytes) <= max_bytes
    assert size == (400, 300) if max_bytes == 300_000 else size < (400, 300)
