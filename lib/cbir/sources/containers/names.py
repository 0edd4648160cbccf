"""The paths of the members of a container, and the samples that they belong to."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from cbir.filesystem.names import encode_name

_PLAIN_NAME = re.compile(r"(?:\w[\w.-]*/)*+\w[\w.-]*", re.ASCII)  # needs no normalization
_PARENT_COMPONENT = "%2E%2E"  # in place of `..`, which a program could resolve to another file


def iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the prefixes of `path` that a slash follows, the shortest first."""
    return (path[: separator.start()] for separator in re.finditer("/", path))


class MemberNamer:
    """Gives the members of one container distinct paths that lie under the container's."""

    def __init__(self, container: str) -> None:
        self._container = container
        self._counts: dict[int, int] = {}  # by the hash of a name, which is smaller than the name

    def create_path(self, name: str) -> str:
        """Return `CONTAINER/MEMBER`. A second `a.jpg` is `a#2.jpg`, as `a.cls` is `a#2.cls`."""
        path = f"{self._container}/{name if _PLAIN_NAME.fullmatch(name) else _normalize_name(name)}"
        while True:
            count = self._counts[hash(path)] = self._counts.get(hash(path), 0) + 1
            if count == 1:
                return path
            parent, _, base_name = path.rpartition("/")
            stem, dot, extensions = base_name.partition(".")
            path = f"{parent}/{stem}#{count}{dot}{extensions}"


def _normalize_name(name: str) -> str:
    components = encode_name(name.encode(errors="surrogateescape")).split("/")
    retained = [_PARENT_COMPONENT if c == ".." else c for c in components if c not in ("", ".")]
    return "/".join(retained) or "_"


def get_stems(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `paths` without their last extension."""
    return pc.replace_substring_regex(paths, r"\.[^./]*$", "")


def get_sample_keys(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `paths` up to the first dot of their base name, which is WebDataset's key."""
    return pc.replace_substring_regex(paths, r"\.[^/]*$", "")
