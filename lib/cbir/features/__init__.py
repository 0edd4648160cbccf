"""Image descriptors: hand-crafted ones for colour, texture and layout, and neural ones."""

from cbir.features.extractor import DescriptorSpec, FeatureExtractor
from cbir.features.registry import DEFAULT_FEATURES, resolve_extractor, restore_extractor

__all__ = [
    "DEFAULT_FEATURES",
    "DescriptorSpec",
    "FeatureExtractor",
    "resolve_extractor",
    "restore_extractor",
]
