"""The record that follows one image through reading, decoding and describing."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from cbir.images.decode import DecodedImage
from cbir.sources.containers.members import Locator


@dataclass(slots=True)
class ImageRecord:
    """Each field is None until a step sets it. A record that failed has a `reason`."""

    path: str | None = None
    file_size: int | None = None
    stamp: str | None = None
    content: bytes | None = None  # set if the bytes were prefetched, or come from a DataFrame
    hash: bytes | None = None
    is_hashed: bool = False  # whether `hash` was computed from `content`
    width: int | None = None
    height: int | None = None
    date_taken: datetime | None = None
    is_from_camera: bool | None = None
    format: str | None = None
    thumbnail: bytes | None = None
    sharpness: float | None = None
    keypoints: bytes | None = None
    part: str | None = None  # the file of the images table that holds the descriptors
    row_index: int | None = None  # in `part`
    reason: str | None = None
    is_retryable: bool | None = None  # whether the cause of `reason` may be transient
    name: str | None = None  # of a query
    locator: Locator | None = None  # of a member of a container

    def set_image(self, image: DecodedImage) -> None:
        """Copy the attributes of `image`, which is this record's content after decoding."""
        self.width, self.height, self.format = image.width, image.height, image.format
        self.date_taken, self.is_from_camera = image.date_taken, image.is_from_camera
        self.thumbnail = image.thumbnail.tobytes()

    def to_dict(self) -> dict[str, Any]:
        """Return all fields but `content`, under their column names."""
        return {
            "path": self.path,
            "file_size": self.file_size,
            "stamp": self.stamp,
            "hash": self.hash,
            "width": self.width,
            "height": self.height,
            "date_taken": self.date_taken,
            "camera": self.is_from_camera,
            "format": self.format,
            "thumbnail": self.thumbnail,
            "sharpness": self.sharpness,
            "keypoints": self.keypoints,
            "part": self.part,
            "row": self.row_index,
            "reason": self.reason,
            "retry": self.is_retryable,
            "name": self.name,
            "locator": self.locator and self.locator.to_dict(),
        }

    @classmethod
    def from_dict(cls, row: dict[str, Any]) -> ImageRecord:
        """Return the record of a table's `row`, which may lack any column."""
        return cls(
            path=row.get("path"),
            file_size=row.get("file_size"),
            stamp=row.get("stamp"),
            content=(row["content"] or b"") if "content" in row else None,
            hash=row.get("hash"),
            width=row.get("width"),
            height=row.get("height"),
            date_taken=row.get("date_taken"),
            is_from_camera=row.get("camera"),
            format=row.get("format"),
            part=row.get("part"),
            row_index=row.get("row"),
            name=row.get("name"),
            locator=Locator.from_dict(row.get("locator")),
        )
