"""List, name and describe the query images that a caller gives."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats
from cbir.config import convert_to_texts
from cbir.errors import CbirError, UsageError
from cbir.filesystem.names import encode_name
from cbir.images.crop import Crop
from cbir.search.indexed import IndexedImage, QueryImage, open_query_image, require_addresses
from cbir.search.queries import describe_queries
from cbir.search.searcher import Queries, Searcher

type QueryImages = QueryImage | Sequence[QueryImage]


def require_queries(
    images: QueryImages | None, indexed: str | Sequence[str] | None
) -> list[QueryImage]:
    if images is None and indexed is None:
        raise UsageError("nothing to search for; give `images` or `indexed`")
    return list_queries(() if images is None else images, () if indexed is None else indexed)


def list_queries(images: QueryImages, indexed: str | Sequence[str] = ()) -> list[QueryImage]:
    """Return `images`, and then the images whose paths are `indexed`."""
    paths = (
        encode_name(os.fspath(p)) if isinstance(p, os.PathLike) else p
        for p in _list_values(indexed)
    )
    return [
        *_list_values(images),
        *map(IndexedImage, convert_to_texts("indexed", list(paths), "path")),
    ]


def _list_values(values: Any) -> Sequence[Any]:
    """`values` is one value or a list, also as a column or a cell of a table of hits."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return list(values.to_pylist())
    values = values if isinstance(values, list | tuple) else [values]
    return [value.as_py() if isinstance(value, pa.Scalar) else value for value in values]


def map_images_by_name(images: QueryImages) -> dict[str, QueryImage]:
    """Return `images` keyed by their values in the `query` column of `Index.search`."""
    return {
        _format_query_name(image, index): image for index, image in enumerate(list_queries(images))
    }


def format_query_names(images: Sequence[QueryImage]) -> pa.Array:
    names = [_format_query_name(image, index) for index, image in enumerate(images)]
    return pa.array(names, pa.string())


def _format_query_name(image: QueryImage, query_index: int) -> str:
    image = image.path if isinstance(image, IndexedImage) else image
    if isinstance(image, str):
        return os.fsencode(image).decode("utf-8", "backslashreplace")
    return encode_name(os.fspath(image)) if isinstance(image, os.PathLike) else str(query_index)


def read_queries(
    searcher: Searcher, images: Sequence[QueryImage], crop: Crop | None = None
) -> Queries:
    """Describe `images`. A whole indexed image is not decoded, as the index has its vector."""
    row_reader = searcher.row_reader
    paths = {i: image.path for i, image in enumerate(images) if isinstance(image, IndexedImage)}
    if crop or not paths:
        extractor = searcher.snapshot.extractor
        decoded = (
            open_query_image(row_reader, each, extractor.decode_size, crop) for each in images
        )
        return describe_queries(searcher, extractor, decoded)
    stored = searcher.read_stored_queries(require_addresses(row_reader, list(paths.values())))
    if not (other_indices := [index for index in range(len(images)) if index not in paths]):
        return stored
    described = read_queries(searcher, [images[index] for index in other_indices]).to_arrays()
    arrays = {
        name: np.concatenate([each, described[name]]) for name, each in stored.to_arrays().items()
    }
    return Queries(**arrays)[np.argsort([*paths, *other_indices])]


def embed_examples(searcher: Searcher, images: Sequence[QueryImage]) -> Floats:
    """Return the vectors of `images`. A string that is no readable image may be an indexed path."""
    row_reader = searcher.row_reader
    vectors = np.empty((len(images), searcher.snapshot.manifest.dimension_count), np.float32)
    for vector, image in zip(vectors, images, strict=True):
        try:
            vector[:] = read_queries(searcher, [image]).vectors[0]
        except CbirError:
            if not isinstance(image, str) or (address := row_reader.find_addresses([image])) < 0:
                raise
            vector[:] = row_reader.read_vectors(address)[0]
    return vectors
