"""Every example in the README and the docs runs."""

import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from tests.containers import create_photo_members, write_container
from tests.data import REPOSITORY_ROOT
from tests.examples import extract_examples, run_examples
from tests.photos import write_photo
from tests.spark_sessions import JVM_OPTIONS

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
# tests/test_training_set_page.py runs the other one, and checks its result.
EXAMPLE_PAGES = [
    page for page in PAGES if extract_examples(page) and page.name != "training-sets.md"
]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The files that the examples name."""
    root = tmp_path_factory.mktemp("examples")
    for seed in range(12):
        write_photo(root / "photos" / ("cats", "dogs")[seed % 2] / f"{seed}.jpg", seed)
    for seed, name in enumerate(["query", "cat", "cup", "queries/a", "test/a", "photos/copy"]):
        write_photo(root / f"{name}.jpg", seed)
    for shard in range(2):
        members = create_photo_members(range(6 * shard, 6 * shard + 6))
        write_container(
            root / f"shards/{shard:05}.tar", {f"000{name}": data for name, data in members.items()}
        )
    (root / "photos.csv").write_text("path,rating\ncats/0.jpg,5\n")
    (root / "texts.csv").write_text("text\na red bus\ntwo dogs, running\n")
    for name in ("embeddings", "asked"):
        (root / name).mkdir()
        vectors = list(np.random.default_rng(0).random((30, 4)))
        pq.write_table(pa.table({"id": range(30), "vector": vectors}), root / name / "a.parquet")
    write_photo(root / "photos/cats/2.jpg", 99)
    cbir.build(root / "photos", root / "index", clusters=2)
    write_photo(root / "photos/cats/2.jpg", 2)
    cbir.build(root / "photos", root / "index")
    assert any(cbir.Index(root / "index").files()["deletion_vector"].to_pylist())
    for name in ("jobs", "scripts"):
        (root / name).symlink_to(REPOSITORY_ROOT / name)
    return root


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_examples_run(page, example_directory, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_SUBMIT_OPTS", JVM_OPTIONS)
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "examples", symlinks=True))
    run_examples(page, cli)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
