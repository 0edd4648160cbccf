"""The time to extract an image's keypoints, and the bytes that they add to an index."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import cv2
from extraction import DEFAULT_ROUND_COUNT, decode_with_opencv
from harness import CORE_COUNT, ResultRow
from match_datasets import get_edit_dataset, list_photos
from threadpoolctl import threadpool_limits
from workspace import WANG_DIRECTORY, Workspace

import cbir
from cbir.images.decode import decode_image
from cbir.matching.keypoints.features import DECODE_SIZE, extract_keypoints
from jobs import clear_directory

_BATCH_SIZE = 16


def benchmark_match_extraction(workspace: Workspace) -> list[ResultRow]:
    return [*measure_extraction(workspace), measure_storage(workspace)]


def measure_extraction(workspace: Workspace) -> list[ResultRow]:
    files = [path.read_bytes() for path in sorted(WANG_DIRECTORY.rglob("*.jpg"))]
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        time_stages(files[:1])  # compiles the Numba kernels
        rounds = [time_stages(files) for _ in range(workspace.get_round_count(DEFAULT_ROUND_COUNT))]
    baseline_ms, decode_ms, extraction_ms = (
        1000 * median(samples) / len(files) for samples in zip(*rounds, strict=True)
    )
    return [
        ResultRow(
            f"{workload}, WANG, 1 core",
            f"{milliseconds:.1f} ms",
            f"`cv2.imdecode`: {baseline_ms:.2f} ms",
            f"{milliseconds / baseline_ms:.1f}× the time",
        )
        for workload, milliseconds in (
            ("extract keypoints", extraction_ms),
            ("decode and extract keypoints", decode_ms + extraction_ms),
        )
    ]


def time_stages(files: Sequence[bytes]) -> list[float]:
    """Return the CPU seconds of `cv2.imdecode`, `decode_image` and `extract_keypoints`.

    The stages are interleaved, which spreads background load evenly.
    """
    seconds = [0.0, 0.0, 0.0]

    def run_stage(stage_index: int, function: Callable[..., object], inputs: Sequence) -> list:
        start_time = time.process_time()
        outputs = list(map(function, inputs))
        seconds[stage_index] += time.process_time() - start_time
        return outputs

    for start in range(0, len(files), _BATCH_SIZE):
        batch = files[start : start + _BATCH_SIZE]
        # Retaining the arrays would add page faults to the baseline, and understate the ratios.
        run_stage(0, lambda data: decode_with_opencv(data).shape, batch)
        images = run_stage(1, lambda data: decode_image(data, DECODE_SIZE), batch)
        run_stage(2, lambda image: extract_keypoints(image, is_query=False), images)
    return seconds


def measure_storage(workspace: Workspace) -> ResultRow:
    image_directory = get_edit_dataset(workspace).image_directory
    image_count = len(list_photos(image_directory))

    def measure_kilobytes_per_image(keypoints: bool) -> float:
        index_directory = clear_directory(workspace.directory / "match-index-storage")
        cbir.build(image_directory, index_directory, keypoints=keypoints, workers=CORE_COUNT)
        return count_bytes(index_directory) / image_count / 1000

    plain_size, total_size = map(measure_kilobytes_per_image, (False, True))
    return ResultRow(
        f"storage that `--keypoints` adds, {image_count:,} photos",
        f"{total_size - plain_size:.1f} kB an image",
        f"the index without it: {plain_size:.1f} kB an image",
        f"{total_size / plain_size:.1f}× the size in total",
    )


def count_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
