"""`cbir audit` against brute force, on planted defects, and on unusual indexes."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

import cbir
from cbir.features.embedding import ResidualModel
from cbir.pipelines.batch import knn, routed
from tests import stored
from tests.data import require_dataset
from tests.photos import write_photo, write_photos
from tests.store.test_formats import copy_fixture, write_source

SCORE_NAMES = ["mislabel_score", "outlier_score", "blur_score"]


def run_audit(index, output, **options):
    """Return the summary, and the rows by path."""
    summary = cbir.audit(index, output, **options)
    table = pq.read_table(output)
    assert table.column_names == ["path", "label", "suggested_label", *SCORE_NAMES]
    rows = {row["path"]: row for row in table.to_pylist()}
    assert len(rows) == len(table) == summary.images
    return summary, rows


def build_vector_index(directory, vectors, labels, **options):
    vectors = list(np.asarray(vectors, np.float32))
    columns = {"id": range(len(vectors)), "vector": vectors, "label": pa.array(labels, pa.string())}
    pq.write_table(pa.table(columns), directory / "vectors.parquet")
    cbir.build(directory / "vectors.parquet", directory / "index", vectors=True, **options)
    return directory / "index"


def audit_vectors(directory, vectors, labels, **options):
    """Return the rows in the order of `vectors`."""
    index = build_vector_index(directory, vectors, labels, **options)
    _, rows = run_audit(index, directory / "audit")
    return [rows[str(row_index)] for row_index in range(len(vectors))]


def list_worst(rows, score_name, count):
    return [row["path"] for row in sorted(rows, key=lambda row: -row[score_name])[:count]]


def generate_classes(sizes, seed=0):
    """Return the vectors and labels of well-separated classes named "0", "1" and so on."""
    classes = np.repeat(np.arange(len(sizes)), sizes)
    vectors = 8 * np.eye(16)[classes] + np.random.default_rng(seed).normal(size=(len(classes), 16))
    return vectors, list(map(str, classes))


def compute_expected_scores(vectors, labels, row_index):
    """Score one row as docs/audit.md describes, with loops over all the distinct vectors."""
    distinct = {}
    for other_index in sorted(range(len(vectors)), key=str):  # the first path represents its copies
        distinct.setdefault(vectors[other_index].tobytes(), other_index)
    class_sizes = Counter(labels[i] for i in distinct.values())
    own_label, distances = labels[row_index], np.linalg.norm(vectors - vectors[row_index], axis=1)
    others = sorted((i for i in distinct.values() if distances[i]), key=distances.__getitem__)
    own_size, nearest = sum(labels[i] == own_label for i in others), others[:64]
    outlier_score = None
    if nearest:
        near, far = distances[nearest[:10]], distances[nearest[len(nearest) // 2 :]]
        outlier_score = max(1.15 * near.mean(), far.mean())
    voters = [i for i in nearest if labels[i] is not None]
    if not voters or own_label is None:
        return None, outlier_score
    bandwidth = np.mean(distances[voters] ** 2)
    kernel = [np.exp(-((vectors[voters] - vectors[i]) ** 2).sum(1) / bandwidth) for i in voters]
    targets = np.exp(-(distances[voters] ** 2) / bandwidth)
    weights = np.linalg.inv(kernel + 0.3 * np.eye(len(voters))) @ targets

    def compute_support(label, size):
        share = sum(weight for i, weight in zip(voters, weights, strict=True) if labels[i] == label)
        return share / sum(sorted(weights[weights > 0], reverse=True)[:size])

    rivals = {labels[i] for i in voters if labels[i] != own_label and class_sizes[labels[i]] > 1}
    rival_support = max([0, *(compute_support(label, class_sizes[label]) for label in rivals)])
    own_support = compute_support(own_label, own_size) if own_size else 0.3
    return 1 / (1 + np.exp(4 * own_support - 2 * rival_support)), outlier_score


def assert_brute_force_scores(rows, vectors, labels):
    vectors = np.asarray(vectors, np.float32).astype(float)
    for row_index, row in enumerate(rows):
        expected = compute_expected_scores(vectors, labels, row_index)
        assert (row["mislabel_score"], row["outlier_score"]) == pytest.approx(expected, abs=1e-4)
        assert (row["label"], row["blur_score"]) == (labels[row_index], None)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=10,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.integers(0, 19), st.sampled_from([None, *"aaabbcd"])), min_size=1))
def test_small_indexes_agree_with_brute_force(inline_tasks, tmp_path_factory, items):
    vector_indices, labels = map(list, zip(*items, strict=True))
    vectors = np.random.default_rng(0).normal(size=(20, 3))[vector_indices]
    rows = audit_vectors(tmp_path_factory.mktemp("audit"), vectors, labels, clusters=1)
    assert_brute_force_scores(rows, vectors, labels)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_clustered_index_agrees_with_brute_force(inline_tasks, tmp_path, monkeypatch, is_shuffled):
    if is_shuffled:  # as for a large index
        monkeypatch.setattr(routed, "MAX_BROADCAST_BYTES", 0)
        monkeypatch.setattr(knn, "MAX_DIRECT_READ_BYTES", 0)
    vectors, labels = generate_classes([80, 80, 80])
    labels[:10] = ["1", "2", "rare", "rare", "unique", None, None, None, None, None]
    assert_brute_force_scores(audit_vectors(tmp_path, vectors, labels, clusters=3), vectors, labels)


def test_small_classes_are_not_outvoted_and_wrong_labels_are_corrected(inline_tasks, tmp_path):
    vectors, labels = generate_classes([100, 100, 5, 2])
    expected_labels = labels.copy()
    labels[0], labels[1], labels[200], labels[2] = "1", "misspelt", "0", None
    rows = audit_vectors(tmp_path, vectors, labels)
    assert [row["suggested_label"] for row in rows] == expected_labels
    assert rows.pop(2)["mislabel_score"] is None
    assert set(list_worst(rows, "mislabel_score", 3)) == {"0", "1", "200"}


def test_copies_neither_hide_an_outlier_nor_outvote_a_class(inline_tasks, tmp_path):
    vectors, labels = generate_classes([70, 70])
    # The centre of class 0 is the nearest neighbour of most of its members.
    vectors = np.vstack([vectors, [vectors[:70].mean(0)] * 200, np.full((200, 16), 9)])
    labels += ["1"] * 200 + ["0"] * 200
    rows = audit_vectors(tmp_path, vectors, labels, clusters=8)
    assert [row["suggested_label"] for row in rows[:340]] == labels[:140] + ["0"] * 200
    assert set(list_worst(rows, "outlier_score", 200)) == set(map(str, range(340, 540)))


def test_distinct_labels_are_not_disputed(inline_tasks, tmp_path):
    rows = audit_vectors(tmp_path, generate_classes([80])[0], list(map(str, range(80))))
    assert all(row["suggested_label"] == row["label"] for row in rows)
    assert max(row["mislabel_score"] for row in rows) < 0.5


def test_outlier_score_of_images_includes_what_the_embedding_discards(mutable_collection, tmp_path):
    source, index = mutable_collection
    write_photos(source, 3, first_seed=100)
    assert cbir.build(source, index).action == "update"
    _, rows = run_audit(index, tmp_path / "audit")

    snapshot, table = cbir.Index(index).snapshot, stored.read_vector_rows(index)
    embedding, paths = snapshot.model.embedding, table["path"].to_pylist()
    raw = np.array(list(map(stored.read_descriptors(index).get, paths)))
    centred = np.sign(raw) * abs(raw) ** (0.5**embedding.sqrt_counts) - embedding.mean
    scales = ResidualModel.fit(embedding, raw, snapshot.extractor.descriptor_specs).column_scales
    errors = np.linalg.lstsq(embedding.projection / scales[:, None], (centred * scales).T)[1]
    assert np.count_nonzero(errors > 0.01) == 3  # the embedding spans the other 60 photos
    projections, vectors = centred @ embedding.projection, np.array(table["vector"].to_pylist())
    for path, projection, vector, error in zip(paths, projections, vectors, errors, strict=True):
        distances = np.linalg.norm(vectors - vector, axis=1)
        means = np.sqrt(distances * np.linalg.norm(projections - projection, axis=1))
        means = means[distances.argsort()[1:]]
        expected = np.hypot(max(1.15 * means[:10].mean(), means[31:].mean()), 1.4 * error**0.5)
        assert rows[path]["outlier_score"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("image_count", [0, 1, 2])
def test_tiny_unlabelled_index(inline_tasks, tmp_path, cli, image_count):
    source, index = tmp_path / "photos", tmp_path / "index"
    files = [write_photo(source / f"{seed}.jpg", seed) for seed in range(3)]
    cbir.build(source, index)
    for file in files[image_count:]:
        file.unlink()
    cbir.build(source, index, allow_removals=True)
    summary, rows = run_audit(index, tmp_path / "audit")
    assert (summary.images, summary.labelled, summary.disputed) == (image_count, 0, 0)
    for row in rows.values():
        assert (row["suggested_label"], row["mislabel_score"]) == (None, None)
        assert (row["outlier_score"] is None, row["blur_score"] > 0) == (image_count == 1, True)
    for command in (["audit", index, tmp_path / "audit"], ["info", index]):
        assert cli(*command, "--html", tmp_path / "page.html").exit_code == 0


def test_command_follows_updates_filters_and_snapshots(mutable_collection, tmp_path, cli):
    source, index = mutable_collection
    (source / "a/000.jpg").unlink()
    with Image.open(source / "a/003.jpg") as image:
        image.filter(ImageFilter.GaussianBlur(3)).save(source / "a/blurred.jpg")
    cbir.build(source, index)
    shutil.rmtree(source)  # the audit needs only the index
    output = tmp_path / "audit"
    (summary,) = cli("audit", index, output, "--where", "label = a", "--format", "json").rows
    rows = pq.read_table(output).to_pylist()
    assert (summary["snapshot"], summary["images"], summary["unmeasured"]) == (2, 20, 0)
    assert {"count", "route", "score", "publish"} < set(summary["stage_seconds"])
    assert {row["suggested_label"] for row in rows} == {"a"}
    assert list_worst(rows, "blur_score", 1) == ["a/blurred.jpg"]
    _, rows = run_audit(index, output, snapshot=1)
    assert sorted(rows) == sorted(cbir.Index(index, 1).paths())
    assert run_audit(index, output, where="label = absent")[1] == {}

    result = cli("audit", index, output, "--html", output / "page.html")
    assert (result.exit_code, "inside OUT" in result.stderr) == (2, True)
    result = cli("audit", index, index)
    assert (result.exit_code, "holds other files" in result.stderr) == (1, True)


@pytest.mark.parametrize("version", [1, 2])
def test_older_index_gets_blur_scores_from_unchanged_files(inline_tasks, version, tmp_path):
    source, index, output = tmp_path / "photos", copy_fixture(version, tmp_path), tmp_path / "audit"
    summary, _ = run_audit(index, output)  # its source is gone
    assert (summary.images, summary.unmeasured) == (6, 6)

    write_source(source)
    cbir.build(source, tmp_path / "new index")
    _, expected = run_audit(tmp_path / "new index", output)
    cbir.build(source, index, metadata=tmp_path / "stars.csv")
    shutil.copy(source / "a/0.bmp", source / "a/5.bmp")
    _, rows = run_audit(index, output)
    expected["a/5.bmp"]["blur_score"] = None
    assert all(rows[path]["blur_score"] == expected[path]["blur_score"] for path in expected)

    old_parts = set(stored.read_vector_rows(index)["part"].to_pylist())
    for seed in (0, 3, 4, 5):  # so that the old file of the images table is compacted
        (source / f"a/{seed}.bmp").unlink()
    write_photo(source / "a/new.jpg", 9)
    cbir.build(source, index, metadata=tmp_path / "stars.csv", allow_removals=True)
    assert old_parts.isdisjoint(stored.read_vector_rows(index)["part"].to_pylist())
    cbir.Index(index).snapshot.verify_files()
    summary, rows = run_audit(index, output)
    assert (summary.unmeasured, rows["a/1.bmp"]["blur_score"]) == (
        0,
        expected["a/1.bmp"]["blur_score"],
    )


def test_changed_labels_of_wang_are_found(wang_index, tmp_path):
    index, rng = shutil.copytree(wang_index, tmp_path / "index"), np.random.default_rng(0)
    labels = {path: path.partition("/")[0] for path in sorted(cbir.Index(index).paths())}
    true_labels = {str(path): labels[path] for path in rng.choice(list(labels), 30, replace=False)}
    for path, label in true_labels.items():
        labels[path] = str(rng.choice(sorted(set(labels.values()) - {label})))
    table = pa.table({"path": list(labels), "label": list(labels.values())})
    pq.write_table(table, tmp_path / "labels.parquet")
    cbir.build(require_dataset("wang"), index, metadata=tmp_path / "labels.parquet")
    _, rows = run_audit(index, tmp_path / "audit")
    assert len(true_labels.keys() & list_worst(rows.values(), "mislabel_score", 50)) >= 29
    assert sum(rows[path]["suggested_label"] == label for path, label in true_labels.items()) >= 26


@pytest.mark.parametrize("set_name", ["receipts", "covers/reference", "blurred"])
def test_planted_images_in_wang_are_found(tmp_path, set_name):
    source, rng = tmp_path / "photos", np.random.default_rng(0)
    shutil.copytree(require_dataset("wang"), source / "wang", copy_function=shutil.copyfile)
    is_blurred = set_name == "blurred"
    files = sorted(require_dataset("wang" if is_blurred else set_name).rglob("*.jpg"))
    for number, file in enumerate(rng.choice(files, 20, replace=False)):
        if is_blurred:
            with Image.open(file) as image:
                image.filter(ImageFilter.GaussianBlur(2)).save(source / f"{number}.jpg")
        else:
            shutil.copyfile(file, source / f"{number}.jpg")
    cbir.build(source, tmp_path / "index")
    _, rows = run_audit(tmp_path / "index", tmp_path / "audit")
    worst = list_worst(rows.values(), "blur_score" if is_blurred else "outlier_score", 40)
    assert sum("/" not in path for path in worst) >= 16
