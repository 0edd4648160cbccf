"""Stream new and changed containers, listing and describing their members in one pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh64_hexdigest

from cbir.executors.base import Counter, Dataset, Tables, pad_columns
from cbir.filesystem import open_directory
from cbir.pipelines.batch.messages import serialize_table
from cbir.pipelines.containers import (
    DAMAGED,
    UNREACHABLE,
    distribute_splits,
    iterate_members,
    iterate_rows,
)
from cbir.pipelines.indexing.extraction import RecordDescriber
from cbir.pipelines.indexing.plan import IndexPlan
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from cbir.pipelines.operations import build_table, set_columns
from cbir.sources.containers.annotations import build_annotation_columns
from cbir.sources.containers.members import Member
from cbir.sources.entries import ListingEntry
from cbir.sources.records import ImageRecord
from cbir.store import parquet, schema
from cbir.store.containers import encode_column_types
from cbir.store.hashing import hash_content
from cbir.store.parquet import DataFile
from cbir.store.snapshot import require_visible_files

# A row is a file that a task wrote, or has the `status` and `reason` of a container that failed.
# A dry run writes no file of the members table, and has its rows as an IPC stream in `data`.
SCAN_RESULT = pa.schema(
    [
        *schema.FILES,
        *((name, pa.string()) for name in ("container", "columns", "status", "reason")),
        ("data", pa.binary()),
    ]
)

_MEMBERS_PER_FILE = 16_384
_MAX_BUFFERED_SIDECAR_BYTES = 16 << 20
_HASH_PREFIX_LENGTH = 15  # hexadecimal digits


@dataclass(frozen=True)
class ScanResults:
    # The `SCAN_RESULT` rows of each container, without `data`.
    rows_by_container: Mapping[str, Sequence[dict[str, Any]]] = field(default_factory=dict)
    written_files: Sequence[DataFile] = ()
    unwritten_parts: Dataset | None = None  # in a dry run, the `data` of the members files


def get_part_tag(journal_tag: str, container: str) -> str:
    """Return what the names of the members files of `container` have, for a resumed run."""
    return f"{journal_tag}{xxh64_hexdigest(container.encode())}-"


def scan_containers(
    job: Job,
    plan: IndexPlan,
    source: ImageSource,
    describer: RecordDescriber,
    containers: Sequence[ListingEntry],
    earlier_parts: Mapping[str, tuple[str, ...]],
) -> ScanResults:
    """Read `containers`, and write their members files, descriptors and journals.

    A member is not decoded if the `earlier_parts` of its container list its hash. The index or a
    journal then has its descriptors, or else a later step fetches it by its locator.
    """
    executor, run, is_dry_run = job.executor, plan.run, plan.options.dry_run
    handle = executor.broadcast(earlier_parts)

    def store_members(container: str, members: list[tuple[Member, str]]) -> dict[str, Any]:
        table = _build_member_table(members)
        fields = table["metadata"].type if "metadata" in table.column_names else []
        columns = encode_column_types({field.name: field.type for field in fields})
        name = run.generate_file_name("members", tag=get_part_tag(describer.journal_tag, container))
        row = {"container": container, "columns": columns, "name": name}
        if is_dry_run:
            return row | {"data": serialize_table(table)[0].as_py()}
        return row | parquet.write_table(run.directory, name, table).to_dict()

    def needs_decoding(path: str, stamp: str, known_hashes: NDArray[np.int64]) -> bool:
        return not (
            is_dry_run or _contains_hash(known_hashes, stamp) or source.exclusion.find_glob(path)
        )

    def scan_split(
        row: dict[str, Any], results: list[dict[str, Any]], counter: Counter
    ) -> Iterator[ImageRecord]:
        container = row["container"]
        known_hashes = _read_hashes(run.directory.location, handle.value.get(container, ()))
        members, sidecar_bytes, undecoded_count = list[tuple[Member, str]](), 0, 0
        for member in iterate_members(source.directory, row):
            if member.status in (DAMAGED, UNREACHABLE):
                results.append(
                    {"container": container, "status": member.status, "reason": member.reason}
                )
                continue
            stamp = "-"  # an empty one would mark a path that may be a directory
            if (content := member.content) is not None:
                member.content, content_hash = None, hash_content(content)
                stamp = content_hash.hex()
                if not needs_decoding(member.path, stamp, known_hashes):
                    undecoded_count += 1
                else:
                    yield ImageRecord(
                        member.path, len(content), stamp, content, content_hash, is_hashed=True
                    )
            elif member.values and member.locator:
                sidecar_bytes += member.locator.size
            members.append((member, stamp))
            if len(members) >= _MEMBERS_PER_FILE or sidecar_bytes > _MAX_BUFFERED_SIDECAR_BYTES:
                results.append(store_members(container, members))
                members, sidecar_bytes = [], 0
        counter.add(undecoded_count)
        if members:
            results.append(store_members(container, members))

    with (
        job.track_stage("describe", "Reading containers", None) as counter,
        nullcontext(describer) if is_dry_run else describer.share_model(executor) as describer,
    ):

        def scan_partition(tables: Tables) -> Tables:
            results: list[dict[str, Any]] = []
            records = (r for row in iterate_rows(tables) for r in scan_split(row, results, counter))
            yield pad_columns(describer.describe_records(records, counter), SCAN_RESULT)
            yield pa.Table.from_pylist(results, SCAN_RESULT)

        splits = distribute_splits(executor, source.directory, containers)
        results = executor.materialize(executor.map_partitions(splits, scan_partition, SCAN_RESULT))
        rows = executor.collect(executor.select_columns(results, SCAN_RESULT.names[:-1]))
    rows_by_container = defaultdict(list)
    for row in rows.to_pylist():
        rows_by_container[row["container"]].append(row)
    files = list(
        map(
            DataFile,
            *rows.select(schema.FILES.names).filter(rows["table"].is_valid()).to_pydict().values(),
            strict=True,
        )
    )
    require_visible_files(run.directory, files)
    return ScanResults(
        rows_by_container, files, executor.select_columns(results, ["data"]) if is_dry_run else None
    )


def _build_member_table(members: list[tuple[Member, str]]) -> pa.Table:
    rows = (
        (
            m.path,
            m.status,
            m.locator.size if m.locator else 0,
            stamp,
            m.modified_time,
            m.reason,
            m.locator and tuple(m.locator),
        )
        for m, stamp in members
    )
    annotations = build_annotation_columns([member.values for member, _ in members])
    return set_columns(build_table(rows, schema.MEMBER_ENTRY), **annotations)


@lru_cache(1)  # the splits of one container often follow each other in a worker
def _read_hashes(index_location: str, parts: tuple[str, ...]) -> NDArray[np.int64]:
    """Return the sorted prefixes of the hashes of the images in `parts`."""
    prefixes = [np.empty(0, np.int64)]
    for part in parts:
        rows = parquet.read_table(open_directory(index_location), part, ["status", "stamp"])
        stamps = rows["stamp"].filter(pc.equal(rows["status"], "image")).to_pylist()
        prefixes.append(np.array([int(s[:_HASH_PREFIX_LENGTH], 16) for s in stamps], np.int64))
    return np.sort(np.concatenate(prefixes))


def _contains_hash(prefixes: NDArray[np.int64], stamp: str) -> bool:
    if not len(prefixes):
        return False
    prefix = int(stamp[:_HASH_PREFIX_LENGTH], 16)
    return bool(prefixes[prefixes.searchsorted(prefix, side="right") - 1] == prefix)
