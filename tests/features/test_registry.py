import json
import pickle

import pytest

from cbir.errors import CbirError, UsageError
from cbir.features import DEFAULT_FEATURES, resolve_extractor, restore_extractor

# (name, size, settings) as in the manifests that cbir 0.1.0 wrote, all with version 1.
STORED_DESCRIPTORS = [
    ("hsv", 32, {"hues": 8, "saturations": 2, "values": 2}),
    ("correlogram", 64, {"distances": [1, 3, 5, 7]}),
    ("moments", 6, {}),
    ("gabor", 48, {}),
    ("wavelet", 20, {"levels": 3}),
    ("colour", 144, {"hues": 12, "saturations": 4, "values": 3}),
    ("edges", 100, {}),
    ("lbp", 256, {"margin": 4}),
    ("gradients", 128, {"orientations": 8, "distance": 3}),
    ("gist", 192, {"cells": 4}),
    ("covariance", 231, {}),
]


def test_classic_preset_has_the_170_dimensions_of_the_paper():
    extractor = resolve_extractor("classic")
    names = [spec.name for spec in extractor.descriptor_specs]
    assert names == ["hsv", "correlogram", "moments", "gabor", "wavelet"]
    assert extractor.dimension_count == 170


@pytest.mark.parametrize(
    ("features", "canonical_name"),
    [
        (DEFAULT_FEATURES, "rich"),
        (" Rich , lbp", "rich"),
        ("wavelet,GABOR,moments,correlogram,hsv", "classic"),
        ("lbp, hsv,lbp", "hsv,lbp"),
    ],
)
def test_equivalent_features_resolve_to_canonical_name(features, canonical_name):
    assert resolve_extractor(features).name == canonical_name
    assert resolve_extractor(features) == resolve_extractor(canonical_name)


@pytest.mark.parametrize("features", ["sift", "", "hsv,"])
def test_unknown_descriptor_error_lists_valid_names(features):
    with pytest.raises(UsageError, match=r"rich or classic.*hsv, correlogram"):
        resolve_extractor(features)


def test_records_match_stored_format():
    assert resolve_extractor("rich,colour").to_records() == [
        {"name": name, "settings": settings, "version": 1, "size": size}
        for name, size, settings in STORED_DESCRIPTORS
    ]


def test_extractor_round_trips_through_json_and_pickle():
    extractor = resolve_extractor("rich,colour")
    assert restore_extractor(json.loads(json.dumps(extractor.to_records()))) == extractor
    assert pickle.loads(pickle.dumps(extractor)) == extractor


@pytest.mark.parametrize("overrides", [{"version": 0}, {"name": "sift"}, {"settings": {"hues": 9}}])
def test_unsupported_record_is_rejected(overrides):
    first_record, *other_records = resolve_extractor("classic").to_records()
    with pytest.raises(CbirError, match="cbir index --rebuild"):
        restore_extractor([first_record | overrides, *other_records])
