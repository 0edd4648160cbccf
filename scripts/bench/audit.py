"""How many planted defects `cbir audit` finds, and its time, for docs/audit.md.

The columns of cleanlab and cleanvision need PEER_PYTHON, the interpreter of an environment that
has `cleanlab[datalab]` and `cleanvision`.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

import cv2
import numpy as np
import pyarrow.parquet as pq
from harness import (
    CORE_COUNT,
    measure_interleaved,
    run_process,
)
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from workspace import DATASETS_DIRECTORY, SCENES_DIRECTORY, WANG_DIRECTORY, Workspace

import cbir
from jobs import measure_job

type Scores = Mapping[str, float]  # by path
type Degradation = Callable[[Image.Image, np.random.Generator], Image.Image]

PLANTED_COUNT = 20
INSPECTED_COUNT = 40
CHANGED_FRACTION = 0.03
INSPECTED_FRACTION = 0.05
PLAIN_VOTER_COUNT = 30
LARGE_IMAGE_COUNT = 30_000
# (row title, the sets that are planted, whether an update adds them)
OUTLIER_CASES = [
    ("receipts", ["receipts"], False),
    ("covers", ["covers/reference"], False),
    ("photos of covers", ["covers/query"], False),
    ("10 receipts, 10 covers", ["receipts", "covers/reference"], False),
    ("the same, by an update of the index", ["receipts", "covers/reference"], True),
]


class Trial:
    """A copy of a dataset that can be damaged, then indexed and scored."""

    def __init__(self, directory: Path, dataset_directory: Path) -> None:
        self._directory, self._index_directory = directory, directory / "index"
        self.source = directory / "source"
        shutil.copytree(dataset_directory, self.source, copy_function=shutil.copyfile)
        for path in (self.source, *self.source.iterdir()):
            path.chmod(0o755)  # the dataset may be read-only
        self.files = sorted(self.source.rglob("*.jpg"))
        self.planted_paths: set[str] = set()

    def mark_planted(self, file: Path) -> None:
        self.planted_paths.add(str(file.relative_to(self.source)))

    def count_found(self, scores: Scores | None, inspected_count: int) -> int | None:
        """Ties are ordered by a hash, since the order of paths may reveal the planted files."""
        if scores is None:
            return None
        paths = sorted(scores, key=lambda path: (-scores[path], crc32(path.encode())))
        return len(self.planted_paths.intersection(paths[:inspected_count]))

    def update_index(self) -> None:
        cbir.build(self.source, self._index_directory, workers=CORE_COUNT)

    def run_audit(self, score_name: str) -> Scores:
        self.update_index()
        cbir.audit(self._index_directory, self._directory / "audit", workers=CORE_COUNT)
        rows = pq.read_table(self._directory / "audit").to_pydict()
        return dict(zip(rows["path"], rows[score_name], strict=True))

    def run_plain_vote(self) -> Scores:
        """Return the share of each image's re-ranked neighbours that have another label."""
        index, rows = cbir.Index(self._index_directory), self._read_index()
        hits = index.search_vectors(rows["vectors"], PLAIN_VOTER_COUNT + 1)
        votes = np.array(hits["label"].to_pylist()).reshape(len(index), -1)[:, 1:]
        shares = (votes != rows["labels"][:, None]).mean(1)
        return dict(zip(rows["paths"].tolist(), shares.tolist(), strict=True))

    def run_peer(self, score_name: str) -> Scores | None:
        """cleanlab has no features of its own, and gets the vectors of the index."""
        if not (python := os.environ.get("PEER_PYTHON")):
            return None
        arguments = "cleanvision", self.source
        if score_name != "blur_score":
            arguments = "cleanlab", self._directory / "rows.npz"
            np.savez(arguments[1], allow_pickle=False, **self._read_index())
        output_file = self._directory / "peer.json"
        run_process(python, Path(__file__).with_name("audit_peers.py"), *arguments, output_file)
        return dict(json.loads(output_file.read_text())[score_name])

    def _read_index(self) -> dict[str, NDArray[Any]]:
        index = cbir.Index(self._index_directory)
        addresses = np.arange(len(index))
        paths, labels = index.row_reader.take_columns(addresses, "path", "label")
        return {
            "paths": np.array(paths.to_pylist()),
            "labels": np.array(labels.to_pylist()),
            "vectors": index.row_reader.read_vectors(addresses),
        }


def measure_trials(
    workspace: Workspace,
    dataset_directory: Path,
    default_seed_count: int,
    run_trial: Callable[[Trial, np.random.Generator], Sequence[float | None]],
    number_format: str = ".1f",
) -> list[str]:
    """Return a table cell for each result of `run_trial`: its mean and minimum over the seeds."""
    results = []
    for seed in range(workspace.get_round_count(default_seed_count)):
        with TemporaryDirectory(dir=workspace.directory) as directory:
            trial = Trial(Path(directory), dataset_directory)
            results.append(run_trial(trial, np.random.default_rng(1000 + seed)))
    columns = ([v for v in column if v is not None] for column in zip(*results, strict=True))
    return [
        f"{mean(values):{number_format}} ({min(values):{number_format}})".replace(".0)", ")")
        if values
        else "not run"
        for values in columns
    ]


