"""The routes' query parameters. An unknown one is an error, as it may be a mistyped filter."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cbir.config import SearchOptions
from cbir.knn.metrics import METRIC_NAMES
from cbir.server import limits


def _create_list_field(description: str, max_length: int = limits.MAX_LIST_LENGTH) -> Any:
    return Field(default_factory=list, max_length=max_length, description=description)


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ListParameters(Parameters):
    k: int = Field(SearchOptions.k, ge=1, le=limits.MAX_K, description="The page size.")
    offset: int = Field(0, ge=0, le=2**40, description="The number of items to skip.")


class FilterParameters(Parameters):
    where: list[str] = _create_list_field("Conditions that must all hold, such as `label = cats`.")
    columns: list[str] = _create_list_field("Columns to add to each row; /api/info lists them.")


class ImageListParameters(ListParameters, FilterParameters):
    cluster: int | None = Field(None, ge=0, description="List only this cluster.")


class LabelListParameters(ListParameters):
    contains: str = Field(
        "", description="List only the labels with this text, in any letter case."
    )


class MatchParameters(FilterParameters):
    k: int = Field(SearchOptions.k, ge=1, le=limits.MAX_K, description="Hits per query.")
    crop: str | None = Field(
        None, description="The region to query: LEFT,TOP,RIGHT,BOTTOM in pixels."
    )


class SearchParameters(MatchParameters):
    offset: int = Field(0, ge=0, le=limits.MAX_OFFSET, description="The number of hits to skip.")
    max_distance: float | None = Field(None, description="Drop the hits that are farther.")
    like: list[str] = _create_list_field("Indexed paths to find more like.")
    unlike: list[str] = _create_list_field("Indexed paths to find fewer like.")
    metric: str = Field(SearchOptions.metric, json_schema_extra={"enum": [*METRIC_NAMES]})
    p: float = Field(SearchOptions.p, ge=0.1, description="Minkowski's exponent.")
    recall: float | None = Field(None, ge=0.5, le=1, description="By default 0.95.")
    probes: Annotated[int, Field(ge=1)] | Literal["all"] | None = Field(
        None, description="Scan this many clusters, instead of as many as `recall` needs."
    )
    rerank: Literal["auto", "none", "regions"] = "auto"
    alpha: float = Field(SearchOptions.alpha, ge=0, le=1, description="For `regions`.")
    threshold: float = Field(SearchOptions.threshold, ge=0, description="For `regions`.")
    split: Literal["principal", "sum"] = Field(SearchOptions.split, description="For `regions`.")


class IndexedMatchParameters(MatchParameters):
    indexed: list[str] = _create_list_field(
        "The indexed paths to query with.", limits.MAX_QUERY_COUNT
    )


class IndexedSearchParameters(SearchParameters, IndexedMatchParameters):
    text: list[str] = _create_list_field(
        "Words, if the index has a text model.", limits.MAX_QUERY_COUNT
    )


class PathParameters(Parameters):
    path: str = Field(description="An indexed path, as a hit has it.")


class SizeParameters(Parameters):
    size: int = Field(
        320, ge=16, le=limits.MAX_THUMBNAIL_SIDE, description="The longer side's limit, in pixels."
    )


class ThumbnailParameters(PathParameters, SizeParameters):
    pass


class DifferenceParameters(PathParameters):
    other: str = Field(description="The indexed path to compare with `path`.")
