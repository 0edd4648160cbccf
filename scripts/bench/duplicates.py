"""The recall and precision of `cbir duplicates` against pHash, and its time on one large group.

python scripts/bench/duplicates.py [JPEG_DIRECTORY...]
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from PIL import ExifTags, Image, ImageEnhance, ImageOps

import cbir

DATASETS_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"
DEFAULT_DATASETS = (DATASETS_DIRECTORY / "wang", DATASETS_DIRECTORY / "scenes")
GROUP_SIZES = (1250, 2500, 5000)
# `scenes` contains two different crops of each of these photos. The pairs are model-labelled.
PHOTO_ALIASES = {"gre646": "gre644", "bost321": "bost176", "boston286": "bost136"}

type PathPair = tuple[str, str]


def _save_rotated(image: Image.Image, path: Path) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, quality=90, exif=exif)


def _save_cropped(image: Image.Image, path: Path) -> None:
    x, y = round(0.05 * image.width), round(0.05 * image.height)
    image.crop((x, y, image.width - x, image.height - y)).save(path, quality=90)


EDITS: dict[str, Callable[[Image.Image, Path], None]] = {
    "quality30.jpg": lambda image, path: image.save(path, quality=30),
    "half.jpg": lambda image, path: image.resize([side // 2 for side in image.size]).save(path),
    "lossless.png": lambda image, path: image.save(path, compress_level=1),
    "brighter.jpg": lambda image, path: ImageEnhance.Brightness(image).enhance(1.15).save(path),
    "cropped.jpg": _save_cropped,
    "rotated.jpg": _save_rotated,
    "palette.gif": lambda image, path: image.save(path),
    "dithered.png": lambda image, path: image.convert("P").save(path, compress_level=1),
    "stretched.jpg": lambda image, path: image.resize((224, 224)).save(path),
    "thumbnail.jpg": lambda image, path: ImageOps.contain(image, (100, 100)).save(path),
}


def run_benchmarks(
    datasets: Sequence[Path], group_sizes: Sequence[int] = GROUP_SIZES
) -> dict[str, Any]:
    """Return the quality on each of `datasets`, and the seconds for each of `group_sizes`."""
    results = {photos.name: measure_quality(photos, include_phash=True) for photos in datasets}
    photo = min(datasets[0].rglob("*.jpg"))
    for copy_type in ("identical", "re-saved"):
        results[copy_type] = {size: measure_group(photo, size, copy_type) for size in group_sizes}
    return results


def write_edited_copies(photos: Path, output_directory: Path) -> None:
    """Write each of `photos` as `NAME/original.jpg`, with its copies in the same directory.

    Every tenth photo gets all `EDITS`. The others get one each, which is the harder case: no third
    copy can link the pair transitively.
    """
    edit_names = list(EDITS)
    for index, path in enumerate(sorted(photos.rglob("*.jpg"))):
        group_directory = output_directory / path.stem
        group_directory.mkdir(parents=True)
        shutil.copy2(path, group_directory / "original.jpg")
        image = Image.open(path).convert("RGB")
        single_edit_name = edit_names[(index - index // 10) % len(edit_names)]
        for name in edit_names if index % 10 == 0 else [single_edit_name]:
            EDITS[name](image, group_directory / name)


def measure_quality(photos: Path, include_phash: bool = False) -> dict[str, Any]:
    """Score `cbir.duplicates` on the JPEGs in the directory `photos` and edited copies of them."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory = Path(temporary_directory, "photos")
        write_edited_copies(photos, source_directory)
        paths = sorted(f"{path.parent.name}/{path.name}" for path in source_directory.glob("*/*"))
        rows, seconds = _find_duplicates(source_directory)
        phash_scores = score_phash(source_directory, paths) if include_phash else None
    paths_by_group = defaultdict(list)
    for row in rows:
        paths_by_group[row["group"]].append(row["path"])
    pairs = {pair for group in paths_by_group.values() for pair in combinations(sorted(group), 2)}
    is_keeper_original = [row["path"].endswith("original.jpg") for row in rows if row["keep"]]
    return {
        "images": len(paths),
        **score_pairs(pairs, paths),
        "originals_kept": float(np.mean(is_keeper_original)),
        "seconds": seconds,
        "phash": phash_scores,
    }


