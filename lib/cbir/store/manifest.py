"""A manifest describes one snapshot. Creating it is the commit."""

import json
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from cbir.errors import CbirError, ConflictError, UnsupportedFormatError, UsageError
from cbir.features.extractor import JOINT_SETTING
from cbir.filesystem import Directory
from cbir.filesystem.directory import FileInfo
from cbir.store import layout
from cbir.store.checksums import compute_manifest_checksum
from cbir.store.read_errors import read_bytes, translate_parse_errors
from cbir.store.validation import validate_manifest

FORMAT = 2
DEFAULT_KEEP_DAYS = 7.0
KEYPOINTS_EXTENSION = "keypoints"
CONTAINERS_EXTENSION = "containers"
EXCLUDE_EXTENSION = "exclude"
JOINT_EXTENSION = "joint"

_KNOWN_EXTENSIONS = (KEYPOINTS_EXTENSION, CONTAINERS_EXTENSION, EXCLUDE_EXTENSION, JOINT_EXTENSION)


@dataclass(frozen=True)
class ChangeCounts:
    """The number of image paths that a run added, changed, removed and left unchanged."""

    added: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0

    def to_dict(self) -> dict[str, int]:
        return {
            "added": self.added,
            "changed": self.changed,
            "removed": self.removed,
            "unchanged": self.unchanged,
        }

    @classmethod
    def from_dict(cls, values: dict[str, int]) -> ChangeCounts:
        return cls(values["added"], values["changed"], values["removed"], values["unchanged"])


@dataclass(frozen=True)
class IndexSettings:
    """The stored settings, which a later run inherits unless it overrides them."""

    features: str | None  # None in an index of the user's own vectors
    descriptors: list[dict[str, Any]]
    decoder_version: int | None
    cluster_count: int | None  # None for √N
    metadata: str | None
    keep_days: float
    keypoints_version: int | None = None  # None in an index without keypoints
    reads_containers: bool = False
    excluded_globs: tuple[str, ...] = ()

    @property
    def is_joint(self) -> bool:
        """Whether the vectors are a two-tower model's own image embeddings."""
        return any(JOINT_SETTING in descriptor["settings"] for descriptor in self.descriptors)

    @property
    def has_fitted_embedding(self) -> bool:
        """Whether the vectors are projections of descriptors, and not stored as they come."""
        return bool(self.descriptors) and not self.is_joint

    def to_dict(self) -> dict[str, Any]:
        optional_values = {
            "keypoints": self.keypoints_version,
            "containers": self.reads_containers,
            "exclude": list(self.excluded_globs),
        }
        return {
            "features": self.features,
            "descriptors": self.descriptors,
            "decoder": self.decoder_version,
            "clusters": self.cluster_count,
            "metadata": self.metadata,
            "keep_days": self.keep_days,
        } | {key: value for key, value in optional_values.items() if value}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> IndexSettings:
        return cls(
            features=values["features"],
            descriptors=values["descriptors"],
            decoder_version=values["decoder"],
            cluster_count=values["clusters"],
            metadata=values["metadata"],
            keep_days=values["keep_days"],
            keypoints_version=values.get("keypoints"),
            reads_containers=values.get("containers", False),
            excluded_globs=tuple(values.get("exclude", ())),
        )


