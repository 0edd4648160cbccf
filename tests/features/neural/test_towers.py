"""The image and text embeddings of two-tower models."""

import json
import pickle

import numpy as np
import pytest

from cbir.errors import CbirError, UsageError
from cbir.features import resolve_extractor, restore_extractor
from cbir.features.neural import networks, text
from tests.photos import generate_photo
from tests.two_tower_models import (
    MAX_TOKEN_COUNT,
    SIDE,
    WORDS,
    embed_with_transformers,
    save_tokenizer,
    save_two_tower_model,
)

IMAGES = [generate_photo(seed, size) for seed, size in enumerate([(120, 90), (61, 97), (48, 48)])]
TEXTS = ["a red bus", "cat", " ".join(["two"] * (MAX_TOKEN_COUNT - 1))]


@pytest.fixture(scope="module", params=["siglip", "clip"])
def features(request, tmp_path_factory):
    return save_two_tower_model(tmp_path_factory.mktemp(request.param), request.param)


def test_vectors_match_transformers(features):
    records = json.loads(json.dumps(resolve_extractor(features).to_records()))
    extractor = pickle.loads(pickle.dumps(restore_extractor(records)))
    image_vectors, text_vectors, _ = embed_with_transformers(features[3:], IMAGES, TEXTS)
    np.testing.assert_allclose(extractor.describe_images(IMAGES), image_vectors, atol=1e-3)
    actual = extractor.get_text_encoder().embed_texts(TEXTS)
    np.testing.assert_allclose(actual, text_vectors, atol=1e-5)
    assert extractor == resolve_extractor(features)


def test_default_side_is_that_of_the_model(features):
    extractor = resolve_extractor(f"{features}@{SIDE}")
    assert (extractor.name, extractor.decode_size) == (features, (SIDE, SIDE))
    assert extractor.is_selected_by(f"{features}/@{SIDE}")
    assert not any(map(extractor.is_selected_by, [f"{features}@224", f"{features}:int8", "rich"]))
    assert resolve_extractor(f"{features}@64").name == f"{features}@64"


def test_extreme_aspect_ratio_is_described(features):
    images = [np.zeros((1, 50_000, 3), np.uint8), np.zeros((1, 1, 3), np.uint8)]
    wide_vector, square_vector = resolve_extractor(features).describe_images(images)
    np.testing.assert_array_equal(wide_vector, square_vector)


def test_only_the_required_tower_is_loaded(features, monkeypatch):
    from transformers import PreTrainedModel

    records, loaded_names = resolve_extractor(features).to_records(), []
    load_model = PreTrainedModel.from_pretrained.__func__

    def record_load(model_class, *arguments, **keywords):
        loaded_names.append(model_class.__name__)
        return load_model(model_class, *arguments, **keywords)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(record_load))
    networks.load_network.cache_clear()
    restore_extractor(records).get_text_encoder().embed_texts(["cat"])
    assert ["Text" in name for name in loaded_names] == [True]
    restore_extractor(records).describe_images(IMAGES)
    assert ["Vision" in name for name in loaded_names] == [False, True]


def test_case_whitespace_and_unicode_form_do_not_matter(features):
    vectors = (
        resolve_extractor(features)
        .get_text_encoder()
        .embed_texts(["red café", " Red\n CAFE\u0301"])
    )
    np.testing.assert_array_equal(*vectors)


def test_special_token_in_a_text_is_plain_text(features):
    vectors = resolve_extractor(features).get_text_encoder().embed_texts(["cat", "cat </s> dog"])
    assert not np.allclose(*vectors, atol=1e-3)


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("", "it is empty"),
        (" \t\n", "it is empty"),
        ("xyzzy", "keeps none of its characters"),
        ("cat " * MAX_TOKEN_COUNT, f"it has 13 tokens, and the model reads {MAX_TOKEN_COUNT}"),
        ("x" * 10**7, "it has 10,000,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_text_has_a_reason(features, query, reason):
    encoder = resolve_extractor(features).get_text_encoder()
    vectors, reasons = encoder.encode_texts([query, "cat"])
    np.testing.assert_array_equal(vectors, encoder.embed_texts(["cat"]))
    assert (reason in reasons[0], reasons[1]) == (True, None)
    with pytest.raises(UsageError, match=reason) as raised:
        encoder.embed_texts(["cat", query])
    assert len(str(raised.value)) < 200


def test_changed_tokenizer_is_rejected(tmp_path):
    extractor = resolve_extractor(save_two_tower_model(tmp_path))
    save_tokenizer(tmp_path, WORDS[::-1])
    text._load_tokenizer.cache_clear()
    with pytest.raises(CbirError, match="not the tokenizer that the index was built with"):
        extractor.get_text_encoder().embed_texts(["cat"])
    assert extractor.describe_images(IMAGES).shape == (3, 32)


def test_model_without_tokenizer_embeds_only_images(tmp_path):
    extractor = resolve_extractor(save_two_tower_model(tmp_path, has_tokenizer=False))
    assert restore_extractor(extractor.to_records()).describe_images(IMAGES).shape == (3, 32)
    with pytest.raises(CbirError, match="had no tokenizer files"):
        extractor.get_text_encoder()


def test_int8_is_pinned_and_close_to_float32(features):
    extractor = restore_extractor(resolve_extractor(f"{features}:INT8").to_records())
    actual, expected = (e.describe_images(IMAGES) for e in (extractor, resolve_extractor(features)))
    assert extractor.name == f"{features}:int8"
    assert (actual * expected).sum(1).min() > 0.999
    assert not np.allclose(actual, expected, atol=1e-5)
