"""The spatial layout of texture, based on GIST (Oliva and Torralba, 2001)."""

import numpy as np

from cbir.arrays import Floats
from cbir.features.handcrafted.gabor import WINDOW_SIDES, compute_gabor_amplitudes
from cbir.features.handcrafted.preprocessing import PreprocessedImage, average_blocks

# Added to the divisor, so that normalisation does not amplify noise in a flat region such as sky.
NOISE_AMPLITUDE = 0.003


def compute_gist(image: PreprocessedImage, grid_side: int) -> Floats:
    """Return the contrast-normalised Gabor amplitudes in a `grid_side` × `grid_side` grid.

    Flattened from (2 scales, 6 orientations, row, column); non-negative. Unlike in the paper,
    contrast is normalised after filtering, by the local mean amplitude of all filters, and the four
    scales are averaged in pairs.
    """
    amplitudes_by_scale = image.get_or_compute(compute_gabor_amplitudes)
    pooled_amplitudes = np.array(
        [average_blocks(amplitudes, min(WINDOW_SIDES)) for amplitudes in amplitudes_by_scale]
    )
    planes = pooled_amplitudes.reshape(-1, *pooled_amplitudes.shape[2:])
    planes /= np.add.reduce(planes) / len(planes) + np.float32(NOISE_AMPLITUDE)
    cell_sums = average_blocks(pooled_amplitudes[0::2] + pooled_amplitudes[1::2], grid_side)
    return np.asarray(cell_sums.ravel() / 2, np.float32)
