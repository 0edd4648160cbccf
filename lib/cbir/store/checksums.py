"""The checksums in a manifest: of the files that it names, and of the manifest itself."""

import hashlib
import json
from typing import Any

from cbir.filesystem import Directory
from cbir.filesystem.directory import BytesLike
from cbir.store.read_errors import make_corrupt_error, read_bytes


def compute_checksum(data: BytesLike) -> str:
    return hashlib.sha256(data).hexdigest()


def compute_manifest_checksum(fields: dict[str, Any]) -> str:
    """Return the checksum of every key but `checksum`, whatever the file's spacing and order."""
    covered_fields = {key: value for key, value in fields.items() if key != "checksum"}
    text = json.dumps(covered_fields, sort_keys=True, separators=(",", ":"))
    return compute_checksum(text.encode())


def read_verified_bytes(directory: Directory, name: str, checksum: str | None) -> bytes:
    """Read file `name`, and raise unless it has `checksum`. None accepts any content."""
    data = read_bytes(directory, name)
    if checksum is not None and compute_checksum(data) != checksum:
        raise make_corrupt_error(directory, name, "it fails the checksum in its manifest")
    return data
