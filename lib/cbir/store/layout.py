"""The names of an index's files.

Every data file's name starts with the number of the snapshot that its writer intends to commit.
Once that snapshot exists, the writer has either committed it or can no longer commit. A vacuum
therefore distinguishes orphaned files from in-progress writes by name, with no lock and no clock.
"""

import re
import secrets
from dataclasses import dataclass, field

from cbir.filesystem import Directory

MANIFEST_DIRECTORY = "snapshots"
CLUSTERED_TABLES = ("vectors", "keypoints")  # those with a directory for each cluster
KEYPOINTS_TAG = "keypoints-"  # in the name of a file of the images table that has that column
_MANIFEST_PATTERN = re.compile(r"snapshots/([1-9]\d*)\.json")
_DATA_FILE_PATTERN = re.compile(
    rf"(?:(?:{'|'.join(CLUSTERED_TABLES)})/cluster=\d+|images|members|containers|skipped|journal|models|lists)/"
    r"\.?(\d+)-[0-9a-f]{12}-[0-9a-z-]+\.(?:parquet|npz|txt)(?:\.\w+\.tmp)?"
)
_TEMPORARY_MANIFEST_PATTERN = re.compile(r"snapshots/\.(\d+)\.json\.\w+\.tmp")


def get_manifest_name(snapshot_number: int) -> str:
    return f"{MANIFEST_DIRECTORY}/{snapshot_number}.json"


def get_cluster_directory(table_name: str, cluster: int | None) -> str:
    return f"{table_name}/cluster={cluster}"


def has_keypoints(part: str) -> bool:
    return KEYPOINTS_TAG in part


def parse_manifest_number(name: str) -> int | None:
    match = _MANIFEST_PATTERN.fullmatch(name)
    return int(match[1]) if match else None


def parse_snapshot_number(name: str) -> int | None:
    """Return the snapshot that file `name` was written for, or None if cbir did not write it."""
    match = _DATA_FILE_PATTERN.fullmatch(name) or _TEMPORARY_MANIFEST_PATTERN.fullmatch(name)
    return int(match[1]) if match else None


def get_moved_source_name(snapshot_number: int) -> str:
    """Return the file in which a run that commits nothing records a new source location."""
    return f"journal/{snapshot_number + 1}-{0:012}-source.txt"


@dataclass(frozen=True)
class Run:
    """One attempt to write snapshot `snapshot_number`."""

    directory: Directory
    snapshot_number: int
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    def generate_file_name(
        self, subdirectory: str, extension: str = "parquet", tag: str = ""
    ) -> str:
        """Return a unique name, so that a retried task never overwrites an earlier file."""
        token = secrets.token_hex(6)
        return f"{subdirectory}/{self.snapshot_number}-{self.id}-{tag}{token}.{extension}"

    def owns_file(self, name: str) -> bool:
        return parse_snapshot_number(name) == self.snapshot_number and f"-{self.id}-" in name
