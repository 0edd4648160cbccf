"""Convert decoded images or a matrix to `Queries`."""

from collections.abc import Iterable
from itertools import batched

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from cbir.arrays import Floats
from cbir.errors import UsageError
from cbir.features import FeatureExtractor
from cbir.images.decode import THUMBNAIL_SIDE, DecodedImage
from cbir.search.searcher import Queries, Searcher

_NORM_TOLERANCE = 0.01  # allows for a stored vector that was rounded to float16


def describe_queries(
    searcher: Searcher, extractor: FeatureExtractor, images: Iterable[DecodedImage]
) -> Queries:
    """Describe and embed `images` with the index's `extractor`, one batch in memory at a time."""
    descriptor_batches = [np.empty((0, extractor.dimension_count), np.float32)]
    thumbnails = []
    for batch in batched(images, extractor.batch_size):
        descriptor_batches.append(extractor.describe_images([image.pixels for image in batch]))
        if searcher.reads_thumbnails:
            thumbnails += [image.thumbnail for image in batch]
    descriptors = np.concatenate(descriptor_batches)
    thumbnail_array = np.array(thumbnails, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
    return Queries(
        searcher.snapshot.model.embed_descriptors(descriptors),
        descriptors if searcher.reads_descriptors else None,
        thumbnail_array if searcher.reads_thumbnails else None,
    )


def create_vector_queries(searcher: Searcher, matrix: ArrayLike) -> Queries:
    """Validate `matrix`, whose rows are stored vectors or, for images, also raw descriptors."""
    vectors = _validate_matrix(matrix)
    snapshot, query_dimension = searcher.snapshot, vectors.shape[1]
    if searcher.reads_thumbnails:
        raise UsageError("rerank 'regions' compares pixels, so it needs image queries, not vectors")
    settings, stored_dimension = snapshot.manifest.settings, snapshot.manifest.dimension_count
    raw_dimension = sum(descriptor["size"] for descriptor in settings.descriptors)
    has_raw_dimension = settings.has_fitted_embedding and query_dimension == raw_dimension
    is_raw = np.full(len(vectors), has_raw_dimension)
    if has_raw_dimension and raw_dimension == stored_dimension:
        is_raw = _detect_raw_rows(vectors, snapshot.extractor)
    if searcher.reads_descriptors and not (has_raw_dimension and is_raw.all()):
        raise UsageError(
            "jaccard compares raw descriptors; "
            f"expected rows of dimension {raw_dimension} from `cbir.describe`"
        )
    if has_raw_dimension:
        snapshot.extractor.check_raw_queries()
        embedded = np.empty((len(vectors), stored_dimension), np.float32)
        embedded[is_raw] = snapshot.model.embed_descriptors(vectors[is_raw])
        if not is_raw.all():
            embedded[~is_raw] = vectors[~is_raw]
        return Queries(embedded, vectors if searcher.reads_descriptors else None)
    if query_dimension != stored_dimension:
        message = f"`matrix` has dimension {query_dimension}, expected {stored_dimension}"
        if settings.has_fitted_embedding:
            raise UsageError(
                f"{message} for stored vectors, or {raw_dimension} for raw descriptors from "
                f"`cbir.describe` with features={settings.features!r}"
            )
        raise UsageError(f"{message}; compute the queries in the same way as the indexed vectors")
    return Queries(vectors)


def _detect_raw_rows(vectors: Floats, extractor: FeatureExtractor) -> NDArray[np.bool_]:
    """Return a mask of the `vectors` that are raw descriptors, if stored ones match in dimension.

    A stored vector has unit length and a positive last coordinate. Its other coordinates have
    both signs, or are all zero for an image at the mean of the training sample.
    """
    norms, has_positive_bias = np.linalg.norm(vectors, axis=1), vectors[:, -1] > 0
    if not extractor.non_negative_mask.all():
        if (has_positive_bias & (norms < 1 + _NORM_TOLERANCE)).any():
            raise UsageError(
                f"raw {extractor.name} descriptors and this index's stored vectors both have "
                f"dimension {extractor.dimension_count}, and a query could be either; "
                "run `cbir index --retrain`, which gives the stored vectors another dimension"
            )
        return np.ones(len(vectors), bool)
    is_raw = (vectors >= 0).all(axis=1) & (vectors[:, :-1].any(axis=1) | ~has_positive_bias)
    is_stored = has_positive_bias & (np.abs(norms - 1) < _NORM_TOLERANCE)
    if not (is_raw | is_stored).all():
        raise UsageError(
            f"a query of dimension {extractor.dimension_count} is neither raw {extractor.name} "
            "descriptors, which are non-negative, nor a stored vector, which has unit length and "
            "a positive last coordinate; normalise a vector that was computed from stored ones"
        )
    return np.asarray(is_raw)


def _validate_matrix(matrix: ArrayLike) -> Floats:
    if isinstance(matrix, pa.Array | pa.ChunkedArray):  # NumPy makes an object array of its lists
        matrix = list(np.asarray(matrix))
    try:
        with np.errstate(over="ignore"):
            vectors = np.ascontiguousarray(np.atleast_2d(np.asarray(matrix, np.float32)))
    except TypeError, ValueError:
        raise UsageError("`matrix` is not numeric, or its rows differ in length") from None
    if vectors.ndim != 2:
        raise UsageError(f"`matrix` has shape {vectors.shape}, expected one row per query")
    if not (is_finite := np.isfinite(vectors).all(axis=1)).all():
        raise UsageError(
            f"query {is_finite.argmin()} contains NaN or infinity; remove or correct it"
        )
    return vectors
