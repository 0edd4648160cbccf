"""A model's input transform, fitted to the output of its image processor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from cbir.arrays import Doubles, Pixels
from cbir.errors import CbirError
from cbir.features.neural.checkpoint import (
    MODEL_FILE_NAMES,
    Checkpoint,
    fetch_files,
    suppress_library_logging,
    translate_model_errors,
)

# Black and the primaries determine the transform, and the other colours verify it.
_TEST_COLOURS = np.array(
    [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (200, 90, 30), (17, 128, 240)], np.uint8
)
_TEST_IMAGE_SIZE = (224, 224)
# Options that change pixel values, and that only some processors implement.
_PIXEL_OPTIONS = ("do_flip_channel_order", "do_grayscale", "do_color_quantize", "rescale_offset")


@dataclass(frozen=True)
class Preprocessing:
    """Resize with the Pillow filter `resample`, then `(rgb[channels] / 255 - mean) / std`.

    With `crop_fraction`, only a centred square is resized, whose side is that fraction of the
    image's short side.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: tuple[int, ...] = (0, 1, 2)
    resample: int = Image.Resampling.BICUBIC.value
    crop_fraction: float | None = None

    @classmethod
    def from_processor(cls, directory: Path, settings: dict[str, Any]) -> Self:
        """Fit the transform to the image processor that `settings` configure.

        Each processor class has its own options and defaults, so `settings` alone is incomplete.
        Raises `CbirError` if this class cannot represent the processor's transform.
        """
        processor = _load_processor(directory, settings)
        outputs = np.array([_process_colour(processor, colour) for colour in _TEST_COLOURS])
        gains = outputs[1:4] - outputs[0]  # input channel × output channel
        channels = np.abs(gains).argmax(axis=0)
        resample = Image.Resampling.BILINEAR if processor.resample is None else processor.resample
        with np.errstate(all="ignore"):
            std = 1 / gains[channels, range(3)]
            preprocessing = cls(
                tuple(round(float(value), 6) + 0.0 for value in -outputs[0] * std),
                tuple(float(f"{value:.6g}") for value in std),
                tuple(channels.tolist()),
                int(resample),
                _get_crop_fraction(processor),
            )
            if not _is_close(preprocessing._transform_test_colours(), outputs):
                raise CbirError(
                    f"the {type(processor).__name__} of {directory} applies an unsupported "
                    "pixel transform: expected only channel reordering, rescaling and "
                    "normalisation; choose another model"
                )
        return preprocessing

    def has_same_values(self, other: Preprocessing) -> bool:
        """Return whether `other` maps colours to the same values, ignoring `resample`."""
        return _is_close(self._transform_test_colours(), other._transform_test_colours())

    def resize_images(self, images: Sequence[Pixels], side: int) -> Pixels:
        """Return an array of shape (len(images), side, side, 3)."""
        resized_images = np.empty((len(images), side, side, 3), np.uint8)
        for resized_image, image in zip(resized_images, images, strict=True):
            box = self._get_crop_box(image.shape[1], image.shape[0], side)
            resized = Image.fromarray(image).resize((side, side), self.resample, box)
            resized_image[:] = np.asarray(resized)
        return resized_images

    def create_input_tensor(self, resized_images: Pixels, device: Any) -> Any:
        """Return a float32 tensor of shape (len(resized_images), 3, side, side) on `device`."""
        import torch

        # Transfer uint8 and normalise on `device`, so that the CPU is not a GPU's bottleneck.
        pixels = torch.from_numpy(resized_images).to(device)
        mean, std = (torch.tensor(values, device=device) for values in (self.mean, self.std))
        normalised = (pixels[..., list(self.channels)] / 255 - mean) / std
        return normalised.permute(0, 3, 1, 2).contiguous()

    def _get_crop_box(
        self, width: int, height: int, side: int
    ) -> tuple[float, float, float, float] | None:
        """Round as transformers does, which resizes to whole pixels before it crops."""
        if not self.crop_fraction:
            return None
        short_length = round(side / self.crop_fraction)

        def get_bounds(length: int) -> tuple[float, float]:
            resized_length = short_length * length // min(width, height)
            start = (resized_length - side) // 2
            return start * length / resized_length, (start + side) * length / resized_length

        (left, right), (top, bottom) = get_bounds(width), get_bounds(height)
        return left, top, right, bottom

    def _transform_test_colours(self) -> Doubles:
        return np.asarray((_TEST_COLOURS[:, self.channels] / 255 - self.mean) / self.std)


@cache
def load_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    """Return the transform of the image processor of `checkpoint`."""
    settings = checkpoint.read_settings("preprocessor_config.json")
    with translate_model_errors(checkpoint.model), suppress_library_logging():
        model_directory = fetch_files(checkpoint.model, checkpoint.revision, MODEL_FILE_NAMES)
        return Preprocessing.from_processor(model_directory, settings)


def _get_crop_fraction(processor: Any) -> float | None:
    """Return None unless `processor` resizes the short side and then crops the centre."""
    short_length = processor.size and processor.size.get("shortest_edge")
    if not (short_length and processor.do_center_crop and processor.crop_size):
        return None
    return min(float(processor.crop_size["height"] / short_length), 1.0)


def _load_processor(directory: Path, settings: dict[str, Any]) -> Any:
    from transformers import AutoImageProcessor, ViTImageProcessorPil

    required_options = [option for option in _PIXEL_OPTIONS if settings.get(option)]
    try:
        processor = AutoImageProcessor.from_pretrained(
            directory, processor_config=dict(settings), backend="pil", trust_remote_code=False
        )
    except ImportError, ValueError:
        # Some classes, such as DINOv3's, need torchvision. ViT's can replace one whose
        # settings state the normalisation and enable only the standard steps.
        if settings.get("do_normalize", True) and not settings.get("image_mean"):
            raise
        processor = ViTImageProcessorPil.from_dict(dict(settings))
        required_options += [key for key in settings if key.startswith("do_") and settings[key]]
    for option in required_options:
        if option not in processor.valid_kwargs.__annotations__:
            raise CbirError(
                f"{directory / 'preprocessor_config.json'} sets {option}, which "
                f"{type(processor).__name__} does not implement; correct its "
                "image_processor_type, or choose another model"
            )
    return processor


def _process_colour(processor: Any, colour: Pixels) -> Doubles:
    """Return the three output values of `processor` at the centre of an image of one `colour`."""
    image = Image.new("RGB", _TEST_IMAGE_SIZE, tuple(colour.tolist()))
    values = np.asarray(processor(image)["pixel_values"][0], np.float64)
    if values.ndim != 3 or len(values) != 3:
        raise ValueError(f"image processor output has shape {values.shape}, expected (3, H, W)")
    return values[:, values.shape[1] // 2, values.shape[2] // 2]


def _is_close(actual: Doubles, expected: Doubles) -> bool:
    return bool(np.abs(actual - expected).max() < 1e-4 * np.ptp(expected, axis=0).min())
