"""The hashes in the `id`, `hash` and `digest` columns. docs/format.md defines them."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from cbir.arrays import Ints

_SEED = 42  # that of Spark SQL's `xxhash64`, which computed the hashes of format 1


def compute_ids(paths: pa.Array | pa.ChunkedArray) -> Ints:
    """Return hashes that are uniform from 0 to 2⁶³, so the smallest are a random sample."""
    return (_hash_values(paths) >> 1).astype(np.int64)


def hash_content(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def hash_vectors(vectors: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the hash of each vector's bytes, big-endian and with no leading zero byte."""
    hashes = _hash_values(vectors).tolist()
    return pa.array([value.to_bytes(8).lstrip(b"\0") or b"\0" for value in hashes], pa.binary())


def compute_digests(rows: pa.Table) -> Ints:
    """Return a hash of each row's non-null values in `label` and `metadata`."""
    columns = rows.select([name for name in ("label", "metadata") if name in rows.column_names])
    columns = columns.flatten()
    encoded_columns = []
    for name, column in zip(columns.column_names, columns.columns, strict=True):
        text = column.cast(pa.string())
        length = pc.binary_length(text).cast(pa.string())
        encoded_columns.append(pc.binary_join_element_wise(name, length, text, ":").fill_null(""))
    encoded = pc.binary_join_element_wise(*encoded_columns, "").combine_chunks().dictionary_encode()
    return _hash_values(encoded.dictionary).view(np.int64)[encoded.indices.to_numpy()]  # type: ignore[no-any-return]


def _hash_values(values: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    data = values.cast(pa.binary()).to_numpy(zero_copy_only=False)
    return np.fromiter((xxh64_intdigest(value, _SEED) for value in data), np.uint64, len(data))
