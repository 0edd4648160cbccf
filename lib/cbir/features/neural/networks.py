"""Load a model's networks, without executing code from its repository."""

from functools import cache
from typing import Any, Literal

from cbir.features.neural.checkpoint import Checkpoint, suppress_library_logging

type Tower = Literal["vision", "text"]

# The two-tower architectures by `model_type`, with the class that loads one tower alone.
_TOWER_CLASS_NAMES = {
    "siglip": {"vision": "SiglipVisionModel", "text": "SiglipTextModel"},
    "clip": {"vision": "CLIPVisionModelWithProjection", "text": "CLIPTextModelWithProjection"},
}


@cache
def has_two_towers(checkpoint: Checkpoint) -> bool:
    return checkpoint.read_settings("config.json").get("model_type") in _TOWER_CLASS_NAMES


@cache
def load_config(checkpoint: Checkpoint) -> Any:
    from transformers import AutoConfig

    with suppress_library_logging():
        return AutoConfig.from_pretrained(checkpoint.verify_model(), trust_remote_code=False)


@cache
def load_network(checkpoint: Checkpoint, tower: Tower | None, is_int8: bool, device: str) -> Any:
    """Verify `checkpoint` and load a network on `device`, once per process.

    That is one `tower` with its pooling and projection, or if that is None, any vision network.
    """
    import torch
    import transformers

    from cbir.features.neural import layers

    model_directory, config = checkpoint.verify_model(), load_config(checkpoint)
    with suppress_library_logging():
        model_class = transformers.AutoModel
        if tower:
            model_class = getattr(transformers, _TOWER_CLASS_NAMES[config.model_type][tower])
            config = _get_tower_config(config, tower)
        network, loading_info = model_class.from_pretrained(
            model_directory,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation=None,  # otherwise config.json could name a kernel to download
            dtype=torch.float32,
            output_loading_info=True,
        )
    # Missing weights are initialised randomly. Classifiers have no pooler, which is unused.
    if missing_keys := [key for key in loading_info["missing_keys"] if "pooler" not in key]:
        raise ValueError(f"missing weight {min(missing_keys)}")
    if not tower:
        network = getattr(network, "vision_model", network)
    if is_int8:
        layers.replace_linear_layers(network, layers.Int8Linear)
    elif tower and device == "cpu" and layers.HAS_ONEDNN:
        layers.replace_linear_layers(network, layers.OneDnnLinear)
    return network.eval().to(device)


def get_joint_embedding(output: Any) -> Any:
    """Return the unit vectors in the `output` of a tower. Only CLIP's towers have a projection."""
    import torch

    name = next(name for name in ("image_embeds", "text_embeds", "pooler_output") if name in output)
    return torch.nn.functional.normalize(output[name].float())


def _get_tower_config(config: Any, tower: Tower) -> Any:
    tower_config = getattr(config, f"{tower}_config")
    if config.model_type == "clip":  # the tower's own value is often a stale default
        tower_config.projection_dim = config.projection_dim
    return tower_config
