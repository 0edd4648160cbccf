"""Search and match. A request names only indexed images, never a file or a URL."""

from typing import Annotated, Any

import pyarrow as pa
from fastapi import APIRouter, Query, Response, UploadFile

from cbir.errors import UsageError
from cbir.search.indexed import IndexedImage
from cbir.server import limits
from cbir.server.parameters import (
    IndexedMatchParameters,
    IndexedSearchParameters,
    MatchParameters,
    SearchParameters,
)
from cbir.server.responses import HitList, MatchList, create_json_response
from cbir.server.state import ServerState
from cbir.server.uploads import Upload, UploadRoute


def create_router(state: ServerState) -> APIRouter:
    router, index = APIRouter(prefix="/api", tags=["search"], route_class=UploadRoute), state.index

    def get_search_keywords(parameters: SearchParameters) -> dict[str, Any]:
        is_exhaustive = parameters.rerank == "regions" and parameters.probes == "all"
        if is_exhaustive and len(index) > limits.MAX_REGIONS_IMAGE_COUNT:
            raise UsageError(
                "rerank=regions with probes=all compares every image, which the server does for up "
                f"to {limits.MAX_REGIONS_IMAGE_COUNT:,}; drop `probes`"
            )
        examples = {
            name: list(map(IndexedImage, getattr(parameters, name))) for name in ("like", "unlike")
        }
        return vars(parameters) | examples

    @router.post("/search", response_model=HitList)
    async def search_by_upload(
        image: Upload, parameters: Annotated[SearchParameters, Query()]
    ) -> Response:
        """Find the images that look like `image`."""
        keywords = get_search_keywords(parameters)
        return await state.search_pool.run_task(
            lambda: _create_upload_response(index.search(image.file.read(), **keywords), image),
            limits.MAX_DECODE_BYTES,
        )

    @router.get("/search", response_model=HitList)
    async def search_by_path_or_text(
        parameters: Annotated[IndexedSearchParameters, Query()],
    ) -> Response:
        """Find the images that look like each of `indexed`, or that each of `text` describes."""
        keywords = get_search_keywords(parameters)
        paths, texts, crop = (keywords.pop(name) for name in ("indexed", "text", "crop"))
        if not paths and not texts:
            raise UsageError("nothing to search for; give `indexed` or `text`, or POST an image")
        if crop is not None and not paths:
            raise UsageError("`crop` selects a region of an image, and there is none; drop it")

        def run_search() -> Response:
            tables = [index.search(indexed=paths, crop=crop, **keywords)] if paths else []
            tables += [index.search_text(texts, **keywords)] if texts else []
            return create_json_response(hits=pa.concat_tables(tables))

        return await state.search_pool.run_task(run_search)

    @router.post("/match", response_model=MatchList)
    async def match_by_upload(
        image: Upload, parameters: Annotated[MatchParameters, Query()]
    ) -> Response:
        """Find the images that `image` is verified to show. The index needs keypoints."""
        return await state.search_pool.run_task(
            lambda: _create_upload_response(
                index.match(image.file.read(), **vars(parameters)), image
            ),
            limits.MAX_DECODE_BYTES,
        )

    @router.get("/match", response_model=MatchList)
    async def match_by_path(parameters: Annotated[IndexedMatchParameters, Query()]) -> Response:
        """Find the images that each of `indexed` is verified to show, itself among them."""
        if not parameters.indexed:
            raise UsageError("nothing to match; give `indexed`, or POST an image")
        return await state.search_pool.run_task(
            lambda: create_json_response(hits=index.match(**vars(parameters)))
        )

    return router


def _create_upload_response(hits: pa.Table, image: UploadFile) -> Response:
    """As in the command's output, `query` is the name of the file."""
    return create_json_response(hits=[row | {"query": image.filename} for row in hits.to_pylist()])
