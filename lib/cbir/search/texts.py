"""Texts as queries, and as the labels of zero-shot classification."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from cbir.arrays import Doubles, Floats
from cbir.config import SearchOptions
from cbir.errors import UsageError
from cbir.features.neural.text import TextEncoder
from cbir.formatting import format_count

MAX_LABEL_COUNT = 30_000


def parse_texts(name: str, value: Any) -> list[str]:
    """Return `value`, the argument `name`, as a list of strings, with lone surrogates escaped."""
    if isinstance(value, pa.Array | pa.ChunkedArray):
        value = value.to_pylist()
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    texts = list(value) if is_collection else [value]
    for text in texts:
        if not isinstance(text, str):
            raise UsageError(f"`{name}` has a value of type {type(text).__name__}, expected str")
    return [text.encode(errors="backslashreplace").decode() for text in texts]


def parse_labels(labels: str | Sequence[str]) -> list[str]:
    """Return the distinct `labels`, which a single string separates with commas."""
    texts = parse_texts("labels", labels.split(",") if isinstance(labels, str) else labels)
    labels_by_key: dict[str, str] = {}
    for label in filter(None, map(str.strip, texts)):
        labels_by_key.setdefault(label.casefold(), label)
    if not 2 <= len(labels_by_key) <= MAX_LABEL_COUNT:
        raise UsageError(
            f"`labels` has {format_count(len(labels_by_key), 'distinct value')}, ignoring case; "
            f"expected 2 to {MAX_LABEL_COUNT:,}, quoted if they have spaces, as in 'cat, hot dog'"
        )
    return list(labels_by_key.values())


def reject_changed_options(options: SearchOptions, default_k: int) -> None:
    """Raise if `options` differ from the defaults, since `labels` run no search."""
    defaults = SearchOptions(default_k).to_dict()
    if names := [name for name, value in options.to_dict().items() if value != defaults[name]]:
        raise UsageError(f"`{names[0]}` does not apply to `labels`, which need no search; drop it")


def score_labels(encoder: TextEncoder, labels: Sequence[str], image_vectors: Floats) -> Doubles:
    """Return the model's probability of each of `labels` (columns), which sum to 1 for an image."""
    cosines = image_vectors.astype(np.float64) @ _embed_labels(encoder, tuple(labels)).T
    weights = np.exp(encoder.read_logit_scale() * (cosines - cosines.max(1, keepdims=True)))
    return np.asarray(weights / weights.sum(1, keepdims=True))


@lru_cache(maxsize=4)
def _embed_labels(encoder: TextEncoder, labels: tuple[str, ...]) -> Floats:
    phrases = [label.replace("_", " ") for label in labels]
    encoder.tokenize_texts(phrases)  # raises for a label that only its prompt would make valid
    return encoder.embed_texts(list(map(_format_prompt, phrases)))


def _format_prompt(phrase: str) -> str:
    """Return a caption, since the models were trained on those and not on single words."""
    has_article = phrase.lower().startswith(("a ", "an ", "the "))
    return f"a photo of {phrase}." if has_article else f"a photo of a {phrase}."
