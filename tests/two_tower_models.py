"""Tiny SigLIP and CLIP models with random weights, and their vectors from plain transformers."""

import numpy as np
import pytest
from PIL import Image

SIDE = 48
MAX_TOKEN_COUNT = 12
WORDS = ["a", "photo", "of", "red", "blue", "bus", "cat", "dog", "two", "sea", "café", ",", "."]


def import_libraries():
    reason = "needs the extra `neural`"
    return [pytest.importorskip(name, reason=reason) for name in ("torch", "transformers")]


def save_two_tower_model(model_directory, architecture="siglip", has_tokenizer=True):
    """Return the model's `--features` value."""
    torch, transformers = import_libraries()
    torch.manual_seed(0)
    layers = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    layers |= {"num_attention_heads": 2}
    text_config = layers | {"vocab_size": len(WORDS) + 2, "eos_token_id": 1, "bos_token_id": 0}
    text_config |= {"max_position_embeddings": MAX_TOKEN_COUNT}
    towers = {"text_config": text_config}
    towers["vision_config"] = layers | {"image_size": SIDE, "patch_size": 16}
    square = {"height": SIDE, "width": SIDE}
    if architecture == "siglip":
        model = transformers.SiglipModel(transformers.SiglipConfig(**towers))
        processor = transformers.SiglipImageProcessorPil(size=square)
    else:
        model = transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=24))
        processor = transformers.CLIPImageProcessorPil(
            size={"shortest_edge": SIDE}, crop_size=square
        )
    model.logit_scale.data.fill_(3)
    model.save_pretrained(model_directory)
    processor.save_pretrained(model_directory)
    if has_tokenizer:
        save_tokenizer(model_directory, WORDS)
    return f"hf:{model_directory}"


def save_tokenizer(model_directory, words):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["<unk>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    special_tokens = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, do_lower_case=True, **special_tokens
    ).save_pretrained(model_directory)


def embed_with_transformers(model_name, images, texts):
    """Return the unit vectors of `images` and of `texts`, and the logits of each pair."""
    torch, transformers = import_libraries()
    model = transformers.AutoModel.from_pretrained(model_name)
    processor = transformers.AutoImageProcessor.from_pretrained(model_name, backend="pil")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    length = model.config.text_config.max_position_embeddings
    tokens = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")
    images = [each if isinstance(each, np.ndarray) else Image.open(each) for each in images]
    with torch.inference_mode():
        output = model(input_ids=tokens.input_ids, **processor(images, return_tensors="pt"))
    return output.image_embeds.numpy(), output.text_embeds.numpy(), output.logits_per_image.numpy()
