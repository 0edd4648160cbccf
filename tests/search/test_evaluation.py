import numpy as np
import pytest
from scipy.spatial.distance import cdist

import cbir
from tests import stored
from tests.data import require_dataset


def test_default_precision_on_wang_meets_minimum(wang_index):
    evaluation = cbir.Index(wang_index).evaluate()
    assert evaluation.queries == 1000
    for k, min_precision in {10: 0.89, 20: 0.89, 50: 0.79, 100: 0.67}.items():
        assert evaluation.precision[k] >= min_precision
    assert evaluation.scanned < 0.6


def test_default_precision_on_scenes_meets_minimum(scenes_index):
    assert cbir.Index(scenes_index).evaluate([20]).precision[20] >= 0.78


def test_classic_features_exceed_published_precision(tmp_path):
    cbir.build(require_dataset("wang"), tmp_path, features="classic", workers=2)
    index = cbir.Index(tmp_path)
    assert index.evaluate([20]).precision[20] >= 0.79
    vectors = stored.read_vectors(tmp_path)[1]
    approximate_hits, exact_hits = (
        np.reshape(index.search_vectors(vectors, rerank="none", probes=probes)["path"], (-1, 20))
        for probes in (None, "all")
    )
    assert (
        np.mean([np.isin(*rows) for rows in zip(exact_hits, approximate_hits, strict=True)]) >= 0.95
    )


@pytest.mark.parametrize("exclude_self", [False, True])
def test_metrics_match_brute_force_reference(wang_index, exclude_self):
    paths, vectors = stored.read_vectors(wang_index)
    labels = np.array([path.split("/")[0] for path in paths])
    order = np.argsort(cdist(vectors, vectors), axis=1, kind="stable")
    relevance = labels[order[:, exclude_self:][:, :30]] == labels[:, None]
    average_precisions = [
        sum(row[: i + 1].mean() for i in np.flatnonzero(row)) / 30 for row in relevance
    ]
    voted_labels = [max(row, key=list(row).count) for row in labels[order[:, 1:11]]]

    index = cbir.Index(wang_index)
    evaluation = index.evaluate([30, 5], exclude_self=exclude_self, probes="all", rerank="none")
    assert evaluation.precision == pytest.approx({5: relevance[:, :5].mean(), 30: relevance.mean()})
    assert evaluation.recall[30] == pytest.approx(
        relevance.sum(axis=1).mean() / (100 - exclude_self)
    )
    assert evaluation.per_label["food"][5] == pytest.approx(relevance[labels == "food", :5].mean())
    assert evaluation.mean_average_precision == pytest.approx(np.mean(average_precisions))
    assert evaluation.accuracy == pytest.approx(np.mean(voted_labels == labels))
    assert evaluation.scanned == 1


def test_evaluated_precision_matches_search_results(wang_index):
    index, (paths, vectors) = cbir.Index(wang_index), stored.read_vectors(wang_index)
    evaluation = index.evaluate(sample=250)
    query_paths = evaluation.by_query["path"].to_pylist()
    hits = index.search_vectors(vectors[np.searchsorted(paths, query_paths)]).to_pylist()
    precision = np.mean([query_paths[hit["query"]].startswith(hit["label"]) for hit in hits])
    assert evaluation.precision[20] == pytest.approx(precision)
    assert index.evaluate(20, sample=250).precision[20] == pytest.approx(precision)


@pytest.mark.parametrize("options", [{"metric": "jaccard"}, {"rerank": "regions"}], ids=str)
def test_sampled_evaluation_applies_search_options(wang_index, options):
    index = cbir.Index(wang_index)
    evaluation = index.evaluate([1, 20], sample=40, **options)
    assert evaluation.queries == 40
    assert evaluation.precision[1] == 1
    assert 0.5 < evaluation.precision[20] < 1
    assert evaluation.by_query["hits"] != index.evaluate([1, 20], sample=40).by_query["hits"]
