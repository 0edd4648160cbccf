"""Download, hash and verify the files of a Hugging Face model."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cbir.errors import CbirError

MODEL_FILE_NAMES = ("config.json", "preprocessor_config.json", "model.safetensors")
_VOCABULARY_FILE_NAMES = ("spiece.model", "tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILE_NAMES = (
    *_VOCABULARY_FILE_NAMES,
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class Checkpoint:
    """The version of a model that a manifest pins."""

    model: str  # a Hub repository ID, or an absolute path
    revision: str | None  # the Hub commit hash
    sha256: str  # of the files in MODEL_FILE_NAMES

    def read_settings(self, file_name: str) -> dict[str, Any]:
        """Parse the JSON file `file_name`. It is not verified, and no weights are downloaded."""
        with translate_model_errors(self.model):
            model_directory = fetch_files(self.model, self.revision, [file_name])
            return dict(json.loads((model_directory / file_name).read_bytes()))

    def verify_model(self) -> Path:
        """Return the model's directory, after checking `sha256`."""
        return self._verify_hash("model", MODEL_FILE_NAMES, self.sha256)

    def verify_tokenizer(self, tokenizer: TokenizerFiles) -> Path:
        """Return the model's directory, after checking the files of `tokenizer`."""
        return self._verify_hash("tokenizer", tokenizer.names, tokenizer.sha256)

    def _verify_hash(self, noun: str, file_names: Sequence[str], sha256: str) -> Path:
        model_directory = fetch_files(self.model, self.revision, file_names)
        if _hash_files(model_directory, file_names) != sha256:
            raise CbirError(
                f"{self.model} is not the {noun} that the index was built with: the SHA-256 "
                "of its files differs; restore the files, or run `cbir index --rebuild`"
            )
        return model_directory


@dataclass(frozen=True)
class TokenizerFiles:
    """The tokenizer that a manifest pins."""

    names: tuple[str, ...]
    sha256: str


def resolve_checkpoint(model: str) -> Checkpoint:
    """Return the current version of `model`."""
    with translate_model_errors(model):
        model_directory = fetch_files(model, None, MODEL_FILE_NAMES)
        revision = None if os.path.isabs(model) else model_directory.name
        return Checkpoint(model, revision, _hash_files(model_directory, MODEL_FILE_NAMES))


def resolve_tokenizer(checkpoint: Checkpoint) -> TokenizerFiles | None:
    """Return the tokenizer of `checkpoint`, or None if it has no vocabulary file."""
    with translate_model_errors(checkpoint.model):
        is_local = checkpoint.revision is None
        model_directory = Path(checkpoint.model) if is_local else _fetch_tokenizer(checkpoint)
        if not _has_vocabulary(file_names := os.listdir(model_directory)):
            return None
        names = tuple(name for name in _TOKENIZER_FILE_NAMES if name in file_names)
        return TokenizerFiles(names, _hash_files(model_directory, names))


def _has_vocabulary(file_names: Sequence[str]) -> bool:
    return not set(file_names).isdisjoint(_VOCABULARY_FILE_NAMES)


def _fetch_tokenizer(checkpoint: Checkpoint) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    model, revision, patterns = checkpoint.model, checkpoint.revision, [*_TOKENIZER_FILE_NAMES]
    with suppress_library_logging():
        model_directory = snapshot_download(model, revision=revision, allow_patterns=patterns)
    if _has_vocabulary(os.listdir(model_directory)):
        return Path(model_directory)
    # If the Hub is unreachable, `snapshot_download` returns whatever is cached. A listing raises.
    with suppress(Exception):
        if not _has_vocabulary(list_repo_files(model, revision=revision)):
            return Path(model_directory)
    raise CbirError(
        f"cannot download the tokenizer of {model}; check the connection to the Hugging Face Hub "
        "and HF_HUB_OFFLINE, and run this again"
    )


def fetch_files(model: str, revision: str | None, file_names: Sequence[str]) -> Path:
    """Return the local directory of `model`, downloading `file_names` if they are not cached."""
    if os.path.isabs(model):
        return Path(model)
    from huggingface_hub import constants, hf_hub_download

    # httpcore2 passes this variable's value to epoll, which raises for over 2³¹ milliseconds.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000 - 1)
    # The cache directory is named after the commit hash. With a hash as `revision`, a cached file
    # needs no request to the Hub.
    for file_name in file_names:
        model_directory = Path(hf_hub_download(model, file_name, revision=revision)).parent
        revision = model_directory.name
    return model_directory


def require_neural_extra() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise CbirError(
            "hf: features require torch and transformers; reinstall cbir with the extra "
            "[neural], as in `pip install '.[neural]'`"
        )


@contextmanager
def translate_model_errors(model: str) -> Iterator[None]:
    """Re-raise any exception as a one-line `CbirError`. The libraries raise arbitrary types."""
    require_neural_extra()
    try:
        yield
    except CbirError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise CbirError(
            f"cannot use the model {model} ({cause}); expected the name or directory of a vision "
            f"model with {', '.join(MODEL_FILE_NAMES)}, such as hf:facebook/dinov2-small"
        ) from error


@contextmanager
def suppress_library_logging() -> Iterator[None]:
    """Disable progress bars and the report of unused weights, which every worker would print."""
    from transformers.utils import logging

    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()  # huggingface_hub's too
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def _hash_files(model_directory: Path, file_names: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for file_name in file_names:
        status = (path := model_directory / file_name).stat()
        digest.update(_hash_file(path, status.st_ino, status.st_size, status.st_ctime_ns))
    return digest.hexdigest()


@cache
def _hash_file(path: Path, *_stamp: int) -> bytes:
    """`_stamp` is part of the cache key, so a modified file is hashed again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
