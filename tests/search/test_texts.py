"""Search by words, through each interface, with a tiny model and with the real SigLIP."""

import csv
import html
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

import cbir
from cbir.errors import CbirError, UsageError
from cbir.features.extractor import TEXT_FEATURES
from cbir.features.neural import extractor as neural_extractor
from tests.data import require_dataset
from tests.photos import write_photo
from tests.two_tower_models import embed_with_transformers, save_two_tower_model

TEXTS = ["a red bus", "café, sea", "two dog"]
HIT_ORDER = [("query", "ascending"), ("rank", "ascending")]


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return save_two_tower_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def index_directory(features, small_collection, tmp_path_factory):
    directory = tmp_path_factory.mktemp("text") / "index"
    cbir.build(small_collection[0], directory, features=features, workers=2)
    return directory


@pytest.fixture(scope="module")
def index(index_directory):
    return cbir.Index(index_directory)


@pytest.fixture(scope="module")
def photos(small_collection):
    return sorted(small_collection[0].rglob("*.jpg"))


def compute_distances(features, index, texts):
    """Return the distance of each of `texts` to each indexed path, by brute force."""
    vectors = np.array([cbir.describe(index.locate(path), features) for path in index.paths()])
    text_vectors = embed_with_transformers(features[3:], [index.locate("a/000.jpg")], texts)[1]
    return np.linalg.norm(text_vectors[:, None] - vectors, axis=2)


def test_real_model_ranks_captions_as_transformers_does(tmp_path, inline_tasks):
    dataset = require_dataset("captions")
    with (dataset / "captions.csv").open() as file:
        captions = {row["path"]: row["caption"] for row in list(csv.DictReader(file))[:50:5]}
    files = [shutil.copy(dataset / "images" / name, tmp_path) for name in captions]
    cbir.build(tmp_path, tmp_path / "index", features=TEXT_FEATURES)
    index, texts = cbir.Index(tmp_path / "index"), list(captions.values())
    hits = index.search_text(texts, 3)

    image_vectors, text_vectors, _ = embed_with_transformers(TEXT_FEATURES[3:], files, texts)
    distances = np.linalg.norm(text_vectors[:, None] - image_vectors, axis=2)
    expected_paths = np.array(list(captions))[distances.argsort()[:, :3]]
    assert hits["path"].to_pylist() == expected_paths.ravel().tolist()
    np.testing.assert_allclose(hits["distance"], np.sort(distances)[:, :3].ravel(), atol=1e-4)
    assert np.mean(expected_paths[:, 0] == list(captions)) >= 0.9  # chance is 0.1
    tokenizer = index.snapshot.manifest.settings.descriptors[0]["settings"]["joint"]["tokenizer"]
    assert "spiece.model" in tokenizer["names"]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_hits_match_brute_force(features, index, metric):
    distances = compute_distances(features, index, TEXTS)
    hits = index.search_text(TEXTS, 5, metric=metric, probes="all")
    assert hits["query"].to_pylist() == np.repeat(TEXTS, 5).tolist()
    assert hits["path"].to_pylist() == [index.paths()[i] for i in distances.argsort()[:, :5].flat]
    if metric == "euclidean":
        np.testing.assert_allclose(hits["distance"], np.sort(distances)[:, :5].ravel(), atol=1e-5)


def test_default_probes_find_the_exact_hits(index):
    actual, expected = (index.search_text(TEXTS, **o) for o in ({}, {"probes": "all"}))
    assert len(actual.join(expected.select([0, 2]), ["query", "path"], join_type="inner")) >= 57
    assert index.snapshot.manifest.extensions == {"joint": "read"}
    assert not index.search_text([])
    assert index.search_text(pa.chunked_array([TEXTS])).equals(actual)


def test_filter_applies(index):
    expected = [row for row in index.search_text("cat", 60).to_pylist() if row["label"] == "b"]
    hits = index.search_text("cat", 4, where="label = b")
    assert hits["path"].to_pylist() == [row["path"] for row in expected[:4]]


def test_examples_move_their_own_rank(index):
    paths = index.search_text("cat", 60)["path"].to_pylist()
    liked, unliked = (
        index.search_text("cat", 60, **{name: paths[30]})["path"].to_pylist().index(paths[30])
        for name in ("like", "unlike")
    )
    assert liked < 30 < unliked


