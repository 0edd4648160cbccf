"""Turn the hits of a group of indexed rows into their mislabel and outlier scores."""

import numpy as np
import pyarrow as pa

from cbir.arrays import Doubles, Floats, Ints, bytes_to_matrix, matrix_to_bytes, to_contiguous
from cbir.executors.base import Handle, pad_columns
from cbir.pipelines.audit.class_sizes import ClassSizes
from cbir.pipelines.audit.queries import RECORD_COLUMNS
from cbir.pipelines.operations import set_columns
from cbir.ranking.mislabels import NO_LABEL, LabelColumn, score_labels
from cbir.ranking.neighbourhoods import NEIGHBOUR_COUNT, Neighbourhoods
from cbir.ranking.outliers import score_outliers
from cbir.search.hits import Hits
from cbir.search.searcher import Searcher
from cbir.store import schema

SCORE_NAMES = ("mislabel_score", "outlier_score", "blur_score")
AUDIT_ROW = pa.schema(
    dict.fromkeys(("path", "label", "suggested_label"), pa.string())
    | dict.fromkeys(SCORE_NAMES, pa.float64())
)
# `neighbours` has the int64 addresses of the `PREVIEW_NEIGHBOUR_COUNT` nearest, padded with -1.
SCORED = pa.schema(
    [
        *AUDIT_ROW,
        *(schema.VECTOR_ROW.field(name) for name in RECORD_COLUMNS if name != "label"),
        ("neighbours", pa.binary()),
    ]
)
PREVIEW_NEIGHBOUR_COUNT = 5

_BATCH_BYTES = 4 << 20  # of each temporary array, so that the arrays stay in the CPU's cache


def score_hits(
    class_sizes: Handle[ClassSizes], searcher: Searcher, hits: Hits, block: pa.Table
) -> pa.Table:
    """Return a `SCORED` row for each query of `block`. `add_image_scores` completes it."""
    column_count = max(searcher.snapshot.manifest.dimension_count, NEIGHBOUR_COUNT)
    batch_size = max(_BATCH_BYTES // (8 * NEIGHBOUR_COUNT * column_count), 1)
    tables = []
    for start in range(0, len(block), batch_size):
        span = slice(*np.searchsorted(hits.query_indices, [start, start + batch_size]))
        query_indices = hits.query_indices[span] - start
        batch_hits = Hits(
            query_indices, hits.ranks[span], hits.addresses[span], hits.distances[span]
        )
        batch = block[start : start + batch_size]
        tables.append(_score_batch(class_sizes.value, searcher, batch_hits, batch))
    return pa.concat_tables(tables).combine_chunks()


def convert_scores(scores: Doubles) -> pa.Array:
    """Return `scores` as a column, with null for NaN."""
    return pa.array(scores, mask=np.isnan(scores))


def _score_batch(
    class_sizes: ClassSizes, searcher: Searcher, hits: Hits, block: pa.Table
) -> pa.Table:
    reader, query_count = searcher.row_reader, len(block)
    centres, vectors = bytes_to_matrix(block["vector"]), reader.read_vectors(hits.addresses)
    neighbourhoods = Neighbourhoods.from_hits(centres, hits.query_indices, vectors, hits.distances)

    hit_labels = reader.take_columns(hits.addresses, "label")[0]
    labels = pa.concat_arrays([to_contiguous(block["label"]), hit_labels]).dictionary_encode()
    own_codes, hit_codes = np.split(labels.indices.fill_null(NO_LABEL).to_numpy(), [query_count])
    sizes = np.append(class_sizes.get_sizes(labels.dictionary), 0)  # the last is for `NO_LABEL`
    is_same_label = hit_codes == own_codes[hits.query_indices]
    own_counts = _count_copies(centres, hits.query_indices[is_same_label], vectors[is_same_label])
    neighbour_codes = hit_codes[neighbourhoods.hit_indices]
    scores, suggested_codes = score_labels(
        neighbourhoods,
        LabelColumn(own_codes, sizes[own_codes] - own_counts),
        LabelColumn(neighbour_codes, sizes[neighbour_codes]),
    )

    is_embedded = searcher.snapshot.manifest.settings.has_fitted_embedding
    outlier_scores = score_outliers(neighbourhoods, is_embedded=is_embedded)
    addresses = np.where(neighbourhoods.is_valid, hits.addresses[neighbourhoods.hit_indices], -1)
    suggested_indices = pa.array(suggested_codes, mask=suggested_codes == NO_LABEL)
    rows = set_columns(
        block,
        path=block["name"],
        suggested_label=labels.dictionary.take(suggested_indices),
        mislabel_score=convert_scores(scores),
        outlier_score=convert_scores(outlier_scores),
        neighbours=matrix_to_bytes(addresses[:, :PREVIEW_NEIGHBOUR_COUNT].astype(np.int64)),
    )
    return pad_columns(rows, SCORED)


def _count_copies(centres: Floats, query_indices: Ints, vectors: Floats) -> Ints:
    """Return, for each of `centres`, the number of its hits whose vector equals it."""
    is_copy = (vectors == centres[query_indices]).all(1)
    return np.bincount(query_indices[is_copy], minlength=len(centres))
