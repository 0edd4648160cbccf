"""The time to decode and describe an image, as a multiple of the time of `cv2.imdecode`.

python scripts/bench/extraction.py [JPEG_DIRECTORY]
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from cbir.features import FeatureExtractor, resolve_extractor
from cbir.images.decode import decode_image

WANG_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data" / "wang"
PRESETS = ("classic", "rich")
DEFAULT_ROUND_COUNT = 5


def measure_datasets(
    source_directory: Path = WANG_DIRECTORY, round_count: int = DEFAULT_ROUND_COUNT
) -> dict[str, dict[str, float]]:
    """Return `measure_presets` for the JPEGs in `source_directory`, and for a 12-megapixel one."""
    files = [path.read_bytes() for path in sorted(source_directory.rglob("*.jpg"))]
    if not files:
        sys.exit(f"{source_directory} contains no .jpg files; specify a directory of photos")
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        return {
            source_directory.name: measure_presets(files, round_count),
            "12 megapixels": measure_presets([create_mosaic(files)] * 3, round_count),
        }


def create_mosaic(files: Sequence[bytes]) -> bytes:
    """Tile upscaled `files` into a 4000 × 3000 JPEG with a camera's sharpness and file size."""
    tiles = [
        cv2.resize(
            decode_with_opencv(files[i * len(files) // 25]),
            (800, 600),
            interpolation=cv2.INTER_CUBIC,
        )
        for i in range(25)
    ]
    photo = np.vstack([np.hstack(tiles[row : row + 5]) for row in range(0, 25, 5)])
    return cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def measure_presets(files: Sequence[bytes], round_count: int) -> dict[str, float]:
    """Return `imdecode_ms` and each preset's ratio to it, as medians of `round_count` rounds.

    The functions are interleaved, which spreads background load evenly.
    """
    functions: dict[str, Callable[[Sequence[bytes]], object]] = {
        # Retaining the arrays would add page faults to the baseline, and understate the ratios.
        "imdecode": lambda batch: [decode_with_opencv(data).shape for data in batch],
        **{preset: partial(extract_features, resolve_extractor(preset)) for preset in PRESETS},
    }
    for function in functions.values():
        function(files[:1])
    rounds = []
    for _ in range(round_count):
        seconds = dict.fromkeys(functions, 0.0)
        for start in range(0, len(files), 16):
            for name, function in functions.items():
                start_time = time.process_time()
                function(files[start : start + 16])
                seconds[name] += time.process_time() - start_time
        rounds.append(seconds)
    return {
        "imdecode_ms": median(seconds["imdecode"] for seconds in rounds) / len(files) * 1000,
        **{
            preset: median(seconds[preset] / seconds["imdecode"] for seconds in rounds)
            for preset in PRESETS
        },
    }


def decode_with_opencv(data: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


def extract_features(extractor: FeatureExtractor, files: Sequence[bytes]) -> object:
    """Run all of a build's pixel processing on `files`."""
    images = [decode_image(data, extractor.decode_size) for data in files]
    descriptors = extractor.describe_images([image.pixels for image in images])
    return descriptors, [image.thumbnail for image in images]


if __name__ == "__main__":
    for dataset_name, timings in measure_datasets(*map(Path, sys.argv[1:2])).items():
        ratios = ", ".join(f"{preset} {timings[preset]:.2f}×" for preset in PRESETS)
        print(f"{dataset_name}: cv2.imdecode {timings['imdecode_ms']:.2f} ms; {ratios}")
