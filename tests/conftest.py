"""The indexes and the command runner that all tests share. They use the local executor."""

import gc
import json
import os
import shutil
from dataclasses import dataclass

import pytest
from PIL import Image
from threadpoolctl import threadpool_limits

import cbir
from cbir.cli import main
from cbir.executors import local
from tests.data import REPOSITORY_ROOT, require_dataset
from tests.edits import generate_textured_photo, save_image, write_textured_photos
from tests.photos import write_photos
from tests.s3 import measure_requests, s3  # noqa: F401

# These run in one test process, which then starts one JVM and loads each model once.
SHARED_PROCESS_PATHS = (
    "executors/test_contract.py",
    "spark/test_frames.py",
    "test_docs.py",
    "search/test_texts.py",
    "features/neural",
    "server",
)
# These run first, so that parallel test processes finish together. test_session.py starts with no
# kernel, so the second process does not compile those that the first is compiling.
SLOW_PATHS = (
    *SHARED_PROCESS_PATHS,
    "executors/spark/test_session.py",
    "executors/spark/test_launching.py",
    "test_package.py",
    "test_training_set_page.py",
    "test_index.py",
)

# Idle OpenMP threads would spin on the cores that the other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(200_000)  # imports allocate many objects and no garbage


def pytest_collection_modifyitems(items):
    """Sort by `SLOW_PATHS`, and assign each file a group for `--dist loadgroup`."""
    ranks = {}
    for item in items:
        path = item.path.relative_to(REPOSITORY_ROOT / "tests")
        matches = (rank for rank, prefix in enumerate(SLOW_PATHS) if path.is_relative_to(prefix))
        ranks[item] = next(matches, len(SLOW_PATHS))
        group_name = "shared" if ranks[item] < len(SHARED_PROCESS_PATHS) else str(path)
        item.add_marker(pytest.mark.xdist_group(group_name))
    items.sort(key=ranks.get)


@pytest.fixture(scope="module", autouse=True)
def single_blas_thread():
    """Diffusion multiplies small matrices, where BLAS threads stall if the cores are busy."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(scope="session")
def wang_index(tmp_path_factory):
    index = tmp_path_factory.mktemp("wang") / "index"
    cbir.build(require_dataset("wang"), index, workers=2)
    return index


@pytest.fixture(scope="session")
def small_collection(tmp_path_factory):
    """Sixty generated photos and their index, as (source, index). Tests must not change them."""
    root = tmp_path_factory.mktemp("small")
    write_photos(root / "photos", 60)
    cbir.build(root / "photos", root / "index", workers=2)
    return root / "photos", root / "index"


@pytest.fixture(scope="session")
def keypoint_collection(tmp_path_factory):
    """24 textured photos, a crop of the first and a flat image, and their index with keypoints."""
    root = tmp_path_factory.mktemp("keypoints")
    write_textured_photos(root / "photos", 24)
    save_image(generate_textured_photo(0).crop((0, 0, 220, 160)), root / "photos/crops/000.jpg")
    save_image(Image.new("RGB", (300, 200), "teal"), root / "photos/flat/teal.png")
    cbir.build(root / "photos", root / "index", keypoints=True, workers=2)
    return root / "photos", root / "index"


@pytest.fixture
def inline_tasks(monkeypatch):
    """Run the local executor's tasks in this process, where patches apply."""
    monkeypatch.setattr(local, "run_tasks", lambda tasks, _: [task() for task in tasks])


@pytest.fixture
def mutable_collection(small_collection, tmp_path):
    """A copy of `small_collection` that a test may change."""
    return tuple(shutil.copytree(path, tmp_path / path.name) for path in small_collection)


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        assert self.exit_code == 0, self.stderr
        return [json.loads(line) for line in self.stdout.splitlines()]


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            main([os.fsdecode(a) if isinstance(a, os.PathLike) else str(a) for a in arguments])
        return CommandResult(raised.value.code, *capsys.readouterr())

    return run_command