@dataclass(frozen=True)
class Manifest:
    snapshot_number: int
    action: str
    source: str
    settings: IndexSettings
    metadata_columns: list[list[str]]  # the name and Arrow type of each of the user's columns
    model_file_name: str
    covariance_file_name: str  # in format 1, the model's
    file_list_name: str
    checksums: dict[str, str]  # of the file list and the models, by name; empty in format 1
    image_count: int
    skipped_count: int
    cluster_count: int
    dimension_count: int
    probe_counts: dict[str, int]  # k → the mean probe count at the default recall
    probe_margins: dict[str, dict[str, list[float]]]  # metric → k → margins; empty in format 1
    trained_image_count: int
    churn_count: int  # images added or removed since the last training
    changes: ChangeCounts
    created_at: str = field(default_factory=lambda: format_current_time())
    format_version: int = FORMAT
    # Additions to the format, each with `read` or `write`: what a release must know it for.
    extensions: dict[str, str] = field(default_factory=dict)
    keypoint_model_file_name: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that is stored. Its keys are part of the format."""
        fields = {
            "format": self.format_version,
            "parent": self.snapshot_number - 1 or None,
            "snapshot": self.snapshot_number,
            "action": self.action,
            "source": self.source,
            "settings": self.settings.to_dict(),
            "columns": self.metadata_columns,
            "model": self.model_file_name,
            "images": self.image_count,
            "skipped": self.skipped_count,
            "clusters": self.cluster_count,
            "dimensions": self.dimension_count,
            "probes": self.probe_counts,
            "trained_on": self.trained_image_count,
            "churn": self.churn_count,
            "changes": self.changes.to_dict(),
            "created": self.created_at,
        }
        if self.format_version == 1:  # after a rollback to such a snapshot
            return fields | {"files": self.file_list_name}
        # With no `files` key, a reader of format 1 fails instead of returning deleted rows.
        fields |= {
            "covariance": self.covariance_file_name,
            "file_list": self.file_list_name,
            "margins": self.probe_margins,
            "file_checksums": self.checksums,
            "extensions": self.extensions,
        }
        if self.keypoint_model_file_name:
            fields["keypoint_model"] = self.keypoint_model_file_name
        return fields | {"checksum": compute_manifest_checksum(fields)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Manifest:
        is_format_1 = values["format"] == 1
        return cls(
            snapshot_number=values["snapshot"],
            action=values["action"],
            source=values["source"],
            settings=IndexSettings.from_dict(values["settings"]),
            metadata_columns=values["columns"],
            model_file_name=values["model"],
            covariance_file_name=values["model" if is_format_1 else "covariance"],
            file_list_name=values["files" if is_format_1 else "file_list"],
            checksums=values.get("file_checksums", {}),
            image_count=values["images"],
            skipped_count=values["skipped"],
            cluster_count=values["clusters"],
            dimension_count=values["dimensions"],
            probe_counts=values["probes"],
            probe_margins=values.get("margins", {}),
            trained_image_count=values["trained_on"],
            churn_count=values["churn"],
            changes=ChangeCounts.from_dict(values["changes"]),
            created_at=values["created"],
            format_version=values["format"],
            extensions=values.get("extensions", {}),
            keypoint_model_file_name=values.get("keypoint_model"),
        )

    def attach_file_list(self, name: str, checksum: str) -> Manifest:
        """Return this manifest with the file list `name` in place of its own."""
        checksums = {
            key: value for key, value in self.checksums.items() if key != self.file_list_name
        }
        checksums |= {name: checksum} if self.format_version > 1 else {}
        return replace(self, file_list_name=name, checksums=checksums)


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def create_conflict_error(directory: Directory, number: int) -> ConflictError:
    return ConflictError(
        f"another run committed snapshot {number} of {directory.location} first, so this one "
        "changed nothing; run it again"
    )


def commit_manifest(directory: Directory, manifest: Manifest) -> None:
    text = json.dumps(manifest.to_dict(), indent=1)
    try:
        directory.create(layout.get_manifest_name(manifest.snapshot_number), text.encode())
    except FileExistsError:
        raise create_conflict_error(directory, manifest.snapshot_number) from None


def expire_snapshot(directory: Directory, number: int) -> None:
    """Truncate the manifest. Deleting it would let a slow writer commit `number` again."""
    directory.write(layout.get_manifest_name(number), b"")


def list_manifest_files(directory: Directory) -> dict[int, FileInfo]:
    """Return the manifest file of each unexpired snapshot, oldest first."""
    try:
        files = {
            layout.parse_manifest_number(file.name): file
            for file in directory.list(layout.MANIFEST_DIRECTORY)
        }
    except NotADirectoryError:
        return {}
    numbers = sorted(number for number in files if number)
    # The newest snapshot never expires, so an empty file there is damage.
    return {
        number: files[number] for number in numbers if files[number].size or number == numbers[-1]
    }


def list_snapshot_numbers(directory: Directory) -> list[int]:
    """Return the numbers of the unexpired snapshots, oldest first."""
    return list(list_manifest_files(directory))


def require_snapshot_numbers(directory: Directory) -> list[int]:
    if numbers := list_snapshot_numbers(directory):
        return numbers
    raise CbirError(
        f"{directory.location} is not a cbir index; check the path, or create one with "
        "`cbir index SOURCE INDEX`"
    )


def resolve_snapshot_number(directory: Directory, number: int | None) -> int:
    """Return the newest snapshot number if `number` is None, else `number` if it is unexpired."""
    numbers = require_snapshot_numbers(directory)
    if number is None:
        return numbers[-1]
    if number not in numbers:
        reason = "has expired" if 0 < number < numbers[-1] else "does not exist"
        raise UsageError(
            f"snapshot {number} {reason}; `cbir history` lists the available snapshots"
        )
    return number


def read_manifest(directory: Directory, number: int) -> Manifest:
    name = layout.get_manifest_name(number)
    data = read_bytes(directory, name)
    with translate_parse_errors(directory, name):
        fields = json.loads(data.decode())
        match fields:
            case {"format": int(version)} if version > FORMAT:
                raise UnsupportedFormatError(
                    f"{directory.locate(name)} has format {version}, a newer format than this "
                    f"release of cbir reads (format {FORMAT}); upgrade cbir"
                )
        validate_manifest(fields, number)
    manifest = Manifest.from_dict(fields)
    _reject_extensions(directory, manifest, "read")
    return manifest


def check_writable(directory: Directory, manifest: Manifest) -> None:
    """Raise unless this release can update, roll back to and vacuum the snapshot of `manifest`."""
    _reject_extensions(directory, manifest, "write")


def _reject_extensions(directory: Directory, manifest: Manifest, access: str) -> None:
    for extension, level in manifest.extensions.items():
        if extension not in _KNOWN_EXTENSIONS and (access == "write" or level != "write"):
            raise UnsupportedFormatError(
                f"{directory.locate(layout.get_manifest_name(manifest.snapshot_number))} has the "
                f"extension `{extension}`, which this release of cbir cannot {access}; upgrade cbir"
            )
