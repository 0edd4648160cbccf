"""The hand-crafted descriptors, their presets, and the extractor that concatenates them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbir.arrays import Floats, Pixels
from cbir.features.extractor import DescriptorSpec, FeatureExtractor
from cbir.features.handcrafted.correlogram import compute_correlogram
from cbir.features.handcrafted.covariance import compute_region_covariance
from cbir.features.handcrafted.edges import compute_edge_histogram
from cbir.features.handcrafted.gabor import compute_gabor_moments
from cbir.features.handcrafted.gist import compute_gist
from cbir.features.handcrafted.gradients import compute_gradient_cooccurrence
from cbir.features.handcrafted.hsv import compute_hsv_histogram
from cbir.features.handcrafted.lbp import compute_lbp_histogram
from cbir.features.handcrafted.moments import compute_colour_moments
from cbir.features.handcrafted.preprocessing import IMAGE_SIDE, PreprocessedImage
from cbir.features.handcrafted.wavelet import compute_wavelet_moments

type DescriptorFunction = Callable[[PreprocessedImage, dict[str, Any]], Floats]

# In the order of the raw vector. Each function maps the stored settings keys to parameters, so that
# renaming a parameter does not change the index format.
DESCRIPTOR_FUNCTIONS: dict[DescriptorSpec, DescriptorFunction] = {
    DescriptorSpec("hsv", 32, {"hues": 8, "saturations": 2, "values": 2}, weight=0.35): (
        lambda image, settings: compute_hsv_histogram(
            image, bin_counts=(settings["hues"], settings["saturations"], settings["values"])
        )
    ),
    DescriptorSpec("correlogram", 64, {"distances": [1, 3, 5, 7]}, weight=0.5): (
        lambda image, settings: compute_correlogram(image, distances=settings["distances"])
    ),
    DescriptorSpec("moments", 6, sqrt_count=0, weight=0.25): (
        lambda image, _: compute_colour_moments(image)
    ),
    DescriptorSpec("gabor", 48, sqrt_count=2, weight=0.5): (
        lambda image, _: compute_gabor_moments(image)
    ),
    DescriptorSpec("wavelet", 20, {"levels": 3}, sqrt_count=2, weight=0.5): (
        lambda image, settings: compute_wavelet_moments(image, level_count=settings["levels"])
    ),
    DescriptorSpec(
        "colour", 144, {"hues": 12, "saturations": 4, "values": 3}, sqrt_count=2, weight=0.7
    ): (
        lambda image, settings: compute_hsv_histogram(
            image, bin_counts=(settings["hues"], settings["saturations"], settings["values"])
        )
    ),
    DescriptorSpec("edges", 100, weight=0.8): lambda image, _: compute_edge_histogram(image),
    DescriptorSpec("lbp", 256, {"margin": 4}): (
        lambda image, settings: compute_lbp_histogram(image, margin=settings["margin"])
    ),
    DescriptorSpec("gradients", 128, {"orientations": 8, "distance": 3}, weight=0.7): (
        lambda image, settings: compute_gradient_cooccurrence(
            image, orientation_count=settings["orientations"], distance=settings["distance"]
        )
    ),
    DescriptorSpec("gist", 192, {"cells": 4}, weight=0.8): (
        lambda image, settings: compute_gist(image, grid_side=settings["cells"])
    ),
    DescriptorSpec("covariance", 231, is_non_negative=False, sqrt_count=0, weight=1.5): (
        lambda image, _: compute_region_covariance(image)
    ),
}

DESCRIPTOR_SPECS = {spec.name: spec for spec in DESCRIPTOR_FUNCTIONS}

_CLASSIC_NAMES = ("hsv", "correlogram", "moments", "gabor", "wavelet")
PRESETS = {
    "rich": (*_CLASSIC_NAMES, "edges", "lbp", "gradients", "gist", "covariance"),
    "classic": _CLASSIC_NAMES,
}


@dataclass(frozen=True)
class HandcraftedExtractor(FeatureExtractor):
    """Concatenates the descriptors in `descriptor_names`, which are keys of `DESCRIPTOR_SPECS`."""

    descriptor_names: tuple[str, ...]

    @property
    def name(self) -> str:
        presets = (preset for preset, names in PRESETS.items() if names == self.descriptor_names)
        return next(presets, ",".join(self.descriptor_names))

    @property
    def descriptor_specs(self) -> tuple[DescriptorSpec, ...]:
        return tuple(DESCRIPTOR_SPECS[name] for name in self.descriptor_names)

    @property
    def decode_size(self) -> tuple[int, int]:
        return IMAGE_SIDE, IMAGE_SIDE

    @property
    def batch_size(self) -> int:
        return 16

    def describe_images(self, images: Sequence[Pixels]) -> Floats:
        specs, batch_size = self.descriptor_specs, self.batch_size
        descriptors = np.empty((len(images), self.dimension_count), np.float32)
        for start in range(0, len(images), batch_size):
            batch = [PreprocessedImage(pixels) for pixels in images[start : start + batch_size]]
            rows, column = descriptors[start : start + len(batch)], 0
            # One descriptor at a time keeps its code and its tables in the CPU caches.
            for spec in specs:
                function, stop = DESCRIPTOR_FUNCTIONS[spec], column + spec.dimension_count
                rows[:, column:stop] = [function(image, spec.settings) for image in batch]
                column = stop
        return descriptors
