"""Create a feature extractor from a `--features` value or from a manifest's records."""

from typing import Any

from cbir.errors import CbirError, UsageError
from cbir.features.extractor import FeatureExtractor
from cbir.features.handcrafted.extractor import DESCRIPTOR_SPECS, PRESETS, HandcraftedExtractor
from cbir.features.neural.extractor import NeuralExtractor, resolve_neural_extractor

DEFAULT_FEATURES = "rich"


def resolve_extractor(features: str) -> FeatureExtractor:
    """Parse `features`: `hf:MODEL[@SIDE][:int8]`, or a list of presets and descriptors."""
    if features.startswith("hf:"):
        return resolve_neural_extractor(features)
    selected_names: set[str] = set()
    for name in (token.strip().lower() for token in features.split(",")):
        if name not in PRESETS and name not in DESCRIPTOR_SPECS:
            raise UsageError(
                f"unknown descriptor {name!r}: expected {' or '.join(PRESETS)},"
                f" any of {', '.join(DESCRIPTOR_SPECS)}, or hf:MODEL"
            )
        selected_names.update(PRESETS.get(name, [name]))
    return HandcraftedExtractor(tuple(name for name in DESCRIPTOR_SPECS if name in selected_names))


def restore_extractor(records: list[dict[str, Any]]) -> FeatureExtractor:
    """Invert `FeatureExtractor.to_records`.

    Raises `CbirError` unless this release computes each descriptor with the same version and
    settings.
    """
    extractor: FeatureExtractor
    if records[0].get("name") == "hf":
        extractor = NeuralExtractor.from_record(records[0])
        _check_records(records, extractor.to_records())
    else:
        _check_records(records, [spec.to_record() for spec in DESCRIPTOR_SPECS.values()])
        extractor = HandcraftedExtractor(tuple(record["name"] for record in records))
    return extractor


def _check_records(records: list[dict[str, Any]], supported_records: list[dict[str, Any]]) -> None:
    for record in records:
        if record not in supported_records:
            raise CbirError(
                f"the index was built with a {record.get('name')!r} descriptor (version"
                f" {record.get('version')}) that this release does not compute;"
                " rebuild it with `cbir index --rebuild`"
            )
