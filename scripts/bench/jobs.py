"""`cbir index`, `batch` and `duplicates` against their baselines, each as a fresh process."""

import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Literal

from harness import (
    CORE_COUNT,
    LOCAL_FLAGS,
    REPOSITORY_ROOT,
    SPARK_FLAGS,
    ResourceUsage,
    ResultRow,
    measure_interleaved,
    run_cbir,
    run_process,
)
from workspace import WANG_DIRECTORY, Workspace

type ExecutorName = Literal["local", "spark"]

LARGE_IMAGE_COUNT = 100_000
LARGE_VECTOR_COUNT = 10_000_000
_FLAGS_BY_EXECUTOR = {"local": LOCAL_FLAGS, "spark": SPARK_FLAGS}
_LABELS_BY_EXECUTOR = {"local": "local", "spark": "on Spark"}
_BARE_EXTRACTION_LABEL = "bare extraction in a process pool"


def benchmark_wang_index(workspace: Workspace) -> list[ResultRow]:
    functions = (
        partial(measure_build, workspace, "local", WANG_DIRECTORY),
        partial(measure_bare_extraction, WANG_DIRECTORY),
    )
    measure_interleaved(1, *functions)  # fills the Numba cache and the page cache
    build, baseline = measure_interleaved(workspace.get_round_count(5), *functions)
    return [format_time_row("`cbir index`, WANG, local", build, _BARE_EXTRACTION_LABEL, baseline)]


def benchmark_wang_update(workspace: Workspace) -> list[ResultRow]:
    source_directory = workspace.get_or_create("wang", partial(shutil.copytree, WANG_DIRECTORY))
    new_photo = next(workspace.get_photos(1).rglob("*.jpg"))
    added_path = min(source_directory.glob("*/*.jpg")).with_name("added.jpg")

    def measure_first_build() -> ResourceUsage:
        added_path.unlink(missing_ok=True)
        return measure_build(workspace, "local", source_directory)

    def measure_update() -> ResourceUsage:
        shutil.copy2(new_photo, added_path)
        return measure_job("local", "index", source_directory, get_index_directory(workspace))

    functions = (
        measure_first_build,
        measure_update,
        partial(measure_bare_extraction, source_directory),
    )
    measure_interleaved(1, *functions)
    build, update, baseline = measure_interleaved(workspace.get_round_count(5), *functions)
    workload = "`cbir index`, WANG after adding one photo, local"
    return [
        format_time_row(workload, update, _BARE_EXTRACTION_LABEL, baseline),
        format_time_row(workload, update, "the first build", build),
    ]


def benchmark_wang_job(workspace: Workspace, command: str, *arguments: object) -> list[ResultRow]:
    """Compare `cbir COMMAND INDEX ARGUMENTS OUTPUT` with the build of its index."""

    def measure_command() -> ResourceUsage:
        output_directory = clear_directory(workspace.directory / f"{command}-output")
        index_directory = get_index_directory(workspace)
        return measure_job("local", command, index_directory, *arguments, output_directory)

    functions = partial(measure_build, workspace, "local", WANG_DIRECTORY), measure_command
    measure_interleaved(1, *functions)
    build, job = measure_interleaved(workspace.get_round_count(5), *functions)
    return [format_time_row(f"`cbir {command}`, WANG, local", job, "the first build", build)]


def benchmark_wang_submit(workspace: Workspace) -> list[ResultRow]:
    submit_job = partial(run_process, Path(sys.executable).with_name("spark-submit"), *SPARK_FLAGS)

    def measure_submitted_build() -> ResourceUsage:
        index_directory = clear_directory(get_index_directory(workspace))
        script = REPOSITORY_ROOT / "jobs" / "index.py"
        usage, output = submit_job(script, WANG_DIRECTORY, index_directory, "--format", "json")
        check_summary("spark", "index", usage, output)
        return usage

    def measure_bare_spark() -> ResourceUsage:
        output_directory = clear_directory(workspace.directory / "bare-spark-output")
        return submit_job(Path(__file__).with_name("bare_spark.py"), output_directory)[0]

    build, baseline = measure_interleaved(
        workspace.get_round_count(3), measure_submitted_build, measure_bare_spark
    )
    baseline_label = "a bare Spark script, K-Means on 1,000 rows"
    return [format_time_row("`spark-submit jobs/index.py`, WANG", build, baseline_label, baseline)]


def benchmark_large_index(workspace: Workspace, executor: ExecutorName) -> list[ResultRow]:
    """Use several rounds, because a host's speed drifts within the minutes that one takes."""
    source_directory = workspace.get_photos(LARGE_IMAGE_COUNT)
    build, baseline = measure_interleaved(
        workspace.get_round_count(3),
        partial(measure_build, workspace, executor, source_directory),
        partial(measure_bare_extraction, source_directory),
    )
    workload = f"`cbir index`, {LARGE_IMAGE_COUNT:,} images, {_LABELS_BY_EXECUTOR[executor]}"
    return [format_time_row(workload, build, _BARE_EXTRACTION_LABEL, baseline)]


