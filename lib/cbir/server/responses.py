"""The bodies of the responses, for the OpenAPI document."""

from datetime import datetime
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

JPEG_RESPONSE: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": {}}}}


def create_json_response(**fields: Any) -> Response:
    """Encode `fields` directly, which is faster than through a model. A table becomes its rows."""
    body = to_json(fields, inf_nan_mode="null", fallback=lambda table: table.to_pylist())
    return Response(body, media_type="application/json")


class Error(BaseModel):
    detail: str


class Health(BaseModel):
    """`stale` means that the last check for a new snapshot failed."""

    status: Literal["ok", "stale"]


class Info(BaseModel):
    """The fields of `cbir info`, and what the server offers. A location has only its last part.

    `columns` has the Arrow type of each column, and `filters` those that `where` accepts.
    """

    name: str
    snapshot: int
    images: int
    clusters: int
    probes: int
    features: str
    dimensions: int
    skipped: int
    source: str
    created: datetime
    keypoints: bool
    text: bool
    duplicates: bool
    columns: dict[str, str]
    filters: list[str]
    limits: dict[str, int]


class Image(BaseModel):
    """Each of the requested `columns` is a further field."""

    model_config = ConfigDict(extra="allow")

    path: str
    label: str | None


class ImageList(BaseModel):
    images: list[Image]
    total: int


class Hit(Image):
    query: str
    rank: int
    distance: float | None


class HitList(BaseModel):
    hits: list[Hit]


class Match(BaseModel):
    """A query with no match has one of these, in which only `query` is not null."""

    model_config = ConfigDict(extra="allow")

    query: str
    rank: int | None
    path: str | None
    label: str | None
    inliers: int | None
    coverage: float | None
    mirrored: bool | None
    rotation: float | None
    query_box: list[int] | None
    match_box: list[int] | None


class MatchList(BaseModel):
    hits: list[Match]


class Label(BaseModel):
    """`path` is one of its images."""

    label: str
    images: int
    path: str


class LabelList(BaseModel):
    labels: list[Label]
    total: int


class Cluster(BaseModel):
    """`path` and `label` are those of an image near its centroid."""

    cluster: int
    images: int
    path: str
    label: str | None


class ClusterList(BaseModel):
    clusters: list[Cluster]
    total: int


class GroupFile(BaseModel):
    """`changed` is true if the file is gone, or was modified after the job."""

    path: str
    keep: bool
    relation: Literal["keeper", "identical", "copy", "edited"]
    label: str | None
    width: int
    height: int
    file_size: int
    changed: bool


class Group(BaseModel):
    """`files` has the keeper first, and up to 100 of the `members`."""

    group: int
    members: int
    saving: int
    files: list[GroupFile]


class GroupList(BaseModel):
    groups: list[Group]
    total: int
    copies: int
    saving: int
