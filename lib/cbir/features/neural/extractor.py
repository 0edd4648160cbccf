"""A descriptor from a pretrained vision model: `hf:MODEL[@SIDE][:int8]`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from cbir.arrays import Floats, Pixels
from cbir.errors import CbirError, MissingCapabilityError, UsageError
from cbir.features.extractor import JOINT_SETTING, DescriptorSpec, FeatureExtractor
from cbir.features.neural.checkpoint import (
    Checkpoint,
    TokenizerFiles,
    resolve_checkpoint,
    resolve_tokenizer,
    translate_model_errors,
)
from cbir.features.neural.networks import has_two_towers, load_config
from cbir.features.neural.preprocessing import Preprocessing, load_preprocessing
from cbir.features.neural.server import run_inference, serve_inference
from cbir.features.neural.text import TextEncoder
from cbir.features.neural.vision import VisionModel

DEFAULT_SIDE = 224  # a two-tower model has its own
VALID_SIDES = range(32, 1025)

_INT8_SUFFIX = ":int8"
_MAX_BATCH_SIZE = 64
_TRIAL_COUNT = 4


class _ModelSelection(NamedTuple):
    """A parsed `--features` value."""

    model: str
    side: int | None
    is_int8: bool


@dataclass(frozen=True)
class NeuralExtractor(FeatureExtractor):
    """Resizes images in the calling process, and runs `model` there or at `server_address`."""

    model: VisionModel
    output_dimension: int
    default_side: int = DEFAULT_SIDE
    tokenizer: TokenizerFiles | None = None
    # Version 1 read only the processor's mean and std, and accepted a model with random output.
    version: int = 2
    server_address: str | None = field(default=None, compare=False)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> NeuralExtractor:
        """Parse a manifest `record`. The weights are loaded and verified on first use."""
        settings = record["settings"]
        checkpoint = Checkpoint(settings["model"], settings["revision"], settings["sha256"])
        preprocessing = Preprocessing(tuple(settings["mean"]), tuple(settings["std"]))
        if "channels" not in settings:
            model = VisionModel(checkpoint, settings["side"], preprocessing)
            return cls(model, record["size"], version=1)
        joint_settings = settings.get(JOINT_SETTING)
        preprocessing = replace(
            preprocessing,
            channels=tuple(settings["channels"]),
            resample=settings["resample"],
            crop_fraction=joint_settings and joint_settings["crop"],
        )
        is_joint, is_int8 = bool(joint_settings), "int8" in settings
        model = VisionModel(checkpoint, settings["side"], preprocessing, is_joint, is_int8)
        if not joint_settings:
            return cls(model, record["size"])
        files = joint_settings["tokenizer"]
        tokenizer = files and TokenizerFiles(tuple(files["names"]), files["sha256"])
        return cls(model, record["size"], joint_settings["default_side"], tokenizer)

    @property
    def name(self) -> str:
        model = self.model
        side_suffix = "" if model.side == self.default_side else f"@{model.side}"
        return f"hf:{model.checkpoint.model}{side_suffix}{_INT8_SUFFIX * model.is_int8}"

    @property
    def descriptor_specs(self) -> tuple[DescriptorSpec, ...]:
        model, tokenizer = self.model, self.tokenizer
        checkpoint, preprocessing = model.checkpoint, model.preprocessing
        settings: dict[str, Any] = {
            "model": checkpoint.model,
            "revision": checkpoint.revision,
            "sha256": checkpoint.sha256,
        }
        settings |= {"side": model.side, "mean": [*preprocessing.mean], "std": [*preprocessing.std]}
        if self.version > 1:
            settings |= {"channels": [*preprocessing.channels], "resample": preprocessing.resample}
        if model.is_int8:
            settings["int8"] = True
        if model.is_joint:
            settings[JOINT_SETTING] = {
                "default_side": self.default_side,
                "crop": preprocessing.crop_fraction,
                "tokenizer": tokenizer
                and {"names": [*tokenizer.names], "sha256": tokenizer.sha256},
            }
        spec = DescriptorSpec(
            "hf",
            self.output_dimension,
            settings,
            self.version,
            is_non_negative=False,
            sqrt_count=0,
            whitening_exponent=0,
        )
        return (spec,)

    @property
    def decode_size(self) -> tuple[int, int]:
        return self.model.side, self.model.side

    @property
    def batch_size(self) -> int:
        """A larger side has fewer images, so that a batch needs no more memory."""
        return min(_MAX_BATCH_SIZE * DEFAULT_SIDE**2 // self.model.side**2, _MAX_BATCH_SIZE)

    def describe_images(self, images: Sequence[Pixels]) -> Floats:
        model, descriptors = self.model, [np.empty((0, self.output_dimension), np.float32)]
        # A single query is not padded, as its latency matters more than its last digits.
        padded_count = self.batch_size if len(images) > 1 or self.server_address else 0
        for batch in batched(images, self.batch_size):
            if self.version == 1:
                run_inference(partial(_run_trials, model), self.server_address)
            resized_images = model.preprocessing.resize_images(batch, model.side)
            compute = partial(model.compute_descriptors, resized_images, padded_count)
            descriptors.append(run_inference(compute, self.server_address))
        return np.vstack(descriptors)

    @contextmanager
    def share_model(self) -> Iterator[FeatureExtractor]:
        if self.model.select_device() == "cpu":
            yield self
            return
        with serve_inference() as address:
            yield replace(self, server_address=address)

    def is_selected_by(self, features: str) -> bool:
        if not features.startswith("hf:"):
            return False
        model, side, is_int8 = _parse_features(features)
        expected = self.model.checkpoint.model, self.model.side, self.model.is_int8
        return (model, side or self.default_side, is_int8) == expected

    def get_text_encoder(self) -> TextEncoder:
        checkpoint = self.model.checkpoint
        if self.tokenizer:
            return TextEncoder(checkpoint, self.tokenizer, self.output_dimension)
        if self.model.is_joint:
            raise MissingCapabilityError(
                f"{checkpoint.model} had no tokenizer files when the index was built, so it "
                "cannot read text; add them, and run `cbir index --rebuild`"
            )
        if has_two_towers(checkpoint):
            raise MissingCapabilityError(
                f"the index holds the pooled tokens of {checkpoint.model}, not the embedding "
                "that text compares with; run `cbir index --rebuild` to search it by words"
            )
        return super().get_text_encoder()

    def check_raw_queries(self) -> None:
        checkpoint = self.model.checkpoint
        if not self.model.is_joint and _is_known_to_have_two_towers(checkpoint):
            cause = f"holds the pooled tokens of {checkpoint.model}, and `cbir.describe` returns "
            cause += "its embedding"
        elif self.version == 1 and not self.model.preprocessing.has_same_values(
            load_preprocessing(checkpoint)
        ):
            cause = f"was built without some options of the image processor of {checkpoint.model}"
            cause += ", which `cbir.describe` applies"
        else:
            return
        raise CbirError(
            f"the index {cause}; query with images or stored vectors, or run `cbir index --rebuild`"
        )


def resolve_neural_extractor(features: str) -> NeuralExtractor:
    """Parse `features`, and pin the current version of its model."""
    return _create_extractor(*_parse_features(features))


@cache
def _is_known_to_have_two_towers(checkpoint: Checkpoint) -> bool:
    """A vector query needs no model, so it must not fail for lack of the model's files."""
    with suppress(CbirError):
        return has_two_towers(checkpoint)
    return False