def benchmark_large_update(workspace: Workspace, executor: ExecutorName) -> list[ResultRow]:
    source_directory = workspace.get_photos(LARGE_IMAGE_COUNT)
    modified_directory = create_modified_copy(workspace, source_directory)
    measure_update = partial(
        measure_job, executor, "index", modified_directory, get_index_directory(workspace)
    )
    build, update, no_op = measure_interleaved(
        workspace.get_round_count(3),
        partial(measure_build, workspace, executor, source_directory),
        measure_update,
        measure_update,
    )
    workload = f"`cbir index`, {LARGE_IMAGE_COUNT:,} images, {_LABELS_BY_EXECUTOR[executor]}"
    return [
        format_time_row(f"{workload}, after a 1% change", update, "the full build", build),
        format_time_row(f"{workload}, after no change", no_op, "the full build", build),
    ]


def benchmark_image_scaling(workspace: Workspace, executor: ExecutorName) -> list[ResultRow]:
    sources = [workspace.get_photos(LARGE_IMAGE_COUNT // divisor) for divisor in (10, 1)]
    workload = f"`cbir index`, {LARGE_IMAGE_COUNT:,} images"
    return [measure_scaling(workspace, executor, workload, sources)]


def benchmark_vector_scaling(workspace: Workspace, executor: ExecutorName) -> list[ResultRow]:
    sources = [workspace.get_vectors(LARGE_VECTOR_COUNT // divisor) for divisor in (10, 1)]
    workload = f"`cbir index --vectors`, {LARGE_VECTOR_COUNT / 10**6:g}M × 128"
    return [measure_scaling(workspace, executor, workload, sources, "--vectors")]


def measure_scaling(
    workspace: Workspace, executor: ExecutorName, workload: str, sources: list[Path], *flags: str
) -> ResultRow:
    """Compare the builds of two `sources`, of which the second has ten times as many rows."""
    small, large = measure_interleaved(
        workspace.get_round_count(1),
        *(partial(measure_build, workspace, executor, source, *flags) for source in sources),
    )
    child_label = "JVM" if executor == "spark" else "largest worker"

    def format_usage(usage: ResourceUsage) -> str:
        return (
            f"{usage.seconds:.1f} s, driver {usage.peak_bytes / 2**20:,.0f} MiB, "
            f"{child_label} {usage.peak_child_bytes / 2**20:,.0f} MiB"
        )

    time_ratio, driver_ratio, child_ratio = (
        large_value / small_value if small_value else float("nan")
        for large_value, small_value in zip(large, small, strict=True)
    )
    return ResultRow(
        f"{workload}, {_LABELS_BY_EXECUTOR[executor]}",
        format_usage(large),
        f"a tenth of the data: {format_usage(small)}",
        f"time {time_ratio:.1f}×, driver {driver_ratio:.2f}×, {child_label} {child_ratio:.2f}×",
    )


def measure_build(
    workspace: Workspace, executor: ExecutorName, source_directory: Path, *flags: str
) -> ResourceUsage:
    """Index `source_directory` from scratch into `get_index_directory(workspace)`."""
    index_directory = clear_directory(get_index_directory(workspace))
    return measure_job(executor, "index", source_directory, index_directory, *flags)


def measure_job(executor: ExecutorName, command: str, *arguments: object) -> ResourceUsage:
    usage, output = run_cbir(command, *arguments, *_FLAGS_BY_EXECUTOR[executor], "--format", "json")
    check_summary(executor, command, usage, output)
    return usage


def measure_bare_extraction(source_directory: Path) -> ResourceUsage:
    script = Path(__file__).with_name("bare_extraction.py")
    usage, _ = run_process(sys.executable, script, source_directory, CORE_COUNT)
    print(f"bare extraction: {usage.seconds:.2f} s", file=sys.stderr)
    return usage


def check_summary(executor: ExecutorName, command: str, usage: ResourceUsage, output: str) -> None:
    """Log the `stage_seconds` of the JSON summary in `output`, and verify its `executor`."""
    summary = json.loads(re.findall(r'(?m)^\{.*"executor".*', output)[-1])
    if summary["executor"] != executor:
        sys.exit(f"`{command}` used the {summary['executor']} executor, expected {executor}")
    print(f"{command}: {usage.seconds:.2f} s {summary['stage_seconds']}", file=sys.stderr)


def create_modified_copy(workspace: Workspace, source_directory: Path) -> Path:
    """Return a hard-linked copy with 1% changed: equal parts removed, replaced and added."""
    copy_directory = clear_directory(workspace.directory / "modified-photos")
    shutil.copytree(source_directory, copy_directory, copy_function=os.link)
    removed_paths = sorted(copy_directory.rglob("*.jpg"))[::150]
    for path in removed_paths:
        path.unlink()
    replaced_paths = removed_paths[1::2]
    added_paths = [path.with_stem(f"new-{path.stem}") for path in replaced_paths]
    target_paths = replaced_paths + added_paths
    new_directory = workspace.get_photos(len(target_paths), first_seed=LARGE_IMAGE_COUNT)
    for photo, path in zip(sorted(new_directory.rglob("*.jpg")), target_paths, strict=True):
        shutil.copy(photo, path)
    return copy_directory


def get_index_directory(workspace: Workspace) -> Path:
    return workspace.directory / "timed-index"


def clear_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def format_time_row(
    workload: str, usage: ResourceUsage, baseline_label: str, baseline: ResourceUsage
) -> ResultRow:
    return ResultRow(
        workload,
        f"{usage.seconds:.1f} s",
        f"{baseline_label}: {baseline.seconds:.1f} s",
        f"{usage.seconds / baseline.seconds:.2f}× the time",
    )
