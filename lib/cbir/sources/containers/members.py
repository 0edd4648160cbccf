"""The types that the readers of all container formats share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from cbir.errors import UnreadableImageError
from cbir.images import formats

# Data that is large and expands this much is a decompression bomb, and no collection of images.
MAX_EXPANSION_RATIO = 100
MAX_UNCHECKED_MEMBER_BYTES = 64 << 20
MAX_UNCHECKED_TOTAL_BYTES = 4 << 30

type Encoding = Literal["tar", "compressed_tar", "zip", "parquet"]

LOCATOR = pa.struct(
    [
        ("container", pa.string()),
        ("encoding", pa.string()),
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("size", pa.int64()),
        ("crc", pa.int64()),
    ]
)


class DamagedContainerError(UnreadableImageError):
    """Some members of a container cannot be listed. The message is the reason."""


class Locator(NamedTuple):
    """The position of a member in its container. docs/format.md defines the fields."""

    container: str
    encoding: Encoding
    offset: int
    length: int
    size: int
    crc: int | None = None

    @property
    def is_sequential(self) -> bool:
        """Whether reading the member also decompresses those before it."""
        return self.encoding in ("compressed_tar", "parquet")

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(LOCATOR.names, self, strict=True))

    @classmethod
    def from_dict(cls, values: dict[str, Any] | None) -> Locator | None:
        return cls(*map(values.get, LOCATOR.names)) if values else None  # type: ignore[arg-type]


class ArchiveEntry(NamedTuple):
    """A file of a tar or zip archive. `locator` is None for a link or a device."""

    path: str
    modified_time: float
    locator: Locator | None
    reason: str | None = None  # why it cannot be read


class Split(NamedTuple):
    """The part of a container that one task reads."""

    container: str
    size: int
    modified_time: float
    split_index: int = 0
    split_count: int = 1
    entries: Sequence[ArchiveEntry] | None = None  # of an archive that was listed in advance


@dataclass(slots=True)
class Member:
    """`status` is that of a `ListingEntry`, or `sidecar`. Only an image has `content`."""

    path: str
    status: str
    modified_time: float = 0.0
    locator: Locator | None = None
    reason: str | None = None
    content: bytes | None = None
    values: dict[str, Any] | None = None  # the `label` and the metadata of its sample


type ContentReader = Callable[[Locator], bytes]


def check_expansion(size: int, stored_size: int) -> None:
    """Raise unless a member of `size` bytes, compressed to `stored_size`, is within the limits."""
    formats.check_file_size(size)
    if size > max(MAX_UNCHECKED_MEMBER_BYTES, MAX_EXPANSION_RATIO * stored_size):
        raise UnreadableImageError(
            f"over the limit of expansion: {size:,} bytes from {stored_size:,} or fewer"
        )


def check_total_expansion(size: int, container_size: int) -> None:
    """Raise if a container has expanded to `size` bytes, and must not be read further."""
    if size > MAX_UNCHECKED_TOTAL_BYTES + MAX_EXPANSION_RATIO * container_size:
        raise DamagedContainerError(
            f"over the limit of expansion: {size:,} bytes or more from {container_size:,}"
        )


class FormatErrorTranslator:
    """A reusable context that raises `error_type` for one of `causes`.

    An `OSError` with an errno comes from the storage, and propagates.
    """

    def __init__(
        self, description: str, error_type: type[UnreadableImageError], *causes: type[Exception]
    ) -> None:
        self._description, self._error_type = description, error_type
        self._causes: tuple[type[Exception], ...] = OSError, EOFError, *causes

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, self._causes) and not getattr(error, "errno", None):
            detail = " ".join(str(error).split()) or "it ends early"
            raise self._error_type(f"truncated or corrupt {self._description}: {detail}") from None
