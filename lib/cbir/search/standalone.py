"""Describe and compare single images, with no index."""

from typing import Literal

from cbir.arrays import Floats
from cbir.config import SearchOptions
from cbir.features import DEFAULT_FEATURES, resolve_extractor
from cbir.sources.loading import ImageInput, open_image


def describe(image: ImageInput, features: str = DEFAULT_FEATURES) -> Floats:
    """Return the raw descriptors of `image`, concatenated into one float32 vector."""
    extractor = resolve_extractor(features)
    return extractor.describe_images([open_image(image, extractor.decode_size).pixels])[0]  # type: ignore[no-any-return]


def regions_distance(
    first: ImageInput,
    second: ImageInput,
    *,
    alpha: float = SearchOptions.alpha,
    threshold: float = SearchOptions.threshold,
    split: Literal["principal", "sum"] = SearchOptions.split,
) -> float:
    """Return the CBIRC distance between `first` and `second`, by which `regions` re-ranks."""
    from cbir.ranking import regions

    SearchOptions(alpha=alpha, threshold=threshold, split=split)  # validates the settings
    decode_size = resolve_extractor(DEFAULT_FEATURES).decode_size
    query, target = (open_image(image, decode_size).thumbnail for image in (first, second))
    distances = regions.compute_distances(
        query, target[None], alpha=alpha, threshold=threshold, split=split
    )
    return float(distances[0])
