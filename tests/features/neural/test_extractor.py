import dataclasses
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cbir.errors import CbirError, UsageError
from cbir.features import resolve_extractor, restore_extractor
from cbir.features.neural import checkpoint, networks
from cbir.features.neural.preprocessing import Preprocessing
from tests.data import require_dataset

torch = pytest.importorskip("torch", reason="needs the extra `neural`")
transformers = pytest.importorskip("transformers", reason="needs the extra `neural`")

MODEL = "facebook/dinov2-small"
NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
LAYER_CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VIT_CONFIG = LAYER_CONFIG | {"intermediate_size": 8, "image_size": 32, "patch_size": 16}
MODEL_FACTORIES = {
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VIT_CONFIG)),
    "clip": lambda: transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VIT_CONFIG)),
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(hidden_sizes=[8], depths=[1])
    ),
    "mae": lambda: transformers.ViTMAEModel(
        transformers.ViTMAEConfig(**VIT_CONFIG | {"patch_size": 4})
    ),
    "text": lambda: transformers.BertModel(transformers.BertConfig(**LAYER_CONFIG)),
}


def save_model(model_directory, architecture="vit", **config):
    """Save a tiny model with random weights, and return its `--features` value."""
    MODEL_FACTORIES[architecture]().save_pretrained(model_directory)
    processor_config = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (model_directory / "preprocessor_config.json").write_text(json.dumps(processor_config))
    settings = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(settings | config))
    return f"hf:{model_directory}@64"


@pytest.fixture(scope="module")
def images():
    """Two consecutive images of each WANG class."""
    class_directories = sorted(path for path in require_dataset("wang").iterdir() if path.is_dir())
    paths = [path for directory in class_directories for path in sorted(directory.iterdir())[:2]]
    return [np.asarray(Image.open(path).convert("RGB")) for path in paths]


def test_pretrained_model_finds_neighbour_of_same_class(images):
    descriptors = resolve_extractor(f"hf:{MODEL}@112").describe_images(images)
    nearest_indices = np.argsort(-descriptors @ descriptors.T)[:, 1]
    assert np.mean(nearest_indices == np.arange(len(images)) ^ 1) >= 0.8  # chance is 0.05


def test_descriptor_matches_transformers_reference(images):
    extractor = resolve_extractor(f"hf:{MODEL}")
    resize_options = {"size": {"height": 224, "width": 224}, "do_center_crop": False}
    processor = transformers.BitImageProcessorPil.from_pretrained(MODEL, **resize_options)
    with torch.inference_mode():
        output = transformers.AutoModel.from_pretrained(MODEL)(
            **processor(images[0], return_tensors="pt")
        )
    pooled = [output.pooler_output[0], output.last_hidden_state[0, 1:].mean(0)]
    expected = np.concatenate([vector / vector.norm() for vector in pooled])
    np.testing.assert_allclose(extractor.describe_images(images[:1])[0], expected, atol=1e-4)
    assert (extractor.name, extractor.dimension_count) == (f"hf:{MODEL}", 768)
    assert len(extractor.to_records()[0]["settings"]["revision"]) == 40


def test_descriptor_is_independent_of_batch():
    extractor = resolve_extractor(f"hf:{MODEL}@112")
    images = [NOISE_IMAGE, NOISE_IMAGE[:1, :1], np.zeros((3, 10_000, 3), np.uint8)]
    descriptors = extractor.describe_images(images)
    assert descriptors.dtype == np.float32
    expected = [extractor.describe_images([image])[0] for image in images[::-1]]
    np.testing.assert_array_equal(descriptors[::-1], expected)
    assert extractor.describe_images([]).shape == (0, 768)


@pytest.mark.parametrize(("architecture", "dimension"), [("vit", 16), ("clip", 16), ("resnet", 8)])
def test_local_model_round_trips_through_records(tmp_path, architecture, dimension):
    features = save_model(tmp_path, architecture)
    extractor = resolve_extractor(features)
    descriptors = extractor.describe_images([NOISE_IMAGE])
    networks.load_network.cache_clear()
    restored_extractor = restore_extractor(json.loads(json.dumps(extractor.to_records())))
    assert restored_extractor == extractor == pickle.loads(pickle.dumps(extractor))
    assert (restored_extractor.name, restored_extractor.dimension_count) == (features, dimension)
    np.testing.assert_array_equal(restored_extractor.describe_images([NOISE_IMAGE]), descriptors)


def test_changed_weights_or_version_are_rejected(tmp_path):
    records = resolve_extractor(save_model(tmp_path)).to_records()
    networks.load_network.cache_clear()
    save_model(tmp_path)
    with pytest.raises(CbirError, match="not the model that the index was built with"):
        restore_extractor(records).describe_images([NOISE_IMAGE])
    with pytest.raises(CbirError, match="version 0"):
        restore_extractor([records[0] | {"version": 0}])


def save_model_with_processor(directory, processor_type, **options):
    features = save_model(directory)
    settings = {"image_processor_type": processor_type, **options}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return features


def encode_with_transformers(directory, processor):
    resize_options = {"size": {"height": 64, "width": 64}, "do_center_crop": False}
    inputs = processor(Image.fromarray(NOISE_IMAGE), return_tensors="pt", **resize_options)
    with torch.inference_mode():
        network = transformers.AutoModel.from_pretrained(directory)
        tokens = network(**inputs, interpolate_pos_encoding=True).last_hidden_state[0]
    return np.concatenate([vector / vector.norm() for vector in (tokens[0], tokens[1:].mean(0))])


