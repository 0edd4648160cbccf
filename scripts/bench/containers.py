"""Indexing containers against indexing the same images as loose files."""

import gzip
import shutil
from functools import partial
from pathlib import Path

import cv2
import training_sets
from buckets import LATENCY_SECONDS, serve_bucket
from harness import ResultRow, measure_interleaved
from workspace import WANG_DIRECTORY, Workspace

from jobs import format_time_row, measure_build

IMAGE_COUNT = 20_000
SHARD_SIZE = 1000


def benchmark_speed(workspace: Workspace) -> list[ResultRow]:
    def compare_sources(
        title: str, loose: object, sources: dict[str, object], *flags: str
    ) -> list[ResultRow]:
        functions = [
            partial(measure_build, workspace, "local", source, "--containers", *flags)
            for source in (loose, *sources.values())
        ]
        baseline, *usages = measure_interleaved(workspace.get_round_count(5), *functions)
        return [
            format_time_row(f"{title}, {name}", usage, "loose files", baseline)
            for name, usage in zip(sources, usages, strict=True)
        ]

    photos = workspace.get_photos(IMAGE_COUNT)
    files, shards = _list_files(photos), _get_shards(workspace, photos, SHARD_SIZE)
    sources = {
        "20 tar shards": shards,
        "20 gzipped shards": workspace.get_or_create(
            "gzipped-shards", partial(_compress_shards, shards)
        ),
        "Parquet": workspace.get_or_create(
            "photos.parquet", partial(training_sets.write_huggingface, files)
        ),
        "zip": workspace.get_or_create("photos.zip", partial(training_sets.write_zip, files)),
    }
    measure_build(workspace, "local", WANG_DIRECTORY)  # fills the Numba cache
    rows = compare_sources(
        "WANG", WANG_DIRECTORY, {"4 tar shards": _get_shards(workspace, WANG_DIRECTORY, 250)}
    )
    rows += compare_sources(f"{IMAGE_COUNT:,} photos", photos, sources)

    small_photos = workspace.get_or_create("small-photos", partial(_shrink_photos, files))
    small_shards = _get_shards(workspace, small_photos, SHARD_SIZE)
    with serve_bucket(workspace.directory, "--latency", LATENCY_SECONDS):
        for features in ("rich", "classic"):
            rows += compare_sources(
                f"{IMAGE_COUNT:,} of 5 kB in a bucket, {1000 * LATENCY_SECONDS:.0f} ms of latency",
                f"s3://bucket/{small_photos.name}",
                {f"20 tar shards, `{features}`": f"s3://bucket/{small_shards.name}"},
                f"--features={features}",
            )
    return rows


def benchmark_memory(workspace: Workspace) -> list[ResultRow]:
    """The baseline has as many images, so that only the size of the shard differs."""
    files = _list_files(workspace.get_photos(IMAGE_COUNT))[:4000]

    def pad_photos(size: int, output_directory: Path) -> None:
        for file in files:
            (path := output_directory / file.parent.name / file.name).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(file.read_bytes().ljust(size))

    shards = [
        _get_shards(
            workspace,
            workspace.get_or_create(f"padded-{size}", partial(pad_photos, size)),
            len(files),
        )
        for size in (50_000, 500_000)
    ]
    rows = []
    with serve_bucket(workspace.directory):
        for storage, root in [("on a disk", workspace.directory), ("in a bucket", "s3://bucket")]:
            small, large = (
                measure_build(workspace, "local", f"{root}/{each.name}/00000.tar")
                for each in shards
            )
            rows.append(
                ResultRow(
                    f"one shard of 2 GB {storage}, memory of the driver and of the largest worker",
                    f"{large.peak_bytes >> 20} and {large.peak_child_bytes >> 20} MB",
                    f"0.2 GB: {small.peak_bytes >> 20} and {small.peak_child_bytes >> 20} MB",
                    f"{large.peak_child_bytes / small.peak_child_bytes:.2f}× a worker's memory",
                )
            )
    return rows


def _list_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*/*.jpg"))


def _get_shards(workspace: Workspace, directory: Path, shard_size: int) -> Path:
    write_shards = partial(
        training_sets.write_webdataset, _list_files(directory), shard_size=shard_size
    )
    return workspace.get_or_create(f"shards-{directory.name}", write_shards)


def _compress_shards(shard_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir()
    for shard in shard_directory.iterdir():
        with (
            shard.open("rb") as source,
            gzip.open(output_directory / f"{shard.name}.gz", "wb", 6) as target,
        ):
            shutil.copyfileobj(source, target)


def _shrink_photos(files: list[Path], output_directory: Path) -> None:
    for file in files:
        (path := output_directory / file.parent.name / file.name).parent.mkdir(
            parents=True, exist_ok=True
        )
        pixels = cv2.resize(cv2.imread(str(file)), (168, 112), interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(path), pixels, [cv2.IMWRITE_JPEG_QUALITY, 75])
