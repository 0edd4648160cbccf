"""The recall, throughput, latency and memory of `match` among 10,000 and 100,000 images."""

import json
from functools import partial
from pathlib import Path
from statistics import median

from harness import CORE_COUNT, ResourceUsage, ResultRow, measure_seconds
from match_datasets import Dataset, Query, get_edit_dataset, get_large_image_directory
from match_quality import (
    check_retrieved,
    format_false_matches,
    format_fraction,
    read_matches,
    write_error_reports,
)
from orb_tuning import OrbTuner
from workspace import Workspace

import cbir
from jobs import LARGE_IMAGE_COUNT, clear_directory, measure_job

SMALL_IMAGE_COUNT = LARGE_IMAGE_COUNT // 10
REFERENCE_RECALL = 0.98
LATENCY_QUERY_STRIDE = 37  # coprime with the number of edits, so that the sample has all of them


def benchmark_match_scale(workspace: Workspace) -> list[ResultRow]:
    dataset = get_edit_dataset(workspace)
    small_index, small_build = get_keypoint_index(workspace, SMALL_IMAGE_COUNT)
    large_index, large_build = get_keypoint_index(workspace, LARGE_IMAGE_COUNT)
    output_directory = workspace.directory / "match-output-scale"

    def measure_batch(index_directory: Path) -> ResourceUsage:
        arguments = index_directory, dataset.query_directory, clear_directory(output_directory)
        return measure_job("local", "batch", *arguments, "--match")

    # This runs first, so that it also fills the Numba cache for the timed batches.
    latency_row = measure_latency(workspace, dataset, small_index, large_index)
    small_batch, large_batch = measure_batch(small_index), measure_batch(large_index)
    matches = read_matches(output_directory)
    write_error_reports(workspace, "scale", dataset.read_queries(), matches)
    is_retrieved = check_retrieved(dataset.read_queries("edited"), matches)

    tuner = OrbTuner(workspace, dataset, get_large_image_directory(workspace, LARGE_IMAGE_COUNT))
    point, reference_point = tuner.find_operating_points([is_retrieved.mean(), REFERENCE_RECALL])
    reference_rate = tuner.measure_throughput(reference_point)
    cbir_seconds, baseline_rates = [large_batch.seconds], []
    for round_index in range(workspace.get_round_count(1)):
        if round_index:
            cbir_seconds.append(measure_batch(large_index).seconds)
        baseline_rates.append(tuner.measure_throughput(point))

    query_count = len(dataset.read_queries())
    cbir_rate = query_count / median(cbir_seconds)
    baseline_rate = median(baseline_rates)
    is_recall_equal = point.recall >= is_retrieved.mean()
    condition = "at equal recall" if is_recall_equal else "at its best recall, which is lower"
    # The other sets repeat scenes, so distractors can truly show one of their absent photos.
    absent_queries = dataset.read_queries("absent")
    unique_queries = [q for q in absent_queries if q.source_path.startswith("captions/")]
    among = f"among {LARGE_IMAGE_COUNT:,} images"
    return [
        ResultRow(
            f"edited copies found {among}",
            format_fraction(is_retrieved),
            f"ORB and faiss: {format_fraction([point.recall])}",
            "",
        ),
        ResultRow(
            f"absent Flickr8k photos that get a match {among}",
            format_false_matches(unique_queries, matches),
            "",
            "",
        ),
        ResultRow(
            f"`batch --match`, {query_count:,} queries {among}, {CORE_COUNT} cores",
            f"{cbir_rate:,.0f} queries a second",
            f"ORB and faiss {condition} ({point.label}): {baseline_rate:,.0f}",
            f"{cbir_rate / baseline_rate:.2f}× the rate",
        ),
        ResultRow(
            f"the same, with the peer at its fastest setting for a recall of {REFERENCE_RECALL}",
            f"{cbir_rate:,.0f} queries a second",
            f"ORB and faiss ({reference_point.label}): {reference_rate:,.0f}",
            f"{cbir_rate / reference_rate:.2f}× the rate",
        ),
        latency_row,
        format_memory_row("`index --keypoints`", small_build, large_build),
        format_memory_row("`batch --match`", small_batch, large_batch),
    ]


def get_keypoint_index(workspace: Workspace, image_count: int) -> tuple[Path, ResourceUsage]:
    """Return the cached index of `image_count` images, and the usage of its build."""
    image_directory = get_large_image_directory(workspace, image_count)

    def build_index(output_directory: Path) -> None:
        output_directory.mkdir()
        index_directory = output_directory / "index"
        usage = measure_job("local", "index", image_directory, index_directory, "--keypoints")
        (output_directory / "usage.json").write_text(json.dumps(usage._asdict()))

    directory = workspace.get_or_create(f"match-index-{image_count}", build_index)
    return directory / "index", ResourceUsage(**json.loads((directory / "usage.json").read_text()))


def measure_latency(
    workspace: Workspace, dataset: Dataset, small_index: Path, large_index: Path
) -> ResultRow:
    """Compare the median time of one `Index.match`, after untimed calls with other queries."""
    queries = dataset.read_queries("edited")
    indexes = [cbir.Index(path, threads=CORE_COUNT) for path in (small_index, large_index)]

    def time_query(query: Query) -> list[float]:
        data = (dataset.query_directory / query.path).read_bytes()
        return [measure_seconds(partial(index.match, data)) for index in indexes]

    for query in queries[LATENCY_QUERY_STRIDE // 2 :: LATENCY_QUERY_STRIDE]:
        time_query(query)
    samples = map(time_query, queries[::LATENCY_QUERY_STRIDE])
    small_ms, large_ms = (1000 * median(column) for column in zip(*samples, strict=True))
    return ResultRow(
        f"a warm `Index.match`, {LARGE_IMAGE_COUNT:,} images",
        f"{large_ms:.0f} ms",
        f"{SMALL_IMAGE_COUNT:,} images: {small_ms:.0f} ms",
        f"{large_ms / small_ms:.1f}× the time",
    )


def format_memory_row(command: str, small: ResourceUsage, large: ResourceUsage) -> ResultRow:
    def format_usage(usage: ResourceUsage) -> str:
        return (
            f"{usage.seconds:.0f} s, driver {usage.peak_bytes / 2**20:,.0f} MiB, "
            f"largest worker {usage.peak_child_bytes / 2**20:,.0f} MiB"
        )

    return ResultRow(
        f"{command}, {LARGE_IMAGE_COUNT:,} images",
        format_usage(large),
        f"{SMALL_IMAGE_COUNT:,} images: {format_usage(small)}",
        f"driver {large.peak_bytes / small.peak_bytes:.2f}× the memory",
    )