def score_pairs(pairs: Iterable[PathPair], paths: Sequence[str]) -> dict[str, Any]:
    """Return the recall of (copy, original) pairs, and the fraction of `pairs` of one photo."""
    pairs = set(pairs)
    detections_by_edit = defaultdict(list)
    for path in paths:
        photo_name, _, edit_name = path.partition("/")
        if edit_name in EDITS:
            expected_pair = tuple(sorted([path, f"{photo_name}/original.jpg"]))
            detections_by_edit[edit_name].append(expected_pair in pairs)
    name_pairs = [(a.partition("/")[0], b.partition("/")[0]) for a, b in pairs]
    is_correct = [PHOTO_ALIASES.get(a, a) == PHOTO_ALIASES.get(b, b) for a, b in name_pairs]
    return {
        "recall": float(np.mean(np.concatenate(list(detections_by_edit.values())))),
        "precision": float(np.mean(is_correct or [1])),
        "by_edit": {
            name: float(np.mean(detections)) for name, detections in detections_by_edit.items()
        },
    }


def score_phash(source_directory: Path, paths: Sequence[str]) -> dict[str, Any]:
    """Score imagehash's pHash of the upright images, at the Hamming threshold with the best F1."""
    import imagehash

    images = (ImageOps.exif_transpose(Image.open(source_directory / path)) for path in paths)
    bits = np.array([imagehash.phash(image).hash.ravel() for image in images], np.float32)
    distances = bits @ (1 - bits).T + (1 - bits) @ bits.T
    scores = []
    for threshold in range(21):
        index_pairs = np.argwhere(np.triu(distances <= threshold, 1))
        pairs = ((paths[i], paths[j]) for i, j in index_pairs)
        scores.append(score_pairs(pairs, paths) | {"threshold": threshold})
    return max(scores, key=_compute_f1)


def _compute_f1(score: dict[str, Any]) -> float:
    return 2 * score["recall"] * score["precision"] / (score["recall"] + score["precision"])


def measure_group(photo: Path, group_size: int, copy_type: str) -> dict[str, Any]:
    """Time `group_size` copies of `photo`: "identical" bytes, or "re-saved" at random sizes."""
    image, rng = Image.open(photo).convert("RGB"), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory = Path(temporary_directory, "photos")
        source_directory.mkdir()
        for index in range(group_size):
            path = source_directory / f"{index}.jpg"
            if copy_type == "identical" or index == 0:
                shutil.copy(photo, path)
            else:
                size = np.rint(np.multiply(image.size, rng.uniform(0.5, 1))).astype(int).tolist()
                image.resize(size).save(path, quality=int(rng.integers(50, 96)))
        rows, seconds = _find_duplicates(source_directory)
    return {"groups": sum(row["keep"] for row in rows), "grouped": len(rows), "seconds": seconds}


def _find_duplicates(source_directory: Path) -> tuple[list[dict[str, Any]], float]:
    """Index `source_directory`, and return the output rows and the seconds of `cbir.duplicates`."""
    index_directory = source_directory.with_name("index")
    output_directory = source_directory.with_name("duplicates")
    worker_count = os.process_cpu_count()
    cbir.build(source_directory, index_directory, workers=worker_count)
    start_time = time.perf_counter()
    cbir.duplicates(index_directory, output_directory, workers=worker_count)
    seconds = time.perf_counter() - start_time
    return pq.read_table(output_directory).to_pylist(), seconds


if __name__ == "__main__":
    print(json.dumps(run_benchmarks(list(map(Path, sys.argv[1:])) or DEFAULT_DATASETS), indent=2))
