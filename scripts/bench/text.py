"""Search by words with SigLIP, beside plain transformers, for docs/quality.md and neural.md."""

import csv
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import (
    CORE_COUNT,
    LOCAL_FLAGS,
    ResultRow,
    measure_seconds,
    run_cbir,
    run_process,
    time_interleaved,
)
from quality import format_share, get_index
from workspace import DATASETS_DIRECTORY, SCENES_DIRECTORY, WANG_DIRECTORY, Workspace

import cbir
from cbir.features.extractor import TEXT_FEATURES
from cbir.search.searcher import Queries, Searcher, TextSearchOptions

MODEL = TEXT_FEATURES.removeprefix("hf:")
INT8_FEATURES = f"{TEXT_FEATURES}:int8"
PHOTO_DIRECTORY = DATASETS_DIRECTORY / "captions" / "images"
PLAIN_SCRIPT = Path(__file__).with_name("plain_transformers.py")
NEIGHBOUR_COUNT = 20
TIMED_TEXT_COUNT = 40


def read_captions() -> dict[str, str]:
    """Return the first caption of each photo, in the order of their names."""
    with (PHOTO_DIRECTORY.parent / "captions.csv").open() as file:
        rows = list(csv.DictReader(file))
    return dict(sorted({row["path"]: row["caption"] for row in reversed(rows)}.items()))


def load_plain_text_tower():
    """Return a function from texts to their vectors, which uses only transformers."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)

    def embed_texts(texts: list[str]) -> np.ndarray:
        with torch.inference_mode():
            inputs = tokenizer(texts, padding="max_length", return_tensors="pt")
            return model.get_text_features(**inputs).pooler_output.numpy()

    return embed_texts


def rank_with_transformers(workspace: Workspace, captions: dict[str, str]) -> np.ndarray:
    """Return the paths of the nearest photos to each caption."""

    def embed_captions(output_file: Path) -> None:
        embed_texts, texts = load_plain_text_tower(), list(captions.values())
        batches = [embed_texts(texts[start : start + 50]) for start in range(0, len(texts), 50)]
        np.save(output_file, np.vstack(batches))

    embed_photos = partial(run_process, sys.executable, PLAIN_SCRIPT, MODEL, PHOTO_DIRECTORY)
    photo_vectors = np.load(workspace.get_or_create("plain-photos.npy", embed_photos))
    text_vectors = np.load(workspace.get_or_create("plain-captions.npy", embed_captions))
    order = np.argsort(-text_vectors @ photo_vectors.T)
    return np.array(list(captions))[order[:, :NEIGHBOUR_COUNT]]


def format_recalls(ranked_paths: np.ndarray, captions: dict[str, str]) -> list[str]:
    is_own_photo = ranked_paths == np.array(list(captions))[:, None]
    return [format_share(is_own_photo[:, :k].any(1).mean()) for k in (1, 10)]


def get_ranked_paths(hits: pa.Table) -> np.ndarray:
    return np.reshape(hits["path"].to_pylist(), (-1, NEIGHBOUR_COUNT))


def benchmark_captions(workspace: Workspace) -> list[tuple[str, ...]]:
    captions = read_captions()
    plain_paths = rank_with_transformers(workspace, captions)
    rows = [("plain transformers, exact", *format_recalls(plain_paths, captions))]
    for features in (TEXT_FEATURES, INT8_FEATURES):
        hits = get_index(workspace, PHOTO_DIRECTORY, features).search_text(list(captions.values()))
        rows.append((f"`{features}`", *format_recalls(get_ranked_paths(hits), captions)))
    return rows


def benchmark_probes(workspace: Workspace) -> list[tuple[str, ...]]:
    """Also check that `batch` writes the rows of `search_text`."""
    texts, rows = sorted(set(read_captions().values())), []
    for name, directory in [
        ("the captioned photos", PHOTO_DIRECTORY),
        ("WANG", WANG_DIRECTORY),
        ("scenes", SCENES_DIRECTORY),
    ]:
        index = get_index(workspace, directory, TEXT_FEATURES)
        if not rows:
            vectors = index.snapshot.extractor.get_text_encoder().embed_texts(texts)
            check_batch(workspace, index, texts)
        searcher = Searcher(index.row_reader, TextSearchOptions())
        actual = searcher.search_queries(Queries(vectors)).addresses.reshape(len(texts), -1)
        stored_vectors = index.row_reader.read_vectors(np.arange(len(index)))
        expected = np.argsort(-vectors @ stored_vectors.T)[:, :NEIGHBOUR_COUNT]
        recall = (actual[:, :, None] == expected[:, None]).any(2).mean()
        row_count = index.snapshot.cluster_sizes[searcher.route(Queries(vectors)).clusters].sum()
        rows.append((name, format_share(recall), f"{row_count / len(texts) / len(index):.0%}"))
    return rows


def check_batch(workspace: Workspace, index: cbir.Index, texts: list[str]) -> None:
    pq.write_table(pa.table({"text": texts}), queries := workspace.directory / "texts.parquet")
    output_directory = workspace.directory / "text-hits"
    location = index.snapshot.directory.location
    cbir.batch(location, queries, output_directory, text=True, workers=CORE_COUNT)
    actual = pq.read_table(output_directory).sort_by(
        [("query", "ascending"), ("rank", "ascending")]
    )
    if not actual.equals(index.search_text(texts)):
        sys.exit("the rows of `batch --text` differ from those of `search_text`")


def benchmark_speed(workspace: Workspace) -> list[ResultRow]:
    index_directory = workspace.directory / "timed-text-index"

    def build_index(features: str) -> None:
        shutil.rmtree(index_directory, ignore_errors=True)
        run_cbir("index", PHOTO_DIRECTORY, index_directory, "--features", features, *LOCAL_FLAGS)

    plain_command = sys.executable, PLAIN_SCRIPT, MODEL, PHOTO_DIRECTORY, workspace.directory / "v"
    plain_seconds, int8_seconds, seconds = time_interleaved(
        workspace.get_round_count(1),
        partial(run_process, *plain_command),
        partial(build_index, INT8_FEATURES),
        partial(build_index, TEXT_FEATURES),
    )
    index, embed_texts = cbir.Index(index_directory), load_plain_text_tower()
    samples = [
        [
            measure_seconds(partial(function, [text]))
            for function in (index.search_text, embed_texts)
        ]
        for text in list(read_captions().values())[:TIMED_TEXT_COUNT]
    ]
    query_ms, tower_ms = 1000 * np.median(samples, axis=0)
    return [
        *(
            ResultRow(
                name, f"{each:.0f} s", f"{plain_seconds:.0f} s", f"{each / plain_seconds:.2f}×"
            )
            for name, each in [
                ("index 1,000 photos", seconds),
                ("the same with `:int8`", int8_seconds),
            ]
        ),
        ResultRow(
            "a warm text query",
            f"{query_ms:.0f} ms",
            f"{tower_ms:.0f} ms",
            f"{query_ms / tower_ms:.2f}×",
        ),
    ]
