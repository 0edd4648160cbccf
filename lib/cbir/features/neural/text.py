"""Embed texts with the text tower of a two-tower model."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from cbir.arrays import Floats
from cbir.errors import UsageError
from cbir.features.neural.checkpoint import (
    Checkpoint,
    TokenizerFiles,
    suppress_library_logging,
    translate_model_errors,
)
from cbir.features.neural.device import prepare_inference, select_device
from cbir.features.neural.networks import get_joint_embedding, load_config, load_network
from cbir.features.neural.server import run_inference, serve_inference
from cbir.formatting import shorten_text

MAX_TEXT_LENGTH = 10_000  # characters; a longer text is not even tokenized
TEXT_BATCH_SIZE = 64


class EncodedTexts(NamedTuple):
    vectors: Floats  # a unit vector for each text that has no reason
    reasons: list[str | None]  # per text, why it cannot be a query


@dataclass(frozen=True)
class TextEncoder:
    checkpoint: Checkpoint
    tokenizer: TokenizerFiles
    dimension_count: int
    server_address: str | None = field(default=None, compare=False)

    @contextmanager
    def share_model(self) -> Iterator[TextEncoder]:
        """Yield an encoder for the workers of this machine, which runs the tower in this process.

        The last digits of a vector depend on the thread count, so those of workers would differ
        from a search's.
        """
        with serve_inference() as address:
            yield replace(self, server_address=address)

    def encode_texts(self, texts: Sequence[str]) -> EncodedTexts:
        return run_inference(partial(self._encode_locally, texts), self.server_address)

    def embed_texts(self, texts: Sequence[str]) -> Floats:
        """Return a unit vector for each of `texts`, or raise for the first invalid one."""
        return self._embed_tokens(self.tokenize_texts(texts))

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token IDs of each of `texts`, or raise for the first invalid one."""
        token_lists = []
        for text, result in zip(texts, self._iterate_tokens(texts), strict=True):
            if isinstance(result, str):
                raise UsageError(f"cannot use the text {shorten_text(text)!r}: {result}")
            token_lists.append(result)
        return token_lists

    def read_logit_scale(self) -> float:
        """Return the factor that the model learned for turning cosines into logits."""
        with translate_model_errors(self.checkpoint.model):
            from safetensors import safe_open

            with safe_open(self.checkpoint.verify_model() / "model.safetensors", "pt") as weights:
                return math.exp(weights.get_tensor("logit_scale").item())

    def _encode_locally(self, texts: Sequence[str]) -> EncodedTexts:
        results = list(self._iterate_tokens(texts))
        vectors = self._embed_tokens([result for result in results if not isinstance(result, str)])
        return EncodedTexts(vectors, [each if isinstance(each, str) else None for each in results])

    def _iterate_tokens(self, texts: Sequence[str]) -> Iterator[list[int] | str]:
        with translate_model_errors(self.checkpoint.model):
            yield from map(self._tokenize_text, texts)

    def _embed_tokens(self, token_lists: Sequence[list[int]]) -> Floats:
        with prepare_inference(self.checkpoint.model):
            batch_size = 1 if select_device() == "cpu" else TEXT_BATCH_SIZE
            vectors = [self._run_tower(batch) for batch in batched(token_lists, batch_size)]
        return np.vstack([np.empty((0, self.dimension_count), np.float32), *vectors])

    def _tokenize_text(self, text: str) -> list[int] | str:
        """Return the token IDs of `text`, or the reason that it cannot be a query."""
        if len(text) > MAX_TEXT_LENGTH:
            return f"it has {len(text):,} characters; give a phrase or a sentence"
        if not (text := " ".join(unicodedata.normalize("NFC", text).split())):
            return "it is empty; give some words"
        tokenizer = _load_tokenizer(self.checkpoint, self.tokenizer)
        # SigLIP 2 was trained on lower case and sets this, and its tokenizer class ignores it.
        text = text.lower() if tokenizer.init_kwargs.get("do_lower_case") else text
        token_ids: list[int] = tokenizer(text, split_special_tokens=True, verbose=False).input_ids
        max_count = load_config(self.checkpoint).text_config.max_position_embeddings
        if len(token_ids) > max_count:
            return f"it has {len(token_ids)} tokens, and the model reads {max_count}; shorten it"
        if not tokenizer.decode(token_ids, skip_special_tokens=True).strip():
            return "the model's tokenizer keeps none of its characters; give words in its language"
        return token_ids

    def _run_tower(self, token_lists: Sequence[list[int]]) -> Floats:
        import torch

        config = load_config(self.checkpoint)
        network = load_network(self.checkpoint, "text", False, select_device())
        # SigLIP pools the last position, and was trained with no mask on text padded to its full
        # length. CLIP is causal and pools the end of the text, so padding does not affect it.
        length = config.text_config.max_position_embeddings
        length = max(map(len, token_lists)) if config.model_type == "clip" else length
        padding_id = _load_tokenizer(self.checkpoint, self.tokenizer).pad_token_id
        rows = [token_ids + [padding_id] * (length - len(token_ids)) for token_ids in token_lists]
        with torch.inference_mode():
            output = network(input_ids=torch.tensor(rows, device=network.device))
            vectors = np.asarray(get_joint_embedding(output).cpu())
        if not np.isfinite(vectors).all():
            raise ValueError("output contains NaN or infinity")
        return vectors


@cache
def _load_tokenizer(checkpoint: Checkpoint, files: TokenizerFiles) -> Any:
    from transformers import AutoTokenizer

    config, model_directory = load_config(checkpoint), checkpoint.verify_tokenizer(files)
    with suppress_library_logging():
        return AutoTokenizer.from_pretrained(
            model_directory, config=config, trust_remote_code=False
        )