def make_version_1_records(directory):
    settings = dataclasses.asdict(checkpoint.resolve_checkpoint(str(directory)))
    settings |= {"side": 64, "mean": [0.5] * 3, "std": [0.5] * 3}
    return [{"name": "hf", "settings": settings, "version": 1, "size": 16}]


@pytest.mark.parametrize(
    ("processor_type", "options"),
    [
        ("ViT", {"resample": 0, "image_mean": 0.4, "image_std": 0.2}),
        ("ViT", {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 56]}),
        ("ViT", {"rescale_factor": 1 / 127.5, "do_normalize": False}),
        ("CLIP", {}),
        ("MobileViT", {}),  # BGR by default, with no normalisation
        ("MobileViT", {"do_flip_channel_order": False}),
        ("EfficientNet", {"rescale_factor": 1 / 127.5, "rescale_offset": True}),
    ],
    ids=str,
)
def test_processor_options_are_applied(tmp_path, processor_type, options):
    features = save_model_with_processor(tmp_path, f"{processor_type}ImageProcessor", **options)
    extractor = restore_extractor(json.loads(json.dumps(resolve_extractor(features).to_records())))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    expected = encode_with_transformers(tmp_path, processor)
    np.testing.assert_allclose(extractor.describe_images([NOISE_IMAGE])[0], expected, atol=1e-4)


def test_torchvision_processor_falls_back_to_settings(tmp_path):
    transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**VIT_CONFIG)).save_pretrained(
        tmp_path
    )
    settings = {"image_processor_type": "DINOv3ViTImageProcessorFast", "resample": 2}
    settings |= {"do_rescale": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    expected = Preprocessing((0.4, 0.5, 0.6), (0.2,) * 3, resample=2)
    assert resolve_extractor(f"hf:{tmp_path}@64").model.preprocessing == expected


@pytest.mark.parametrize(
    ("processor_type", "options", "message"),
    [
        ("SuperPoint", {"do_grayscale": True}, "unsupported pixel transform"),
        ("ViT", {"do_flip_channel_order": True}, "sets do_flip_channel_order"),
    ],
)
def test_unsupported_processor_option_is_rejected(tmp_path, processor_type, options, message):
    with pytest.raises(CbirError, match=message):
        resolve_extractor(
            save_model_with_processor(tmp_path, f"{processor_type}ImageProcessor", **options)
        )


def test_version_1_index_keeps_its_preprocessing(tmp_path):
    save_model(tmp_path / "rgb")
    restore_extractor(make_version_1_records(tmp_path / "rgb")).check_raw_queries()

    save_model_with_processor(tmp_path, "MobileViTImageProcessor")
    records = make_version_1_records(tmp_path)
    extractor = restore_extractor(records)
    expected = encode_with_transformers(tmp_path, transformers.ViTImageProcessorPil(resample=3))
    np.testing.assert_allclose(extractor.describe_images([NOISE_IMAGE])[0], expected, atol=1e-5)
    assert extractor.to_records() == records
    with pytest.raises(CbirError, match=r"`cbir\.describe` applies"):
        extractor.check_raw_queries()


def test_nondeterministic_model_is_rejected(tmp_path):
    features = save_model(tmp_path, "mae").replace("@64", "@32")
    with pytest.raises(CbirError, match="is not deterministic"):
        resolve_extractor(features)
    with pytest.raises(CbirError, match="is not deterministic"):
        restore_extractor(make_version_1_records(tmp_path)).describe_images([NOISE_IMAGE])


def test_pickled_weights_are_rejected(tmp_path):
    features = save_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(MODEL_FACTORIES["vit"]().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(CbirError, match=r"No such file.*model\.safetensors"):
        resolve_extractor(features)


def test_remote_code_is_not_executed(tmp_path):
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    features = save_model(tmp_path, model_type="custom", auto_map=auto_map)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with pytest.raises(CbirError, match="custom code"):
        resolve_extractor(features)
    assert not (tmp_path / "executed").exists()


def test_attention_implementation_in_config_is_ignored(tmp_path):
    extractor = resolve_extractor(save_model(tmp_path, attn_implementation="flash_attention_2"))
    network = networks.load_network(extractor.model.checkpoint, None, False, "cpu")
    assert network.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("architecture", "config"), [("text", {}), ("vit", {"num_hidden_layers": 2})]
)
def test_unusable_model_raises_one_line_error(tmp_path, architecture, config):
    with pytest.raises(CbirError, match=r"\Acannot use the model.*\Z"):
        resolve_extractor(save_model(tmp_path, architecture, **config))


@pytest.mark.parametrize(
    "features", ["hf:", f"hf:{MODEL}@0", f"hf:{MODEL}@5000", f"hf:{MODEL}:int4"]
)
def test_invalid_features_value_is_rejected(features):
    with pytest.raises(UsageError, match="hf:MODEL@SIDE"):
        resolve_extractor(features)


def test_missing_torch_error_names_the_extra():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        f"from cbir.features import resolve_extractor; resolve_extractor('hf:{MODEL}')"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[neural]'" in process.stderr.splitlines()[-1]
