"""The recall and the false matches of `batch --match`, for docs/matching.md."""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from edits import EDITS, OVERLAYS
from harness import CORE_COUNT
from hash_baselines import HASH_FUNCTIONS, find_copies
from match_datasets import (
    SAME_SCENE_SETS,
    Dataset,
    Query,
    get_building_directories,
    get_edit_dataset,
    get_overlay_dataset,
)
from workspace import DATASETS_DIRECTORY, Workspace

import cbir
from jobs import clear_directory

FALSE_MATCH_RATE = 0.002
LENIENT_FALSE_MATCH_RATE = 0.01
_NO_BASELINES = ("",) * len(HASH_FUNCTIONS)

type TableRow = tuple[str, ...]
type MatchesByQuery = Mapping[str, Sequence[dict]]


def benchmark_match_quality(workspace: Workspace) -> list[TableRow]:
    return [
        *measure_edits(workspace),
        *measure_overlays(workspace),
        *measure_covers(workspace),
        *measure_buildings(workspace),
    ]


def measure_edits(workspace: Workspace) -> Iterator[TableRow]:
    dataset = get_edit_dataset(workspace)
    matches = match_dataset(workspace, "edits", dataset)
    queries = dataset.read_queries("edited")
    is_retrieved = check_retrieved(queries, matches)

    def get_hash_results(false_match_rate: float) -> list[np.ndarray]:
        return [
            find_copies(workspace, dataset, name, false_match_rate)[0] for name in HASH_FUNCTIONS
        ]

    columns = [is_retrieved, *get_hash_results(FALSE_MATCH_RATE)]
    yield f"**edited copies found**, of {len(queries):,}", *map(format_fraction, columns)
    yield (
        f"found, with hash thresholds that match {LENIENT_FALSE_MATCH_RATE:.0%} of absent photos",
        "",
        *map(format_fraction, get_hash_results(LENIENT_FALSE_MATCH_RATE)),
    )
    for name in EDITS:
        mask = np.array([query.category == name for query in queries])
        yield f"found after `{name}`", *(format_fraction(column[mask]) for column in columns)
    yield (
        "**absent photos that get a match**, plain or edited",
        format_false_matches(dataset.read_queries("absent"), matches),
        *[f"≤ {FALSE_MATCH_RATE:.1%}"] * len(HASH_FUNCTIONS),
    )
    yield format_same_scene_row(dataset.read_queries("absent"), matches)


def measure_overlays(workspace: Workspace) -> list[TableRow]:
    dataset = get_overlay_dataset(workspace)
    matches = match_dataset(workspace, "overlays", dataset)
    absent, clean, overlaid = map(dataset.read_queries, ("absent", "clean", "overlaid"))
    cells_by_label = {
        "**absent photos that get a match**, with an indexed image's overlay": (
            format_false_matches(absent, matches)
        ),
        **{
            f"matched with a shared `{name}`": format_false_matches(
                [query for query in absent if query.category == name], matches
            )
            for name in OVERLAYS
        },
        "indexed images with an overlay, found from the clean original": format_fraction(
            check_retrieved(clean, matches)
        ),
        "clean indexed photos, found from a copy with a shared overlay": format_fraction(
            check_retrieved(overlaid, matches)
        ),
    }
    rows = [(label, cell, *_NO_BASELINES) for label, cell in cells_by_label.items()]
    return [rows[0], format_same_scene_row(absent, matches), *rows[1:]]


def measure_covers(workspace: Workspace) -> list[TableRow]:
    directory = DATASETS_DIRECTORY / "covers"
    matches = index_and_match(workspace, "covers", directory / "reference", directory / "query")
    is_correct = [bool(rows) and rows[0]["path"] == query for query, rows in matches.items()]
    label = f"**book covers**: the first match is the correct one, of {len(matches)} phone photos"
    return [(label, format_fraction(is_correct), *_NO_BASELINES)]


