"""Match the images of OTHER with the indexed files that show the same image."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbir.arrays import iterate_runs
from cbir.executors.base import Dataset, pad_columns
from cbir.filesystem import Directory
from cbir.filesystem.identity import get_target_identities, is_access_point
from cbir.images.frames import ImageFile
from cbir.matching.coverage import FileRecord
from cbir.matching.grouping import ImageSignatures, nominate_pairs
from cbir.matching.keepers import FileLoader, covers_file, get_sort_key, is_same_image
from cbir.pipelines.batch.blocks import decode_thumbnails
from cbir.pipelines.batch.knn import search_routed
from cbir.pipelines.batch.routed import RoutedQueries
from cbir.pipelines.dedup.members import MEMBER, create_member
from cbir.pipelines.dedup.originals import (
    INDEXED_FILE,
    OriginalReader,
    get_file_identities,
    is_stale,
    parse_file_records,
)
from cbir.pipelines.dedup.self_join import read_signatures
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from cbir.pipelines.operations import count_rows, set_columns
from cbir.search.hits import Hits
from cbir.search.searcher import Searcher
from cbir.sources.metadata import get_default_labels

CANDIDATE_COUNT = 12  # indexed images that are checked for each image of OTHER

# A row with no `copy_path` reports that the file at `indexed_path` is stale.
MATCH = pa.schema(
    [
        ("copy_path", pa.string()),
        ("indexed_path", pa.string()),
        ("rank", pa.int32()),  # orders the matches of one copy, the best first
        ("copy", pa.struct(MEMBER)),
        ("indexed", pa.struct(MEMBER)),
        ("dependencies", pa.list_(pa.string())),  # the identities that the indexed file needs
        (
            "member_identities",
            pa.list_(pa.string()),
        ),  # of a copy in a container, which no listing has
    ]
)

_OTHER_FILE = INDEXED_FILE.append(MEMBER.field("locator"))
_HITS_PER_BATCH = 1024 * CANDIDATE_COUNT


def find_matches(
    job: Job, searcher: Searcher, routed: RoutedQueries, other: ImageSource
) -> Dataset:
    """Return the `MATCH` rows of all queries."""
    executor, other_directory = job.executor, other.directory

    def convert_hits(searcher: Searcher, hits: Hits, records: pa.Table) -> pa.Table:
        rows = list(_verify_hits(searcher, hits, records, other_directory))
        return pa.Table.from_pylist(rows, MATCH)

    with job.track_stage("verify", "Comparing images", routed.query_count) as counter:
        # The broadcast is not destroyed, since a lost executor's rows are computed again.
        matches, _ = search_routed(executor, searcher, routed, convert_hits, MATCH, counter)
        matches = executor.materialize(matches)
        count_rows(executor, matches)
    return matches


def has_access_point(*directories: Directory) -> bool:
    return any(is_access_point(directory.location) for directory in directories)


def _nominate_hits(searcher: Searcher, hits: Hits, records: pa.Table) -> NDArray[np.bool_]:
    """Return whether the thumbnail of each hit resembles that of its query."""
    query_signatures = ImageSignatures.from_thumbnails(decode_thumbnails(records["thumbnail"]))
    is_nominated = np.zeros(len(hits.addresses), bool)
    for start in range(0, len(is_nominated), _HITS_PER_BATCH):
        span = slice(start, start + _HITS_PER_BATCH)
        addresses, indices = np.unique(hits.addresses[span], return_inverse=True)
        signatures = read_signatures(searcher.row_reader, addresses)
        is_nominated[span] = nominate_pairs(
            query_signatures, hits.query_indices[span], signatures, indices
        )
    return is_nominated


def _verify_hits(
    searcher: Searcher, hits: Hits, records: pa.Table, other_directory: Directory
) -> Iterator[dict[str, Any]]:
    """Yield the `MATCH` rows for the hits that are confirmed on the files."""
    is_nominated = _nominate_hits(searcher, hits, records)
    source_reader = OriginalReader.open_source(searcher.snapshot)
    source_directory, other_reader = source_reader.directory, OriginalReader(other_directory)
    addresses, file_indices = np.unique(hits.addresses[is_nominated], return_inverse=True)
    rows = pa.table(
        searcher.row_reader.take_columns(addresses, *INDEXED_FILE.names), INDEXED_FILE.names
    )
    indexed_files = list(source_reader.inspect_files(parse_file_records(rows)))
    for path, file in zip(rows["path"].to_pylist(), indexed_files, strict=True):
        if is_stale(file):
            yield {"indexed_path": path}

    query_indices = hits.query_indices[is_nominated]
    rows = records.take(np.unique(query_indices))
    rows = set_columns(rows, path=rows["name"])
    rows = pad_columns(set_columns(rows, label=get_default_labels(rows)), _OTHER_FILE)
    copies = other_reader.inspect_files(parse_file_records(rows))
    ignore_bucket = has_access_point(source_directory, other_directory)
    for copy, (start, stop) in zip(copies, iterate_runs(query_indices), strict=True):
        if copy is None or is_stale(copy):
            continue
        candidates = [
            file
            for i in file_indices[start:stop]
            if (file := indexed_files[i]) and not is_stale(file)
        ]

        def load_file(file: FileRecord, copy: FileRecord = copy) -> ImageFile | None:
            return (other_reader if file is copy else source_reader).load_file(file)

        for rank, (file, is_covered) in enumerate(_rank_matches(copy, candidates, load_file)):
            identities = get_file_identities(source_directory, file, ignore_bucket)
            if not file.locator:
                identities += get_target_identities(source_directory, file.path)
            yield {
                "copy_path": copy.path,
                "indexed_path": file.path,
                "rank": rank,
                "copy": create_member(file, copy, "other", is_covered),
                "indexed": create_member(file, file, "index"),
                "dependencies": identities,
                "member_identities": copy.locator
                and get_file_identities(other_directory, copy, ignore_bucket),
            }


def _rank_matches(
    copy: FileRecord, candidates: list[FileRecord], load_file: FileLoader
) -> list[tuple[FileRecord, bool]]:
    """Return the `candidates` that show the image of `copy`, and whether each covers it."""
    candidates = sorted(candidates, key=lambda file: (file.hash != copy.hash, get_sort_key(file)))
    matches = [
        (file, is_covered)
        for file in candidates
        # An indexed link's target is never marked, since it is among the link's `dependencies`.
        if (is_covered := covers_file(replace(file, is_symlink=False), copy, load_file))
        or is_same_image(file, copy, load_file)
    ]
    return sorted(matches, key=lambda match: not match[1])