def _parse_features(features: str) -> _ModelSelection:
    match = re.fullmatch(rf"hf:(.+?)(?:@(\d{{1,9}}))?((?i:{_INT8_SUFFIX}))?", features, re.DOTALL)
    if not match or int(match[2] or DEFAULT_SIDE) not in VALID_SIDES:
        raise UsageError(
            f"invalid features {features!r}: expected hf:MODEL or hf:MODEL@SIDE with a side from "
            f"{VALID_SIDES[0]} to {VALID_SIDES[-1]} pixels, such as hf:facebook/dinov2-small"
        )
    model, side = match[1], int(match[2]) if match[2] else None
    model_directory = os.path.abspath(os.path.expanduser(model))
    is_local = model.startswith((".", "/", "~")) or os.path.isdir(model_directory)
    if not is_local and ":" in model:
        raise UsageError(
            f"invalid features {features!r}: expected hf:MODEL or hf:MODEL@SIDE, optionally "
            f"followed by {_INT8_SUFFIX}"
        )
    return _ModelSelection(model_directory if is_local else model, side, bool(match[3]))


@cache
def _create_extractor(model_name: str, side: int | None, is_int8: bool) -> NeuralExtractor:
    checkpoint = resolve_checkpoint(model_name)
    preprocessing, is_joint = load_preprocessing(checkpoint), has_two_towers(checkpoint)
    default_side, tokenizer = DEFAULT_SIDE, None
    if is_joint:
        with translate_model_errors(model_name):
            default_side = load_config(checkpoint).vision_config.image_size
        tokenizer = resolve_tokenizer(checkpoint)
    else:
        preprocessing = replace(preprocessing, crop_fraction=None)
    model = VisionModel(checkpoint, side or default_side, preprocessing, is_joint, is_int8)
    return NeuralExtractor(model, _run_trials(model), default_side, tokenizer)


@cache
def _run_trials(model: VisionModel) -> int:
    """Check that `model` accepts its side and is deterministic. Return its dimension."""
    images = np.random.default_rng(0).integers(0, 256, (1, model.side, model.side, 3), np.uint8)
    trial_count = 1 if model.is_joint else _TRIAL_COUNT  # those architectures are deterministic
    descriptors = np.vstack([model.compute_descriptors(images) for _ in range(trial_count)])
    if np.ptp(descriptors, axis=0).max() > 1e-5:
        raise CbirError(
            f"{model.checkpoint.model} is not deterministic: it returns different vectors for "
            "the same image, as a model with random patch masking does; index with another model"
        )
    return int(descriptors.shape[1])
