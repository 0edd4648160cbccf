"""Numba selects its target CPU once per process, so each SIMD path runs in a subprocess."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from scipy.spatial.distance import cdist

from cbir.knn.kernels import simd
from cbir.knn.metrics import create_metric

K = 5
# path: (required host feature, NUMBA_CPU_FEATURES)
SIMD_PATHS = {
    "vnni": ("avx512vnni", "+avx512vnni,+avx512bw"),
    "avx2": ("avx2", "+avx2"),
    "portable": (None, ""),
}
DEFAULT_SIMD_PATH = "vnni" if simd.USES_VNNI else "avx2" if simd.USES_AVX2 else "portable"
SCAN_SCRIPT = f"""
import pickle, sys
import numpy as np
from cbir.knn.kernels import simd
from cbir.knn.metrics import create_metric
from cbir.knn.scan import ScanPartition, scan_partitions

metric, results = create_metric("euclidean"), []
for queries, vectors in pickle.load(sys.stdin.buffer):
    partition = ScanPartition(vectors, np.arange(len(vectors)), metric)
    probes = [(partition, np.arange(len(queries)))]
    results.append(scan_partitions(queries, {K}, metric, probes).take_first({K}))
simd_path = "vnni" if simd.USES_VNNI else "avx2" if simd.USES_AVX2 else "portable"
pickle.dump((simd_path, results), sys.stdout.buffer)
"""


def generate_datasets():
    """Yield (queries, vectors) whose sizes are not multiples of a query group, tile or word."""
    rng = np.random.default_rng(0)
    for dimension in (3, 37, 128, 1100):
        shape = (913, dimension)
        # Values of ±1 give the largest codes, which would overflow a 16-bit sum of products.
        for vectors in rng.normal(size=shape), rng.choice([-1, 1], shape):
            # A query that is also a row has the largest dot product.
            yield vectors[7:20].astype("f4"), vectors[13:].astype("f4")


@pytest.mark.parametrize("simd_path", SIMD_PATHS)
def test_simd_path_matches_brute_force(simd_path, pytestconfig):
    required_feature, cpu_features = SIMD_PATHS[simd_path]
    if required_feature and not get_host_cpu_features().get(required_feature):
        pytest.skip(f"the CPU lacks {required_feature}")
    datasets = list(generate_datasets())
    environment = dict(os.environ)
    # Compiling takes seconds, so the default path shares the kernel cache of the other tests.
    if simd_path != DEFAULT_SIMD_PATH:
        environment |= {
            "NUMBA_CPU_NAME": "generic",
            "NUMBA_CPU_FEATURES": cpu_features,
            "NUMBA_CACHE_DIR": str(pytestconfig.cache.mkdir(f"numba-{simd_path}")),
        }
    output = subprocess.check_output(
        [sys.executable, "-c", SCAN_SCRIPT], input=pickle.dumps(datasets), env=environment
    )
    selected_path, results = pickle.loads(output)
    assert selected_path == simd_path
    metric = create_metric("euclidean")
    for (queries, vectors), candidates in zip(datasets, results, strict=True):
        expected_rows = cdist(queries, vectors).argsort(kind="stable")[:, :K]
        assert np.array_equal(candidates.addresses.reshape(-1, K), expected_rows)
        # Distances must be bitwise equal to those compiled for the host CPU.
        expected_distances = [
            metric.compute_distances(query, vectors[rows])
            for query, rows in zip(queries, expected_rows, strict=True)
        ]
        assert np.array_equal(candidates.distances.reshape(-1, K), expected_distances)
