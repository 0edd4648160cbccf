"""Describe the index, and list its images, labels and clusters."""

from collections.abc import Sequence
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
from fastapi import APIRouter, Query, Response

from cbir.arrays import Ints
from cbir.config import SearchOptions
from cbir.report.rendering import get_basename
from cbir.search import browsing
from cbir.search.columns import Column, append_columns, list_columns, parse_columns, read_columns
from cbir.search.filters import BUILT_IN_COLUMN_TYPES
from cbir.search.indexed import require_addresses
from cbir.search.view import SnapshotView
from cbir.server import limits
from cbir.server.parameters import (
    ImageListParameters,
    LabelListParameters,
    ListParameters,
    PathParameters,
)
from cbir.server.responses import (
    ClusterList,
    Image,
    ImageList,
    Info,
    LabelList,
    create_json_response,
)
from cbir.server.state import ServerState

_NAME_COLUMNS = ["path", "label"]


def create_router(state: ServerState) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["collection"])

    @router.get("/info", response_model=Info)
    async def get_info() -> Response:
        """Describe the served snapshot."""

        def describe_snapshot(view: SnapshotView) -> Response:
            manifest, info = view.snapshot.manifest, state.index.info()
            return create_json_response(
                name=get_basename(view.snapshot.directory.location),
                **info | {"source": get_basename(info["source"])},
                text=view.snapshot.reads_texts,
                duplicates=state.duplicates is not None,
                columns={name: each.type_name for name, each in list_columns(manifest).items()},
                filters=[*BUILT_IN_COLUMN_TYPES | dict(manifest.metadata_columns)],
                limits={
                    "listed": browsing.MAX_LISTED_COUNT,
                    "upload_bytes": limits.MAX_UPLOAD_BYTES,
                    "k": limits.MAX_K,
                    "offset": limits.MAX_OFFSET,
                },
            )

        return await state.read_snapshot(describe_snapshot)

    @router.get("/images", response_model=ImageList)
    async def list_images(parameters: Annotated[ImageListParameters, Query()]) -> Response:
        """List images: by path with `where` or `cluster`, and otherwise in a fixed shuffle."""

        def read_page(view: SnapshotView) -> Response:
            manifest, offset, k = view.snapshot.manifest, parameters.offset, parameters.k
            columns = parse_columns(parameters.columns, manifest, _NAME_COLUMNS)
            if parameters.where or parameters.cluster is not None:
                searcher = view.get_searcher(SearchOptions(where=tuple(parameters.where)))
                matching = browsing.list_matching(searcher, parameters.cluster)
                addresses, total = matching[offset : offset + k], len(matching)
            else:
                total = manifest.image_count
                addresses = browsing.list_sample(total, offset, k)
            return create_json_response(images=_read_images(view, addresses, columns), total=total)

        return await state.read_snapshot(read_page)

    @router.get("/image", response_model=Image)
    async def get_image(parameters: Annotated[PathParameters, Query()]) -> Response:
        """Return every column of one image."""

        def read_row(view: SnapshotView) -> Response:
            columns = list_columns(view.snapshot.manifest)
            extra_columns = [each for name, each in columns.items() if name not in _NAME_COLUMNS]
            addresses = require_addresses(view.row_reader, [parameters.path])
            (row,) = _read_images(view, addresses, extra_columns).to_pylist()
            return create_json_response(**row)

        return await state.read_snapshot(read_row)

    @router.get("/labels", response_model=LabelList)
    async def list_labels(parameters: Annotated[LabelListParameters, Query()]) -> Response:
        """List the labels in order. The first request for a snapshot reads every row's label."""

        def read_page(view: SnapshotView) -> Response:
            labels = browsing.count_labels(view.row_reader)
            if parameters.contains:
                labels = labels.filter(
                    pc.match_substring(labels["label"], parameters.contains, ignore_case=True)
                )
            page = labels[parameters.offset : parameters.offset + parameters.k]
            paths = view.row_reader.read_paths(page["address"].to_numpy())
            return create_json_response(labels=page.set_column(2, "path", paths), total=len(labels))

        return await state.read_snapshot(read_page)

    @router.get("/clusters", response_model=ClusterList)
    async def list_clusters(parameters: Annotated[ListParameters, Query()]) -> Response:
        """List the clusters, largest first."""

        def read_page(view: SnapshotView) -> Response:
            clusters, addresses = browsing.list_clusters(
                view.row_reader, parameters.offset, parameters.k
            )
            sizes = view.snapshot.cluster_sizes
            table = pa.table({"cluster": clusters, "images": sizes[clusters]})
            table = append_columns(table, _read_images(view, addresses))
            return create_json_response(clusters=table, total=int((sizes > 0).sum()))

        return await state.read_snapshot(read_page)

    return router


def _read_images(view: SnapshotView, addresses: Ints, columns: Sequence[Column] = ()) -> pa.Table:
    names = pa.table(view.row_reader.take_columns(addresses, *_NAME_COLUMNS), _NAME_COLUMNS)
    return append_columns(names, read_columns(view.row_reader, addresses, columns))
