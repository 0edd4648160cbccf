"""Select the device that runs a network, and configure torch for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from cbir.errors import CbirError
from cbir.features.neural.checkpoint import require_neural_extra, translate_model_errors
from cbir.shared_context import SharedContext

_gpu_device = "cuda"


def use_gpu(address: str) -> None:
    """Select the GPU with the Spark resource `address` instead of the default CUDA device."""
    global _gpu_device
    _gpu_device = f"cuda:{address}"


def select_device() -> str:
    require_neural_extra()
    import torch

    return _gpu_device if torch.cuda.is_available() else "cpu"


@contextmanager
def _configure_torch() -> Iterator[int]:
    """Yield torch's thread count. cuDNN's convolutions use full float32, not their default TF32."""
    import torch

    convolution = torch.backends.cudnn.conv
    precision, convolution.fp32_precision = convolution.fp32_precision, "ieee"
    try:
        yield torch.get_num_threads()
    finally:
        convolution.fp32_precision = precision


_torch_settings = SharedContext(_configure_torch)


@contextmanager
def prepare_inference(model: str, thread_count: int | None = None) -> Iterator[None]:
    """Run a network of `model` in the block, on `thread_count` threads or else torch's default."""
    with translate_model_errors(model), _torch_settings as default_thread_count:
        import torch

        # A thread starts with the count that any thread set last, and this call applies that.
        if torch.get_num_threads() != (thread_count := thread_count or default_thread_count):
            torch.set_num_threads(thread_count)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise CbirError(
                f"the GPU has too little free memory for {model}; free some, or set "
                "CUDA_VISIBLE_DEVICES= to use the CPU"
            ) from error
        finally:
            if thread_count != default_thread_count:
                torch.set_num_threads(default_thread_count)