def test_command_takes_texts_and_images(cli, index, index_directory, photos):
    arguments = "search", index_directory, photos[0], "--text", *TEXTS, "-k", 2, "--format", "json"
    expected = [*index.search(photos[0], 2).to_pylist(), *index.search_text(TEXTS, 2).to_pylist()]
    assert cli(*arguments).rows == expected


def test_page_shows_a_text_as_text(cli, index_directory, tmp_path):
    texts, page_file = ["<b>cat</b>", "a/000.jpg"], tmp_path / "page.html"
    result = cli("search", index_directory, "--text", *texts, "-k", 1, "--html", page_file)
    page = page_file.read_text()
    assert result.exit_code == 0
    assert page.count('class="card text"') == 2
    assert html.escape(texts[0]) in page
    assert texts[0] not in page
    assert "unavailable" not in page


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["search", "a red bus"], 1, "search by words with --text 'a red bus'"),
        (["search", "missing.jpg"], 1, "give an image file\n"),
        (["search"], 2, "give an IMAGE, --indexed PATH or --text"),
        (["search", "--text", "cat", __file__], 2, "give IMAGE before --text"),
        (["search", "--text", ""], 2, "it is empty"),
        (["search", "--text", "cat " * 20], 2, "it has 21 tokens, and the model reads 12"),
        (["search", "--text", "cat", "--crop", "0,0,9,9"], 2, "--crop"),
        (["search", "--text", "cat", "--rerank", "regions"], 2, "needs images, not text"),
        (["search", "--text", "cat", "--metric", "jaccard"], 2, "does not compare a text"),
        (["batch", "q.csv", "out", "--text", "--match"], 2, "--text does not apply to --match"),
        (["batch", "q.csv", "out", "--text", "--vectors"], 2, "--vectors does not apply"),
        (["classify", "q.jpg", "--labels", "cat, CAT,"], 2, "has 1 distinct value,"),
        (["classify", "q.jpg", "--labels", "cat,dog", "-k", "3"], 2, "`k` does not apply"),
    ],
)
def test_invalid_command_names_the_cause(cli, index_directory, arguments, exit_code, message):
    result = cli(arguments[0], index_directory, *arguments[1:])
    assert (result.exit_code, message in result.stderr) == (exit_code, True), result.stderr


@pytest.mark.parametrize("texts", [None, b"cat", ["cat", 3]])
def test_value_that_is_not_text_is_rejected(index, texts):
    with pytest.raises(UsageError, match="expected str"):
        index.search_text(texts)


def test_features_without_a_text_tower_name_a_model(small_collection, photos, tmp_path):
    index = cbir.Index(small_collection[1])
    for run_query in [
        lambda: index.search_text("cat"),
        lambda: index.classify(photos[0], labels="cat,dog"),
        lambda: cbir.batch(small_collection[1], tmp_path / "q.csv", tmp_path / "out", text=True),
    ]:
        with pytest.raises(CbirError, match=f"rich`, which cannot compare words.*{TEXT_FEATURES}"):
            run_query()


@pytest.mark.parametrize(
    "content",
    [
        "text\na red bus\ncafé, sea\n\ntwo dog\na red bus\n",
        '\ufeffMy queries\r\nid;Text \r\n1;a red bus\r\n2;café, sea\r\n;\r\n3;"two dog"\r\n',
        'day,text\n01/02/2024,a red bus\n02/01/2024,"café, sea"\n,two dog',
    ],
)
def test_batch_of_csv_gives_the_rows_of_search(cli, index, index_directory, tmp_path, content):
    (tmp_path / "queries.csv").write_bytes(content.encode())
    arguments = index_directory, tmp_path / "queries.csv", tmp_path / "hits", "--format", "json"
    [summary] = cli("batch", "--text", *arguments, "--where", "label != a").rows
    assert (summary["queries"], summary["skipped"]) == (3, 0)
    actual = pq.read_table(tmp_path / "hits").sort_by(HIT_ORDER)
    assert actual.equals(index.search_text(TEXTS, where="label != a"))


