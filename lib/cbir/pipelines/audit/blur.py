"""The blur score, from the stored sharpness or else from the source file."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Doubles
from cbir.filesystem import open_directory
from cbir.images.sharpness import SHARPNESS_SIDE, measure_sharpness
from cbir.pipelines.decoding import decode_records, iterate_records


def score_blur(source: str, rows: pa.Table, sharpness: pa.Array) -> Doubles:
    """Return a score for each of `rows`, which have `path`, `file_size` and `hash`, or else NaN."""
    if sharpness.null_count:
        is_missing = sharpness.is_null()
        measured = pa.array(_measure_files(source, rows.filter(is_missing)), sharpness.type)
        sharpness = pc.replace_with_mask(sharpness, is_missing, measured)
    return np.reciprocal(1 + np.asarray(sharpness.to_numpy(zero_copy_only=False), np.float64))


def _measure_files(source: str, rows: pa.Table) -> Iterator[float | None]:
    """Yield the sharpness of each file, or None if it is unreadable or no longer has its `hash`."""
    records = iterate_records(iter([rows.select(["path", "file_size"])]))
    decoded = decode_records(open_directory(source), records, (SHARPNESS_SIDE, SHARPNESS_SIDE))
    for (record, image), indexed_hash in zip(decoded, rows["hash"].to_pylist(), strict=True):
        yield measure_sharpness(image.pixels) if image and record.hash == indexed_hash else None
