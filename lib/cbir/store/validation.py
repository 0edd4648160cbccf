"""Check a manifest's JSON: its checksum, which format 1 lacks, and each value against the rest."""

import re
from datetime import datetime
from typing import Any

import pyarrow as pa

from cbir.store import layout
from cbir.store.checksums import compute_manifest_checksum

# A dict is an object with these keys, a list is an array of its one element, and a tuple holds
# alternative types.
_MANIFEST_SCHEMA = {
    **dict.fromkeys(("format", "snapshot", "images", "skipped", "clusters", "dimensions"), int),
    **dict.fromkeys(("trained_on", "churn"), int),
    **dict.fromkeys(("action", "source", "model", "created"), str),
    "parent": (int, type(None)),
    "settings": {
        "features": (str, type(None)),
        "descriptors": [{"name": str, "settings": dict, "version": int, "size": int}],
        "decoder": (int, type(None)),
        "clusters": (int, type(None)),
        "metadata": (str, type(None)),
        "keep_days": (float, int),
    },
    "columns": [[str]],
    "probes": {"20": int, "100": int},
    "changes": dict.fromkeys(("added", "changed", "removed", "unchanged"), int),
}
_FORMAT_1_SCHEMA = _MANIFEST_SCHEMA | {"files": str}
_FORMAT_2_SCHEMA = _MANIFEST_SCHEMA | {
    **dict.fromkeys(("covariance", "file_list", "checksum"), str),
    **dict.fromkeys(("file_checksums", "extensions"), dict),
}
_ACTION_PATTERN = re.compile(r"build|update|retrain|rollback to \d+")
_MAX_KEEP_DAYS = 36_500


def validate_manifest(fields: Any, number: int) -> None:
    """Raise `ValueError` unless `fields` is a consistent manifest of snapshot `number`."""
    _check_types(fields, {"format": int}, "manifest", allows_unknown_keys=True)
    if fields["format"] == 1:
        _check_types(fields, _FORMAT_1_SCHEMA, "manifest", allows_unknown_keys=False)
        list_key = "files"
    else:
        _check_types(fields, _FORMAT_2_SCHEMA, "manifest", allows_unknown_keys=True)
        _check_checksums(fields)
        list_key = "file_list"
    settings, changes = fields["settings"], fields["changes"]
    is_rollback = fields["action"].startswith("rollback")
    counted_image_count = changes["added"] + changes["changed"] + changes["unchanged"]
    is_valid_by_key = {
        "format": fields["format"] >= 1,
        "snapshot": fields["snapshot"] == number,
        "parent": fields["parent"] == (number - 1 or None),
        "action": _ACTION_PATTERN.fullmatch(fields["action"]),
        "created": datetime.fromisoformat(fields["created"]).tzinfo,
        list_key: fields[list_key].startswith("lists/")
        and layout.parse_snapshot_number(fields[list_key]) == number,
        "model": fields["model"].startswith("models/")
        and 0 < (layout.parse_snapshot_number(fields["model"]) or 0) <= number,
        "images": counted_image_count == (0 if is_rollback else fields["images"]),
        "probes": all(1 <= count <= fields["clusters"] for count in fields["probes"].values()),
        "columns": all(pa.type_for_alias(alias) for _, alias in fields["columns"]),
    }
    for key, is_valid in is_valid_by_key.items():
        if not is_valid:
            raise ValueError(f"`{key}` is {fields[key]!r}, which contradicts its other values")
    if not 0 <= settings["keep_days"] <= _MAX_KEEP_DAYS:
        raise ValueError(f"`keep_days` is {settings['keep_days']}, expected 0 to {_MAX_KEEP_DAYS}")
    if bool(settings["features"]) != bool(settings["descriptors"]):
        raise ValueError("`features` contradicts `descriptors`")


def _check_checksums(fields: dict[str, Any]) -> None:
    if fields["checksum"] != compute_manifest_checksum(fields):
        raise ValueError("it fails its checksum")
    keypoint_keys = ["keypoint_model"] if fields["settings"].get("keypoints") else []
    for key in ("file_list", "model", "covariance", *keypoint_keys):
        if not fields["file_checksums"].get(fields.get(key)):
            raise ValueError(f"`file_checksums` lacks `{key}`, {fields.get(key)}")


def _check_types(value: Any, expected: Any, key: str, allows_unknown_keys: bool) -> None:
    expected_type: Any = type(expected) if isinstance(expected, dict | list) else expected
    if not isinstance(value, expected_type):
        raise ValueError(f"`{key}` has the wrong type, {type(value).__name__}")
    if isinstance(expected, list):
        for element in value:
            _check_types(element, expected[0], key, allows_unknown_keys)
    elif isinstance(expected, dict):
        unknown_keys = set() if allows_unknown_keys else value.keys() - expected.keys()
        if different_keys := unknown_keys | (expected.keys() - value.keys()):
            raise ValueError(f"`{key}` has missing or unknown keys: {sorted(different_keys)}")
        for child_key, child_type in expected.items():
            _check_types(value[child_key], child_type, child_key, allows_unknown_keys)
