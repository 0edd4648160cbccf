"""Precision on both labelled datasets, for docs/quality.md."""

from functools import partial
from pathlib import Path
from typing import Any

from extraction import extract_features
from harness import CORE_COUNT, time_interleaved
from threadpoolctl import threadpool_limits
from workspace import SCENES_DIRECTORY, WANG_DIRECTORY, Workspace

import cbir
from cbir.features import resolve_extractor
from cbir.features.extractor import TEXT_FEATURES
from cbir.features.handcrafted.extractor import DESCRIPTOR_SPECS

CUTOFFS_BY_DATASET = {WANG_DIRECTORY: (5, 10, 20, 50, 100), SCENES_DIRECTORY: (10, 20, 50)}
NEURAL_FEATURES = (
    "hf:facebook/dinov2-small",
    "hf:facebook/dinov2-small@112",
    TEXT_FEATURES,
    f"{TEXT_FEATURES}:int8",
)
EXACT_KNN = {"rerank": "none", "probes": "all"}
# (row label, features, options of `Index.evaluate`)
METHODS: list[tuple[str, str, dict[str, Any]]] = [
    *((f"`{name}` alone", name, EXACT_KNN) for name in DESCRIPTOR_SPECS),
    (
        "the paper's method: `classic`, one probe, no re-ranking",
        "classic",
        EXACT_KNN | {"probes": 1},
    ),
    ("`classic`, exact KNN", "classic", EXACT_KNN),
    ("`classic`, default ranking", "classic", {}),
    ("`regions` over the whole index", "rich", {"rerank": "regions", "probes": "all"}),
    ("`regions` over the 100 nearest of `rich`", "rich", {"rerank": "regions"}),
    ("`rich`, exact KNN", "rich", EXACT_KNN),
    ("**the defaults**", "rich", {}),
    ("the defaults with `--exclude-self`", "rich", {"exclude_self": True}),
]


def format_share(share: float) -> str:
    return f"{share:.3f}".removeprefix("0")


def get_index(workspace: Workspace, source_directory: Path, features: str) -> cbir.Index:
    build_index = partial(cbir.build, source_directory, features=features, workers=CORE_COUNT)
    index_name = f"quality-{source_directory.name}-{features.rpartition('/')[2]}"
    return cbir.Index(workspace.get_or_create(index_name, build_index))


def measure_precision(workspace: Workspace, features: str, **options: Any) -> list[str]:
    """Return the table cells of `features`: a precision for each dataset and cut-off."""
    cells = []
    for source_directory, cutoffs in CUTOFFS_BY_DATASET.items():
        precision = get_index(workspace, source_directory, features).evaluate(**options).precision
        cells += [format_share(precision[k]) for k in cutoffs]
    return cells


def benchmark_handcrafted_features(workspace: Workspace) -> list[tuple[str, ...]]:
    return [
        (label, *measure_precision(workspace, features, **options))
        for label, features, options in METHODS
    ]


def measure_extraction_ms(features: str, round_count: int) -> float:
    """Return the milliseconds that one core takes to decode and describe a WANG image."""
    files = [path.read_bytes() for path in sorted(WANG_DIRECTORY.glob("*/*.jpg"))[::30]]
    run_extraction = partial(extract_features, resolve_extractor(features), files)
    with threadpool_limits(1):
        return 1000 * time_interleaved(round_count, run_extraction)[0] / len(files)


def benchmark_neural_features(workspace: Workspace) -> list[tuple[str, ...]]:
    milliseconds_by_features = {
        features: measure_extraction_ms(features, workspace.get_round_count(3))
        for features in NEURAL_FEATURES
    }
    return [
        (f"`{features}`", f"{milliseconds:.0f}", *measure_precision(workspace, features))
        for features, milliseconds in milliseconds_by_features.items()
    ]
