"""Review the groups of `--duplicates`. No route deletes a file."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from cbir.search.view import SnapshotView
from cbir.server.parameters import ListParameters, Parameters
from cbir.server.responses import GroupList, create_json_response
from cbir.server.state import ServerState


class Selection(Parameters):
    keep: list[str] = Field(default_factory=list, description="Copies to leave off the list.")
    ignore_unknown: bool = Field(False, description="Accept a path in `keep` that is in no group.")


def create_router(state: ServerState) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["duplicates"])

    @router.get("/duplicates", response_model=GroupList)
    async def list_groups(parameters: Annotated[ListParameters, Query()]) -> Response:
        """List the groups, largest saving first."""
        duplicates = state.require_duplicates()

        def read_page(view: SnapshotView) -> Response:
            groups = duplicates.list_groups(view.row_reader, parameters.offset, parameters.k)
            return create_json_response(groups=groups, **duplicates.count_totals())

        return await state.read_snapshot(read_page)

    @router.post("/duplicates/paths", response_class=PlainTextResponse)
    async def list_copies(selection: Selection | None = None) -> Response:
        """List the paths of the copies, one on each line, relative to the source.

        The header `Cbir-Listed` counts them. `Cbir-Omitted` counts those left off because they or
        their keeper have changed since the job, or because their path has a line break.
        """
        duplicates, kept_paths = (
            state.require_duplicates(),
            set(selection.keep if selection else ()),
        )
        if selection and not selection.ignore_unknown:
            await state.search_pool.run_task(lambda: duplicates.require_paths(kept_paths))
        paths = await state.read_snapshot(
            lambda view: duplicates.list_copies(view.row_reader, kept_paths)
        )
        headers = {
            "Content-Disposition": 'attachment; filename="copies.txt"',
            "Cbir-Listed": str(paths.content.count(b"\n")),
            "Cbir-Omitted": str(paths.omitted_count),
        }
        return PlainTextResponse(paths.content, headers=headers)

    return router