def measure_buildings(workspace: Workspace) -> list[TableRow]:
    matches = index_and_match(workspace, "buildings", *get_building_directories(workspace))
    has_match = np.array([bool(rows) for rows in matches.values()])
    is_correct = np.array(
        [
            bool(rows) and Path(rows[0]["path"]).parent == Path(query).parent
            for query, rows in matches.items()
        ]
    )
    fractions_by_label = {
        f"**buildings**: the first match is another view, of {len(matches)} queries": is_correct,
        "buildings: the first match is another building": has_match & ~is_correct,
    }
    return [
        (label, format_fraction(flags), *_NO_BASELINES)
        for label, flags in fractions_by_label.items()
    ]


def match_dataset(workspace: Workspace, name: str, dataset: Dataset) -> MatchesByQuery:
    matches = index_and_match(workspace, name, dataset.image_directory, dataset.query_directory)
    write_error_reports(workspace, name, dataset.read_queries(), matches)
    return matches


def index_and_match(
    workspace: Workspace, name: str, image_directory: Path, query_directory: Path
) -> MatchesByQuery:
    """Build a new index on every run, so that the figures are those of the current detector."""
    index_directory = clear_directory(workspace.directory / f"match-index-{name}")
    output_directory = clear_directory(workspace.directory / f"match-output-{name}")
    cbir.build(image_directory, index_directory, keypoints=True, workers=CORE_COUNT)
    cbir.batch(index_directory, query_directory, output_directory, match=True, workers=CORE_COUNT)
    return read_matches(output_directory)


def read_matches(output_directory: Path) -> MatchesByQuery:
    """Return each query's rows of `batch --match` by rank; an empty list if it has no match."""
    matches = defaultdict(list)
    for row in pq.read_table(output_directory).sort_by("rank").to_pylist():
        matches[row["query"]] += [row] if row["path"] is not None else []
    return dict(matches)


def check_retrieved(queries: Sequence[Query], matches: MatchesByQuery) -> np.ndarray:
    """Return whether each query's `expected_path` is among its matches."""
    return np.array(
        [
            any(row["path"] == query.expected_path for row in matches[query.path])
            for query in queries
        ]
    )


def get_false_matches(query: Query, matches: MatchesByQuery) -> list[dict]:
    """Return the matches of an absent photo, less those that do show its scene."""
    name = Path(query.source_path).stem
    same_scene = {other for names in SAME_SCENE_SETS if name in names for other in names}
    return [row for row in matches[query.path] if Path(row["path"]).stem not in same_scene]


def write_error_reports(
    workspace: Workspace, name: str, queries: Sequence[Query], matches: MatchesByQuery
) -> None:
    """List the false matches and the missed copies."""
    false_match_file = workspace.directory / f"false-matches-{name}.csv"
    with false_match_file.open("w", newline="") as file:
        columns = ["query", "path", "rank", "inliers", "coverage", "query_box", "match_box"]
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        absent = (query for query in queries if not query.expected_path)
        writer.writerows(row for query in absent for row in get_false_matches(query, matches))
    missed_copy_file = workspace.directory / f"missed-copies-{name}.csv"
    with missed_copy_file.open("w", newline="") as file:
        missed_rows = [
            (query.path, query.expected_path)
            for query, is_retrieved in zip(queries, check_retrieved(queries, matches), strict=True)
            if query.expected_path and not is_retrieved
        ]
        csv.writer(file).writerows([("query", "expected_path"), *missed_rows])
    print(f"Wrote {false_match_file} and {missed_copy_file}", file=sys.stderr)


def format_same_scene_row(queries: Sequence[Query], matches: MatchesByQuery) -> TableRow:
    flags = [bool(matches[q.path]) and not get_false_matches(q, matches) for q in queries]
    label = "not counted there: matched with the same photo or scene under another name"
    return label, f"{np.mean(flags):.1%} ({sum(flags)})", *_NO_BASELINES


def format_fraction(flags: Sequence[bool] | np.ndarray) -> str:
    return f"{np.mean(flags):.3f}".removeprefix("0")


def format_false_matches(queries: Sequence[Query], matches: MatchesByQuery) -> str:
    query_count = sum(bool(get_false_matches(query, matches)) for query in queries)
    return f"{query_count / len(queries):.2%} ({query_count} of {len(queries):,})"
