"""The latency of each command, as a fresh process and warm in Python."""

import sys
from functools import partial

from harness import ResultRow, run_cbir, run_process, time_interleaved
from workspace import WANG_DIRECTORY, Workspace

import cbir
from cbir.knn.metrics import METRIC_NAMES

QUERY_PATH = WANG_DIRECTORY / "buses/300.jpg"


def benchmark_cold_search(workspace: Workspace) -> list[ResultRow]:
    index_directory = workspace.get_index(workspace.get_photos(100_000))
    run_search = partial(run_cbir, "search", index_directory, QUERY_PATH)
    import_statement = "import numpy, cv2, numba, pyarrow.parquet"
    run_imports = partial(run_process, sys.executable, "-c", import_statement)
    run_search()
    search_seconds, import_seconds = time_interleaved(
        workspace.get_round_count(15), run_search, run_imports
    )
    return [
        ResultRow(
            "`cbir search` as a fresh process, 100,000 images",
            f"{search_seconds:.2f} s",
            f"importing numpy, cv2, numba and pyarrow.parquet: {import_seconds:.2f} s",
            f"{search_seconds / import_seconds:.2f}× the time",
        )
    ]


def benchmark_commands(workspace: Workspace) -> list[tuple[str, ...]]:
    """Return a row per metric, re-ranker and command, on 1,000 and on 100,000 images."""
    sources = WANG_DIRECTORY, workspace.get_photos(100_000)
    index_directories = list(map(workspace.get_index, sources))
    indexes = list(map(cbir.Index, index_directories))

    def time_command(name: str, *arguments: object) -> list[float]:
        functions = (partial(run_cbir, name, path, *arguments) for path in index_directories)
        return time_interleaved(workspace.get_round_count(1), *functions)

    option_sets: list[dict[str, object]] = [
        *({"metric": name} for name in METRIC_NAMES if name != "chessboard"),
        {"rerank": "none"},
        {"rerank": "regions"},
        {"rerank": "regions", "probes": "all"},
        {"where": "label = buses"},
        {"like": QUERY_PATH},
    ]
    rows = []
    for options in option_sets:
        flags = [argument for name, value in options.items() for argument in (f"--{name}", value)]
        searches = [partial(index.search, QUERY_PATH, **options) for index in indexes]
        time_interleaved(1, *searches)  # warm-up
        warm_seconds = time_interleaved(workspace.get_round_count(3), *searches)
        cold_seconds = time_command("search", QUERY_PATH, *flags)
        flag_text = " ".join("IMAGE" if flag == QUERY_PATH else str(flag) for flag in flags)
        cells = (
            f"{cold:.1f} s, warm {1000 * warm:,.0f} ms"
            for cold, warm in zip(cold_seconds, warm_seconds, strict=True)
        )
        rows.append((f"`search {flag_text}`", *cells))
    arguments_by_command = {
        "classify": [QUERY_PATH],
        "evaluate": [],
        "info": [],
        "history": [],
        "vacuum": [],
        "batch": [WANG_DIRECTORY, workspace.directory / "hits"],
        "duplicates": [workspace.directory / "copies"],
    }
    for name, arguments in arguments_by_command.items():
        cells = (f"{seconds:.1f} s" for seconds in time_command(name, *arguments))
        rows.append((f"`{name}`", *cells))
    return rows
