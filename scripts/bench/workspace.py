"""The seeded datasets and the indexes that benchmarks share, cached in a work directory."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import synthetic
from harness import CORE_COUNT, LOCAL_FLAGS, REPOSITORY_ROOT, run_cbir

from cbir.arrays import Floats, matrix_to_lists

DATASETS_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
WANG_DIRECTORY = DATASETS_DIRECTORY / "wang"
SCENES_DIRECTORY = DATASETS_DIRECTORY / "scenes"


@dataclass(frozen=True)
class Workspace:
    directory: Path
    round_count: int | None = None  # overrides each benchmark's default

    def get_round_count(self, default: int) -> int:
        return self.round_count or default

    def get_or_create(self, name: str, create: Callable[[Path], object]) -> Path:
        """Return the path of `name`. The rename keeps an interrupted `create` out of the cache."""
        path = self.directory / name
        if not path.exists():
            temporary_path = self.directory / f"incomplete-{time.time_ns()}-{name}"
            create(temporary_path)
            temporary_path.rename(path)
        return path

    def get_photos(self, count: int, first_seed: int = 0) -> Path:
        def write_photos(output_directory: Path) -> None:
            originals = sorted([*WANG_DIRECTORY.rglob("*.jpg"), *SCENES_DIRECTORY.rglob("*.jpg")])
            write_photo = partial(write_augmented_photo, originals, output_directory)
            with ThreadPoolExecutor(CORE_COUNT) as pool:
                list(pool.map(write_photo, range(first_seed, first_seed + count)))

        return self.get_or_create(f"photos-{count}-{first_seed}", write_photos)

    def get_vectors(self, count: int, seed: int = 0) -> Path:
        chunks = synthetic.generate_chunks(count, seed=seed)
        return self.get_or_create(f"vectors-{count}-{seed}", partial(write_vectors, chunks=chunks))

    def get_index(self, source_directory: Path, *flags: str) -> Path:
        def build_index(index_directory: Path) -> None:
            run_cbir("index", source_directory, index_directory, *LOCAL_FLAGS, *flags)

        return self.get_or_create(f"index-{source_directory.name}", build_index)


def write_vectors(output_directory: Path, chunks: Iterator[Floats]) -> None:
    output_directory.mkdir()
    first_id = 0
    for chunk_index, chunk in enumerate(chunks):
        table = pa.table({"id": np.arange(len(chunk)) + first_id, "vector": matrix_to_lists(chunk)})
        pq.write_table(table, output_directory / f"{chunk_index:04}.parquet", use_dictionary=False)
        first_id += len(chunk)


def write_augmented_photo(originals: Sequence[Path], output_directory: Path, seed: int) -> None:
    """Write a random crop, flip and tint of one of `originals`, at 384 × 256."""
    rng, original = np.random.default_rng(seed), originals[seed % len(originals)]
    pixels = cv2.imread(str(original))
    size = (pixels.shape[:2] * rng.uniform(0.4, 1, 2)).astype(int)
    top, left = rng.integers(0, pixels.shape[:2] - size + 1)
    crop = pixels[top : top + size[0], left : left + size[1]][:, :: rng.choice([1, -1])]
    tinted = cv2.transform(cv2.resize(crop, (384, 256)), np.diag(rng.normal(1, 0.08, 3)))
    path = output_directory / original.parent.name / f"{seed}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), tinted, [cv2.IMWRITE_JPEG_QUALITY, 85])
