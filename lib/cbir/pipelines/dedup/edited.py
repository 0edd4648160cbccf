"""Add the edited versions of each picture to the groups of copies, as rows that are kept.

The groups of copies stay as they are, so a row with `keep = false` is still held by its group's
first file. An edited version with copies of its own therefore also leads a group of those.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbir.executors.base import Counter, Dataset, Tables, pad_columns
from cbir.matching.grouping import find_connected_components
from cbir.matching.keypoints.features import ImageKeypoints
from cbir.pipelines.dedup.members import MEMBER, Members
from cbir.pipelines.dedup.overlap import drop_repeats
from cbir.pipelines.dedup.self_join import choose_task_count
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from cbir.pipelines.listing import Listing
from cbir.pipelines.match.blocks import extract_query_blocks, read_stored_blocks
from cbir.pipelines.match.shuffle import match_blocks
from cbir.pipelines.operations import (
    count_rows,
    filter_by_value,
    map_tables,
    set_columns,
    take_first_by_key,
)
from cbir.search.matcher import Matcher
from cbir.sources.metadata import get_default_labels
from cbir.store import schema

LINKS_PER_IMAGE = 12  # at most; a larger set of versions is connected through its members

_LISTED_COLUMNS = ["path", "label", "width", "height", "file_size"]
_FILE_COLUMNS = [*_LISTED_COLUMNS, "camera", "modified"]
_FILE = pa.struct(map(schema.VECTOR_ROW.field, _FILE_COLUMNS))
_LINK = pa.schema([("query", _FILE), ("stored", _FILE), ("inliers", pa.int64())])


def add_edited_images(job: Job, matcher: Matcher, members: Members) -> Members:
    """Match the index with itself, and group the images that matches connect."""
    executor = job.executor
    job.start_stage("match")
    blocks = read_stored_blocks(executor, matcher, choose_task_count(executor, matcher.snapshot))
    with job.track_stage("match", "Matching edited versions", blocks.query_count) as counter:

        def link_block(
            matcher: Matcher, rows: pa.Table, images: list[ImageKeypoints], votes: NDArray[Any]
        ) -> pa.Table:
            files = (_read_file(matcher, address) for address in rows["address"].to_pylist())
            links = [
                {"query": file, "stored": _read_file(matcher, address), "inliers": inlier_count}
                for file, matches in zip(
                    files, _find_edits(matcher, rows, images, votes, counter), strict=True
                )
                for address, inlier_count in matches
            ]
            return pa.Table.from_pylist(links, _LINK)

        links = executor.materialize(match_blocks(executor, matcher, blocks, link_block, _LINK))
        count_rows(executor, links)  # so that the work is done within this stage
    groups = executor.select_columns(members.rows, ["keeper", *_LISTED_COLUMNS])
    new_rows = executor.cogroup(
        [_add_key(job, links), _add_key(job, groups)], "key", 1, connect_links, MEMBER
    )
    return replace(
        members, rows=executor.concatenate([members.rows, executor.materialize(new_rows)])
    )


def add_edited_others(
    job: Job, matcher: Matcher, members: Members, other: ImageSource, listing: Listing
) -> Members:
    """Put each image of OTHER that is in no group yet in the group of its best match."""
    executor, partition_count = job.executor, members.partition_count
    blocks = extract_query_blocks(job, other, listing)
    link_schema = pa.schema([*_LINK, MEMBER.field("path"), MEMBER.field("locator")])
    with job.track_stage("match", "Matching edited versions", blocks.query_count) as counter:

        def link_block(
            matcher: Matcher, rows: pa.Table, images: list[ImageKeypoints], votes: NDArray[Any]
        ) -> pa.Table:
            files = set_columns(rows.drop_columns(["keypoints"]), label=get_default_labels(rows))
            links = [
                {
                    "query": file,
                    "stored": _read_file(matcher, matches[0][0]),
                    "path": file["path"],
                    "locator": file["locator"],
                }
                for file, matches in zip(
                    files.to_pylist(),
                    _find_edits(matcher, rows, images, votes, counter),
                    strict=True,
                )
                if matches
            ]
            return pa.Table.from_pylist(links, link_schema)

        links = executor.materialize(
            match_blocks(executor, matcher, blocks, link_block, link_schema)
        )
        count_rows(executor, links)

    def create_rows(links: pa.Table, listed: pa.Table) -> Tables:
        links = links.filter(pc.invert(pc.is_in(links["path"], listed["path"])))
        query, stored = (
            pa.Table.from_struct_array(links[name].combine_chunks()) for name in ("query", "stored")
        )
        yield _create_members(stored, stored["path"], "index")
        yield _create_members(set_columns(query, locator=links["locator"]), stored["path"], "other")

    listed = executor.select_columns(
        filter_by_value(executor, members.rows, "side", "other"), ["path"]
    )
    new_rows = executor.cogroup([links, listed], "path", partition_count, create_rows, MEMBER)
    rows = drop_repeats(
        executor, executor.concatenate([members.rows, new_rows]), ["path", "side"], partition_count
    )
    return replace(members, rows=rows)


def connect_links(links: pa.Table, groups: pa.Table) -> Tables:
    """Yield the `MEMBER` rows that `links` add to `groups`, the groups of copies.

    Runs in one task, which holds a few columns for each image that has a copy or an edit.
    """
    if not links:
        return
    ends = pa.Table.from_struct_array(
        pa.concat_arrays([links[name].combine_chunks() for name in ("query", "stored")])
    )
    # A copy's links count as its keeper's.
    keepers = pc.coalesce(
        groups["keeper"].take(pc.index_in(ends["path"], groups["path"])), ends["path"]
    )
    paths = pc.unique(keepers)
    nodes = pc.index_in(keepers, paths).to_numpy().astype(np.int64)
    sources, targets = nodes.reshape(2, -1)
    components = find_connected_components(len(paths), sources, targets)
    strengths = np.bincount(nodes, np.tile(links["inliers"].to_numpy() * (sources != targets), 2))

    keeper_rows = groups.take(pc.index_in(keepers, groups["path"]))
    columns = {name: pc.coalesce(keeper_rows[name], ends[name]) for name in _LISTED_COLUMNS}
    files = set_columns(ends, **columns, component=components[nodes], strength=strengths[nodes])
    # A keeper that is linked only through a copy ranks by that copy's age.
    files = files.take(pc.sort_indices(pc.not_equal(keepers, ends["path"])))
    files = take_first_by_key(files, files["path"])
    # The original is usually from a camera, and oldest. Files copied together are of one age.
    files = set_columns(files, minute=pc.floor(pc.divide(files["modified"], 60)))
    order = [("camera", "descending"), ("minute", "ascending"), ("strength", "descending")]
    files = files.filter(pc.greater(files["strength"], 0)).sort_by(
        [*order, ("modified", "ascending"), ("path", "ascending")]
    )
    rows = _create_members(
        files, files["path"].take(pc.index_in(files["component"], files["component"])), "index"
    )
    yield rows.filter(
        pc.invert(pc.and_(rows["is_first"], pc.is_in(rows["path"], groups["keeper"])))
    )


def _find_edits(
    matcher: Matcher,
    rows: pa.Table,
    images: list[ImageKeypoints],
    votes: NDArray[Any],
    counter: Counter,
) -> Iterator[list[tuple[int, int]]]:
    """Yield each query's matches as an address and an inlier count, less those with its bytes."""
    candidates = matcher.list_candidates(images, votes)
    for image, content_hash, addresses in zip(
        images, rows["hash"].to_pylist(), candidates, strict=True
    ):
        others = (a for a in addresses if matcher.reader.read_values(a, ["hash"]) != [content_hash])
        matches = matcher.verify_candidates(image, others, allows_views=False)
        yield [(address, match.inlier_count) for address, match in matches]
    counter.add(len(images))


def _read_file(matcher: Matcher, address: int) -> dict[str, Any]:
    return dict(zip(_FILE_COLUMNS, matcher.reader.read_values(address, _FILE_COLUMNS), strict=True))


def _create_members(files: pa.Table, keepers: pa.ChunkedArray, side: str) -> pa.Table:
    is_first = pc.and_(pc.equal(files["path"], keepers), side == "index")
    rows = set_columns(
        files,
        keeper=keepers,
        is_first=is_first,
        inode="",
        link_count=pa.repeat(1, len(files)),
        keep=pa.repeat(True, len(files)),
        identical=pa.repeat(False, len(files)),
        side=side,
        relation=pc.if_else(is_first, "keeper", "edited"),
    )
    return pad_columns(rows, MEMBER)


def _add_key(job: Job, rows: Dataset) -> Dataset:
    """Give every row the same `key`."""
    key_schema = rows.schema.append(pa.field("key", pa.string()))
    return map_tables(job.executor, rows, lambda table: set_columns(table, key=""), key_schema)
