"""Thumbnails, enlargements and difference images."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from cbir.images.decode import decode_image
from cbir.search.view import SnapshotView
from cbir.server import limits
from cbir.server.parameters import DifferenceParameters, SizeParameters, ThumbnailParameters
from cbir.server.pictures import ThumbnailRenderer, encode_jpeg, find_image, render_difference
from cbir.server.responses import JPEG_RESPONSE
from cbir.server.state import ServerState
from cbir.server.uploads import Upload, UploadRoute


class JpegResponse(Response):
    media_type = "image/jpeg"


def create_router(state: ServerState) -> APIRouter:
    router = APIRouter(
        prefix="/api",
        tags=["pictures"],
        route_class=UploadRoute,
        default_response_class=JpegResponse,
        responses=JPEG_RESPONSE,
    )
    renderer, pool = ThumbnailRenderer(), state.picture_pool

    @router.get("/thumbnail", responses={304: {"description": "`If-None-Match` has the ETag."}})
    async def get_thumbnail(
        request: Request, parameters: Annotated[ThumbnailParameters, Query()]
    ) -> Response:
        """Draw an indexed image, upright and with no metadata.

        If its file is missing or has changed, this is the index's own 32 × 32 thumbnail, enlarged,
        and the header `Cbir-Source` is `index` instead of `file`.
        """

        def create_response(view: SnapshotView) -> Response:
            address, content_hash = find_image(view.row_reader, parameters.path)
            headers = {
                "ETag": f'"{content_hash.hex()[:32]}-{parameters.size}"',
                "Cbir-Source": "file",
            }
            if request.headers.get("if-none-match") == headers["ETag"]:
                return Response(status_code=304, headers=headers)
            picture = renderer.render_thumbnail(
                view.row_reader, address, content_hash, parameters.size
            )
            return JpegResponse(
                picture.jpeg, headers=headers if picture.is_original else {"Cbir-Source": "index"}
            )

        return await pool.run_task(partial(state.index.read_snapshot, create_response))

    @router.post("/thumbnail")
    async def preview_upload(
        image: Upload, parameters: Annotated[SizeParameters, Query()]
    ) -> Response:
        """Draw `image` as a search sees it. `Cbir-Width` and `Cbir-Height` have its full size."""

        def create_response() -> Response:
            decoded = decode_image(image.file.read(), (parameters.size, 1))
            headers = {"Cbir-Width": str(decoded.width), "Cbir-Height": str(decoded.height)}
            return JpegResponse(encode_jpeg(decoded.pixels, parameters.size), headers=headers)

        return await pool.run_task(create_response, limits.MAX_DECODE_BYTES)

    @router.get("/difference")
    async def get_difference(parameters: Annotated[DifferenceParameters, Query()]) -> Response:
        """Draw `path` in grey: red where `other` differs from it, and blue where `other` ends."""

        def create_response(view: SnapshotView) -> Response:
            return JpegResponse(
                render_difference(view.row_reader, parameters.path, parameters.other)
            )

        return await pool.run_task(partial(state.index.read_snapshot, create_response))

    return router
