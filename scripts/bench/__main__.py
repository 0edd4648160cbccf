"""Run benchmarks, and write their table rows and the recall plot into docs/.

scripts/bench/run [--work DIRECTORY] [--rounds N] [BENCHMARK…]
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import audit
import batches
import buckets
import commands
import containers
import extraction
import match_extraction
import match_quality
import match_scale
import quality
import searching
import serving
import text
import updates
from harness import CORE_COUNT, REPOSITORY_ROOT, ResultRow
from real_vectors import VECTOR_SET_NAMES
from workspace import WANG_DIRECTORY, Workspace

import jobs


def benchmark_extraction(workspace: Workspace) -> list[ResultRow]:
    round_count = workspace.get_round_count(extraction.DEFAULT_ROUND_COUNT)
    return [
        ResultRow(
            f"decode and describe, `{preset}`, {dataset_name}, 1 core",
            f"{timings[preset] * timings['imdecode_ms']:.1f} ms",
            f"`cv2.imdecode`: {timings['imdecode_ms']:.2f} ms",
            f"{timings[preset]:.2f}× the time",
        )
        for dataset_name, timings in extraction.measure_datasets(
            WANG_DIRECTORY, round_count
        ).items()
        for preset in extraction.PRESETS
    ]


# Each benchmark produces the table rows in docs/ that are tagged `<!-- NAME -->`.
BENCHMARKS: dict[str, Callable[[Workspace], Sequence[Sequence[str]]]] = {
    "extraction": benchmark_extraction,
    "wang-index": jobs.benchmark_wang_index,
    "wang-update": jobs.benchmark_wang_update,
    "wang-batch": lambda workspace: jobs.benchmark_wang_job(workspace, "batch", WANG_DIRECTORY),
    "wang-duplicates": partial(jobs.benchmark_wang_job, command="duplicates"),
    "wang-submit": jobs.benchmark_wang_submit,
    **{
        f"{name}-{executor}": partial(benchmark, executor=executor)
        for name, benchmark in [
            ("large-index", jobs.benchmark_large_index),
            ("large-update", jobs.benchmark_large_update),
            ("image-scaling", jobs.benchmark_image_scaling),
            ("vector-scaling", jobs.benchmark_vector_scaling),
        ]
        for executor in ("local", "spark")
    },
    **{
        f"{name}-queries": partial(searching.benchmark_throughput, set_name=name)
        for name in VECTOR_SET_NAMES
    },
    "default-recall": searching.benchmark_default_recall,
    "one-query": searching.benchmark_latency,
    "batch": batches.benchmark_against_faiss,
    "lsh": batches.benchmark_against_lsh,
    "cold-search": commands.benchmark_cold_search,
    "bucket-search": buckets.benchmark_bucket_search,
    "serve-latency": serving.benchmark_latency,
    "serve-first-screen": serving.benchmark_first_screen,
    "serve-soak": serving.benchmark_soak,
    "serve-oversized": serving.benchmark_oversized_uploads,
    "container-speed": containers.benchmark_speed,
    "container-memory": containers.benchmark_memory,
    "updates": updates.benchmark_updates,
    "every-option": commands.benchmark_commands,
    "quality": quality.benchmark_handcrafted_features,
    "learned": quality.benchmark_neural_features,
    "captions": text.benchmark_captions,
    "text-probes": text.benchmark_probes,
    "text-speed": text.benchmark_speed,
    "audit-mislabels": audit.benchmark_mislabels,
    "audit-outliers": audit.benchmark_outliers,
    "audit-blur": audit.benchmark_blur,
    "audit-time": audit.benchmark_time,
    "match-quality": match_quality.benchmark_match_quality,
    "match-extraction": match_extraction.benchmark_match_extraction,
    "match-scale": match_scale.benchmark_match_scale,
}


def update_docs(benchmark_name: str, rows: Sequence[Sequence[str]]) -> None:
    """Print `rows`, and replace the table rows that are tagged with `benchmark_name`."""
    tag = f"<!-- {benchmark_name} -->"
    markdown = "".join(f"| {' | '.join(row)} {tag}|\n" for row in rows)
    print(markdown, end="", flush=True)
    pages = [page for page in (REPOSITORY_ROOT / "docs").glob("*.md") if tag in page.read_text()]
    for page in pages:
        page.write_text(re.sub(rf"(?m)(^\|.*{tag}\|\n)+", lambda _: markdown, page.read_text()))
    if not pages:
        print(f"No table row in docs/ is tagged {tag}; add the rows above", file=sys.stderr)


def plot_recall_curves(curve_files: Sequence[Path]) -> None:
    import matplotlib.pyplot as plt

    plot_count = len(curve_files)
    figure, axes = plt.subplots(1, plot_count, figsize=(5 * plot_count, 3.8), squeeze=False)
    for curve_file, subplot in zip(curve_files, axes[0], strict=True):
        title, curves = json.loads(curve_file.read_text())
        for method, points in curves.items():
            frontier = [p for p in points if not any(q[0] > p[0] and q[1] > p[1] for q in points)]
            subplot.semilogy(*zip(*sorted(frontier), strict=True), marker=".", label=method)
        subplot.set(title=title, xlabel="recall of the 20 nearest", xlim=(0.85, 1))
        subplot.grid(alpha=0.3, which="both")
    axes[0, 0].set_ylabel("queries a second, one thread")
    axes[0, 0].legend(fontsize="small")
    figure.savefig(REPOSITORY_ROOT / "docs/recall.png", dpi=100, bbox_inches="tight")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work",
        type=Path,
        default=REPOSITORY_ROOT / ".bench",
        metavar="DIRECTORY",
        help="caches the datasets and indexes; needs 25 GB",
    )
    parser.add_argument(
        "--rounds", type=int, metavar="N", help="timed rounds; the default depends on the benchmark"
    )
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {min(unknown_names)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, expected at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if hasattr(os, "sched_setaffinity"):  # every measured process inherits the same cores
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORE_COUNT])
    arguments.work.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(arguments.work.resolve(), arguments.rounds)
    for name in arguments.names or BENCHMARKS:
        update_docs(name, BENCHMARKS[name](workspace))
    if curve_files := sorted(workspace.directory.glob("curves-*.json"), reverse=True):
        plot_recall_curves(curve_files)


if __name__ == "__main__":
    main()