def change_labels(trial: Trial, rng: np.random.Generator) -> list[float | None]:
    changed_count = round(CHANGED_FRACTION * len(trial.files))
    label_directories = sorted({file.parent for file in trial.files})
    for file_index in rng.choice(len(trial.files), changed_count, replace=False):
        file = trial.files[file_index]
        others = [directory for directory in label_directories if directory != file.parent]
        trial.mark_planted(
            file.rename(others[rng.integers(len(others))] / f"{file_index}-moved.jpg")
        )
    rankings = (
        trial.run_audit("mislabel_score"),
        trial.run_plain_vote(),
        trial.run_peer("mislabel_score"),
    )
    inspected_count = round(INSPECTED_FRACTION * len(trial.files))
    counts = (trial.count_found(scores, inspected_count) for scores in rankings)
    return [count and count / changed_count for count in counts]


def count_planted(trial: Trial, score_name: str) -> list[int | None]:
    rankings = trial.run_audit(score_name), trial.run_peer(score_name)
    return [trial.count_found(scores, INSPECTED_COUNT) for scores in rankings]


def plant_outliers(
    set_names: Sequence[str], is_update: bool, trial: Trial, rng: np.random.Generator
) -> list[int | None]:
    """If `is_update`, the embedding is fitted before the outliers are added."""
    if is_update:
        trial.update_index()
    for set_index, set_name in enumerate(set_names):
        files = sorted((DATASETS_DIRECTORY / set_name).glob("*.jpg"))
        for file_index in rng.choice(len(files), PLANTED_COUNT // len(set_names), replace=False):
            label_directory = trial.files[rng.integers(len(trial.files))].parent
            planted_file = label_directory / f"planted-{set_index}-{file_index}.jpg"
            trial.mark_planted(shutil.copyfile(files[file_index], planted_file))
    return count_planted(trial, "outlier_score")


def degrade_photos(
    degrade: Degradation, trial: Trial, rng: np.random.Generator
) -> list[int | None]:
    for file_index in rng.choice(len(trial.files), PLANTED_COUNT, replace=False):
        file = trial.files[file_index]
        with Image.open(file) as image:
            degraded = degrade(image.convert("RGB"), rng)
        degraded.save(file, quality=85)
        trial.mark_planted(file)
    return count_planted(trial, "blur_score")


def apply_gaussian_blur(radius: float, image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def apply_motion_blur(length: int, image: Image.Image, rng: np.random.Generator) -> Image.Image:
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    rotation = cv2.getRotationMatrix2D((length // 2, length // 2), rng.uniform(0, 180), 1)
    kernel = cv2.warpAffine(line, rotation, line.shape)
    return Image.fromarray(cv2.filter2D(np.asarray(image), -1, kernel / kernel.sum()))


def reduce_and_enlarge(factor: int, image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.reduce(factor).resize(image.size, Image.Resampling.BICUBIC)


DEGRADATIONS: dict[str, Degradation] = {
    **{f"Gaussian, σ = {radius} px": partial(apply_gaussian_blur, radius) for radius in (2, 4, 6)},
    "motion, 9 px at any angle": partial(apply_motion_blur, 9),
    "reduced 4 times, and enlarged": partial(reduce_and_enlarge, 4),
}


def benchmark_mislabels(workspace: Workspace) -> list[tuple[str, ...]]:
    return [
        (f"`{directory.name}`", *measure_trials(workspace, directory, 10, change_labels, ".1%"))
        for directory in (WANG_DIRECTORY, SCENES_DIRECTORY, DATASETS_DIRECTORY / "buildings")
    ]


def measure_both_datasets(
    workspace: Workspace,
    default_seed_count: int,
    run_trial: Callable[[Trial, np.random.Generator], Sequence[float | None]],
) -> Iterator[str]:
    for directory in (WANG_DIRECTORY, SCENES_DIRECTORY):
        yield from measure_trials(workspace, directory, default_seed_count, run_trial)


def benchmark_outliers(workspace: Workspace) -> list[tuple[str, ...]]:
    return [
        (title, *measure_both_datasets(workspace, 5, partial(plant_outliers, set_names, is_update)))
        for title, set_names, is_update in OUTLIER_CASES
    ]


def benchmark_blur(workspace: Workspace) -> list[tuple[str, ...]]:
    return [
        (title, *measure_both_datasets(workspace, 3, partial(degrade_photos, degrade)))
        for title, degrade in DEGRADATIONS.items()
    ]


def benchmark_time(workspace: Workspace) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for source_directory in (WANG_DIRECTORY, workspace.get_photos(LARGE_IMAGE_COUNT)):
        index_directory = workspace.get_index(source_directory)
        arguments = "audit", index_directory, workspace.directory / "audit-output"
        local, spark = measure_interleaved(
            workspace.get_round_count(3),
            partial(measure_job, "local", *arguments),
            partial(measure_job, "spark", *arguments),
        )
        memory = f"{local.peak_bytes / 1e6:,.0f} MB, {local.peak_child_bytes / 1e6:,.0f} MB"
        image_count = len(cbir.Index(index_directory))
        rows.append(
            (f"{image_count:,}", f"{local.seconds:.1f} s", memory, f"{spark.seconds:.1f} s")
        )
    return rows
