"""Run a vision network on resized images, and pool its output into descriptors."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from cbir.arrays import Floats, Pixels
from cbir.features.neural.checkpoint import Checkpoint
from cbir.features.neural.device import prepare_inference, select_device
from cbir.features.neural.networks import get_joint_embedding, load_network
from cbir.features.neural.preprocessing import Preprocessing

MIN_HALF_PRECISION_COSINE = 0.9998  # to float32, on the test images

_TEST_IMAGE_SIDES = (2, 4, 8, 16, 32, 64, 128, 256)  # of the noise that is resized to each


@dataclass(frozen=True)
class VisionModel:
    """With `is_joint`, a descriptor is a two-tower model's own image embedding.

    Otherwise it is the last layer's class token, if there is one, followed by the mean of its
    other tokens, each L2-normalised. The class token discriminates objects, and the mean scenes.
    """

    checkpoint: Checkpoint
    side: int
    preprocessing: Preprocessing
    is_joint: bool = False
    is_int8: bool = False

    def select_device(self) -> str:
        return "cpu" if self.is_int8 else select_device()

    def compute_descriptors(self, resized_images: Pixels, padded_count: int = 0) -> Floats:
        """On a GPU, the batch is padded to `padded_count` images.

        Its kernels are chosen by shape, so a descriptor then does not depend on its batch.
        """
        with prepare_inference(self.checkpoint.model, thread_count=1):
            if self.select_device() == "cpu":
                # Batching gains little here, and one image on one thread is bitwise reproducible.
                descriptors = np.vstack([self.run_batch(image[None]) for image in resized_images])
            else:
                descriptors = self._run_on_gpu(resized_images, padded_count)
            if not np.isfinite(descriptors).all():
                raise ValueError("output contains NaN or infinity")
        return descriptors

    def run_batch(self, resized_images: Pixels, uses_half_precision: bool = False) -> Floats:
        import torch

        device = self.select_device()
        tower = "vision" if self.is_joint else None
        network = load_network(self.checkpoint, tower, self.is_int8, device)
        forward_options, has_class_token = _inspect_network(network)
        with torch.inference_mode():
            pixels = self.preprocessing.create_input_tensor(resized_images, network.device)
            with torch.autocast(network.device.type, torch.float16, uses_half_precision):
                output = network(pixel_values=pixels, **forward_options)
            if self.is_joint:
                return np.asarray(get_joint_embedding(output).cpu())
            return np.asarray(_pool_tokens(output.last_hidden_state, has_class_token).cpu())

    def _run_on_gpu(self, resized_images: Pixels, padded_count: int) -> Floats:
        image_count = len(resized_images)
        if image_count < padded_count:
            resized_images = resized_images.take(range(padded_count), 0, mode="wrap")
        uses_half_precision = is_half_precision_accurate(self)
        descriptors = self.run_batch(resized_images, uses_half_precision)[:image_count]
        for index in np.flatnonzero(~np.isfinite(descriptors).all(1)):  # float16 overflowed
            descriptors[index] = self.run_batch(resized_images[index][None])[0]
        return descriptors


@cache
def is_half_precision_accurate(model: VisionModel) -> bool:
    """Compare float16 with float32 on fixed images, so that every task decides alike."""
    rng, size = np.random.default_rng(0), (model.side, model.side)
    noise_images = (rng.integers(0, 256, (side, side, 3), np.uint8) for side in _TEST_IMAGE_SIDES)
    images = np.stack([np.asarray(Image.fromarray(image).resize(size)) for image in noise_images])
    expected, actual = model.run_batch(images), model.run_batch(images, uses_half_precision=True)
    cosines = (expected * actual).sum(1) / np.square(expected).sum(1)
    return bool((cosines >= MIN_HALF_PRECISION_COSINE).all())


def _pool_tokens(tokens: Any, has_class_token: bool) -> Any:
    import torch

    tokens = tokens.float()
    if tokens.ndim == 4:  # a convolutional network returns (batch, channel, row, column)
        tokens = tokens.flatten(2).transpose(1, 2)
    pooled = [tokens[:, 0], tokens[:, 1:].mean(1)] if has_class_token else [tokens.mean(1)]
    return torch.hstack([torch.nn.functional.normalize(vectors) for vectors in pooled])


@cache
def _inspect_network(network: Any) -> tuple[dict[str, bool], bool]:
    """Return the `forward` options that allow any input size, and whether it has a class token."""
    option = "interpolate_pos_encoding"
    has_option = option in inspect.signature(network.forward).parameters
    has_class_token = any(
        name.endswith(("cls_token", "class_embedding")) for name, _ in network.named_parameters()
    )
    return {option: True} if has_option else {}, has_class_token