def test_batch_skips_invalid_texts(index, index_directory, tmp_path):
    texts = [f"{'red ' * (n % 9)}bus{' ' * n}" for n in range(150)]
    table = pa.table({"TEXT": [*texts, None, "cat " * 20], "other": [[1]] * 152})
    pq.write_table(table, queries := tmp_path / "queries.parquet")
    summary = cbir.batch(index_directory, queries, tmp_path / "hits", text=True, k=2, workers=2)
    actual = pq.read_table(tmp_path / "hits").sort_by(HIT_ORDER)
    assert actual.equals(index.search_text(sorted(texts), 2))
    assert sorted(summary.skipped["path"].to_pylist()) == ["", "cat " * 20]


@pytest.mark.parametrize(
    ("content", "message"),
    [("caption\ncat\n", "no column is named 'text'"), ("text\n", "has no query")],
)
def test_batch_without_texts_fails(index_directory, tmp_path, content, message):
    (tmp_path / "queries.csv").write_text(content)
    with pytest.raises(CbirError, match=message):
        cbir.batch(index_directory, tmp_path / "queries.csv", tmp_path / "hits", text=True)


def test_batch_of_texts_without_the_flag_names_it(index_directory, tmp_path):
    (tmp_path / "queries.csv").write_text("Text\ncat\n")
    with pytest.raises(CbirError, match="use `batch --text`"):
        cbir.batch(index_directory, tmp_path / "queries.csv", tmp_path / "hits")
    with pytest.raises(UsageError, match="`queries` is a list"):
        cbir.batch(index_directory, TEXTS, tmp_path / "hits", text=True)


def test_labels_get_the_probabilities_of_the_model(cli, features, index_directory, photos):
    labels, files = ["cat", "red_bus", "a dog"], photos[::15]
    prompts = ["a photo of a cat.", "a photo of a red bus.", "a photo of a dog."]
    logits = embed_with_transformers(features[3:], files, prompts)[2]
    flags = "--labels", ", ".join(labels), "--format", "json"
    rows = cli("classify", index_directory, *files, *flags).rows
    assert [row["label"] for row in rows] == [labels[i] for i in logits.argmax(1)]
    shares = [row["share"] for row in rows]
    np.testing.assert_allclose(shares, softmax(logits, 1).max(1), atol=0.01)


def test_other_commands_read_the_index(features, index_directory, mutable_collection, tmp_path):
    source, directory = mutable_collection[0], shutil.copytree(index_directory, tmp_path / "text")
    shutil.copy(source / "a/000.jpg", source / "copy.jpg")
    query = write_photo(source / "new.jpg", 100)
    assert cbir.build(source, directory, features=features, workers=2).added == 2
    hit = cbir.Index(directory).search_vectors([cbir.describe(query, features)], 1).to_pylist()[0]
    assert (hit["path"], hit["distance"]) == ("new.jpg", 0)
    cbir.duplicates(directory, tmp_path / "copies", workers=2)
    assert set(pq.read_table(tmp_path / "copies")["path"].to_pylist()) == {"a/000.jpg", "copy.jpg"}
    cbir.audit(directory, tmp_path / "audit", workers=2)
    scores = pq.read_table(tmp_path / "audit")["outlier_score"].to_numpy()
    assert (len(scores), scores.min() > 0, scores.max() < 2.3) == (62, True, True)


def test_index_of_pooled_tokens_keeps_them(small_collection, photos, tmp_path, monkeypatch):
    features, directory = save_two_tower_model(tmp_path / "model") + "@48", tmp_path / "index"
    with monkeypatch.context() as patch:  # as in the releases that had no text search
        patch.setattr(neural_extractor, "has_two_towers", lambda _: False)
        cbir.build(small_collection[0], directory, features=features, workers=2)
    neural_extractor._create_extractor.cache_clear()
    assert "joint" not in json.dumps(cbir.Index(directory).snapshot.manifest.to_dict())

    assert cbir.build(small_collection[0], directory, features=features).action == "none"
    index = cbir.Index(directory)
    assert index.search(photos[7], 1)["distance"].to_pylist() == [0]
    with pytest.raises(CbirError, match=r"pooled tokens.*--rebuild"):
        index.search_text("cat")
    with pytest.raises(CbirError, match=r"pooled tokens.*--rebuild"):
        index.search_vectors([cbir.describe(photos[7], features)])
    cbir.build(small_collection[0], directory, rebuild=True, workers=2)
    assert len(cbir.Index(directory).search_text("cat")) == 20
