"""Compare `cbir index` on a GPU with a plain transformers loop, on all cores, for docs/neural.md.

python scripts/bench/gpu.py PHOTOS [--count N] [--model MODEL]
"""

import argparse
import json
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from harness import run_cbir, run_process

import cbir
from cbir.features.extractor import TEXT_FEATURES

COMPARED_COUNT = 160


def write_crop(originals: list[np.ndarray], output_directory: Path, seed: int) -> None:
    """Write a random crop of one of `originals` at its full size, so that no two files match."""
    rng, pixels = np.random.default_rng(seed), originals[seed % len(originals)]
    size = (pixels.shape[:2] * rng.uniform(0.4, 1, 2)).astype(int)
    top, left = rng.integers(0, pixels.shape[:2] - size + 1)
    crop = cv2.resize(pixels[top : top + size[0], left : left + size[1]], pixels.shape[1::-1])
    cv2.imwrite(str(output_directory / f"{seed:07}.jpg"), crop, [cv2.IMWRITE_JPEG_QUALITY, 85])


def read_vectors(index_directory: Path) -> np.ndarray:
    index = cbir.Index(index_directory)
    return index.row_reader.read_vectors(np.argsort(index.paths()))


def compare_with_cpu(photos: Path, work_directory: Path, features: str) -> None:
    """Print the cosines between the vectors that the GPU and the CPU store for `photos`."""
    paths = sorted(photos.resolve().rglob("*.jpg"))[:COMPARED_COUNT]
    (path_list := work_directory / "paths.csv").write_text("\n".join(["path", *map(str, paths)]))
    run_cbir("index", path_list, work_directory / "gpu", "--features", features)
    cpu_command = "env", "CUDA_VISIBLE_DEVICES=", Path(sys.executable).with_name("cbir")
    run_process(*cpu_command, "index", path_list, work_directory / "cpu", "--features", features)
    cosines = (read_vectors(work_directory / "gpu") * read_vectors(work_directory / "cpu")).sum(1)
    print(f"cosine to the CPU: minimum {cosines.min():.6f}, mean {cosines.mean():.6f}", flush=True)


def compare_speed(photos: Path, work_directory: Path, model: str, image_count: int) -> None:
    originals = [cv2.imread(str(path)) for path in sorted(photos.rglob("*.jpg"))]
    (source_directory := work_directory / "photos").mkdir()
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(partial(write_crop, originals, source_directory), range(image_count)))
    flags = "--features", f"hf:{model}", "--format", "json"
    usage, output = run_cbir("index", source_directory, work_directory / "index", *flags)
    stage_seconds = json.loads(re.search(r"(?m)^\{.*", output)[0])["stage_seconds"]
    print(f"cbir index: {usage.seconds:.1f} s, {stage_seconds}", flush=True)
    script = Path(__file__).with_name("plain_transformers.py")
    for dtype in ("float32", "float16"):
        arguments = model, source_directory, work_directory / "vectors.npy", dtype
        seconds = run_process(sys.executable, script, *arguments)[0].seconds
        print(f"plain, {dtype}: {seconds:.1f} s, {seconds / usage.seconds:.2f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of JPEG files")
    parser.add_argument("--count", type=int, default=100_000, help="the crops to index")
    parser.add_argument("--model", default=TEXT_FEATURES.removeprefix("hf:"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        compare_with_cpu(arguments.photos, Path(directory), f"hf:{arguments.model}")
        compare_speed(arguments.photos, Path(directory), arguments.model, arguments.count)


if __name__ == "__main__":
    main()
