"""The peers' indexes, each with the configurations to tune."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from math import sqrt
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa
from real_vectors import VectorSet
from tuning import Configuration, K
from workspace import Workspace

from cbir.arrays import Floats, Ints

IVF_FLAT = "faiss IVFFlat"

_MAX_TRAINING_ROW_COUNT = 160_000
_REFINE_FACTORS = (3, 4, 6, 9, 13)


def list_faiss_methods(
    workspace: Workspace, vector_set: VectorSet
) -> dict[str, Iterator[Configuration]]:
    """Return the configurations of each kind of index. An index is built at its first search."""
    vectors = vector_set.vectors
    row_count, dimension_count = vectors.shape
    flat_index = faiss.IndexFlatL2(dimension_count)
    flat_index.add(vectors)

    @cache
    def load_index(factory_string: str) -> Any:
        def build_index(path: Path) -> None:
            index = faiss.index_factory(dimension_count, factory_string)
            index.train(vectors[:_MAX_TRAINING_ROW_COUNT])
            index.add(vectors)
            faiss.write_index(index, str(path))

        path = workspace.get_or_create(f"faiss-{vector_set.name}-{factory_string}", build_index)
        return faiss.read_index(str(path))

    def search_index(
        factory_string: str, parameter: str, refine_factor: int, effort: float, queries: Floats
    ) -> Ints:
        index = load_index(factory_string)
        faiss.ParameterSpace().set_index_parameter(index, parameter, effort)
        if refine_factor:
            index = faiss.IndexRefine(index, flat_index)
            index.k_factor = refine_factor
        return index.search(queries, K)[1]

    def configure_indexes(
        factory_strings: list[str], refine_factors: tuple[int, ...], parameter: str = "nprobe"
    ) -> Iterator[Configuration]:
        for factory_string in factory_strings:
            for factor in refine_factors:
                yield Configuration(
                    f"`{factory_string}`, {parameter} {{}}{_format_refinement(factor)}",
                    partial(search_index, factory_string, parameter, factor),
                )

    ivf, half = f"IVF{round(sqrt(row_count))}", dimension_count // 2
    fine_ivf = f"IVF{4 * round(sqrt(row_count))}"
    pq_strings = [f"{ivf},PQ{half}x4fs", f"{ivf},PQ{2 * half}x4fs", f"{fine_ivf},PQ{half}x4fs"]
    pca_strings = [
        f"PCA{half},{ivf},PQ{half}x4fs",
        f"PCAR{half},{ivf},PQ{half}x4fs",
        f"PCA{half},{fine_ivf},PQ{half}x4fs",
        f"PCAR{half},{ivf},PQ{half // 2}x4fs",
        f"PCAR{half},{fine_ivf},PQ{half // 2}x4fs",
    ]
    return {
        "faiss PQ fast-scan": configure_indexes(pq_strings, _REFINE_FACTORS),
        "faiss PCA + PQ fast-scan": configure_indexes(pca_strings, _REFINE_FACTORS),
        "faiss RaBitQ fast-scan": configure_indexes(
            [f"RR{dimension_count},{ivf},RaBitQfs{bits}" for bits in ("", 4)], (2, 6, 13)
        ),
        "faiss HNSW": configure_indexes(["HNSW16"], (0,), "efSearch"),
        IVF_FLAT: configure_indexes([f"{ivf},Flat"], (0,)),
    }


def list_lancedb_methods(
    workspace: Workspace, vector_set: VectorSet
) -> dict[str, Iterator[Configuration]]:
    import lancedb

    vectors = vector_set.vectors

    @cache
    def load_table(index_type: str) -> Any:
        def build_table(directory: Path) -> None:
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            table = lancedb.connect(directory).create_table("t", pa.table({"vector": column}))
            list_count = 1 if "HNSW" in index_type else round(sqrt(len(vectors)))
            table.create_index(
                index_type=index_type, num_partitions=list_count, ef_construction=120
            )

        directory = workspace.get_or_create(f"lance-{vector_set.name}-{index_type}", build_table)
        return lancedb.connect(directory).open_table("t")

    def search_table(index_type: str, refine_factor: int, effort: float, queries: Floats) -> Ints:
        # Selecting only the row id avoids reading any column.
        def search_query(query: Floats) -> Any:
            builder = load_table(index_type).search(query).limit(K).select(["_distance"])
            if "HNSW" in index_type:
                builder = builder.nprobes(1).ef(max(effort, K * max(refine_factor, 1)))
            else:
                builder = builder.nprobes(effort)
            builder = builder.refine_factor(refine_factor) if refine_factor else builder
            return builder.with_row_id(True).to_arrow()["_rowid"].to_numpy()

        return np.array(list(map(search_query, queries)), np.int64)

    def configure_index(index_type: str, *refine_factors: int) -> Iterator[Configuration]:
        parameter = "ef" if "HNSW" in index_type else "nprobes"
        for factor in refine_factors:
            yield Configuration(
                f"`{index_type}`, {parameter} {{}}{_format_refinement(factor)}",
                partial(search_table, index_type, factor),
            )

    return {
        "LanceDB HNSW": configure_index("IVF_HNSW_SQ", 0, 2),
        "LanceDB IVF": chain(
            configure_index("IVF_FLAT", 0),
            configure_index("IVF_SQ", 0, 2),
            configure_index("IVF_RQ", 4, 8),
        ),
    }


def _format_refinement(refine_factor: int) -> str:
    return f", refining {refine_factor}k" if refine_factor else ""


def run_lsh_join(
    spark: Any,
    vector_directory: Path,
    query_directory: Path,
    output_directory: Path,
    max_distance: float,
    table_count: int,
    bucket_length: float,
) -> None:
    """Run MLlib's approximate similarity join, and write each query's `K` nearest as Parquet."""
    from pyspark.ml.feature import BucketedRandomProjectionLSH
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import Window
    from pyspark.sql import functions as F

    rows, queries = (
        spark.read.parquet(str(directory)).withColumn("vector", array_to_vector("vector"))
        for directory in (vector_directory, query_directory)
    )
    estimator = BucketedRandomProjectionLSH(
        inputCol="vector",
        outputCol="hashes",
        numHashTables=table_count,
        bucketLength=bucket_length,
        seed=1,
    )
    pairs = estimator.fit(rows).approxSimilarityJoin(queries, rows, max_distance, "distance")
    hits = pairs.select(
        F.col("datasetA.id").alias("query"), F.col("datasetB.id").alias("path"), "distance"
    )
    ranked_hits = hits.withColumn(
        "rank", F.row_number().over(Window.partitionBy("query").orderBy("distance"))
    )
    ranked_hits.where(F.col("rank") <= K).write.mode("overwrite").parquet(str(output_directory))
