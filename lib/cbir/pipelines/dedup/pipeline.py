"""The flow of `cbir duplicates`: nominate on thumbnails, verify on the files, group, publish."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from cbir.config import SearchOptions
from cbir.errors import CbirError
from cbir.filesystem import open_directory
from cbir.filesystem.locations import Location
from cbir.filesystem.output import JobOutput
from cbir.pipelines.batch.queries import open_query_images, route_image_source
from cbir.pipelines.batch.routed import SKIPPED_QUERY, require_queries
from cbir.pipelines.batch.searchers import create_searcher
from cbir.pipelines.dedup.cross_join import CANDIDATE_COUNT, find_matches
from cbir.pipelines.dedup.edited import LINKS_PER_IMAGE, add_edited_images, add_edited_others
from cbir.pipelines.dedup.groups import stage_groups
from cbir.pipelines.dedup.members import verify_components
from cbir.pipelines.dedup.overlap import choose_keepers
from cbir.pipelines.dedup.self_join import find_components
from cbir.pipelines.job import Job, JobSummary
from cbir.pipelines.listing import list_images
from cbir.pipelines.match.shuffle import create_matcher
from cbir.store.snapshot import Snapshot


@dataclass(frozen=True)
class DuplicatesSummary(JobSummary):
    snapshot: int
    groups: int
    copies: int  # the rows with keep = false
    saving: int  # their bytes
    edited: int  # the rows whose relation is `edited`
    stale: int  # indexed files that have a copy, and are missing or changed since indexing
    ignored: int
    skipped: pa.Table = field(repr=False)  # the path and reason of each unreadable file of OTHER
    preview: pa.Table = field(repr=False)  # the first rows of the first groups
    ignored_containers: int = 0  # those among `ignored` that `containers` would read
    matched: int = 0  # the images of OTHER that are in a group, whatever their `keep`

    def to_dict(self) -> dict[str, Any]:
        return (
            {
                "snapshot": self.snapshot,
                "groups": self.groups,
                "copies": self.copies,
                "saving": self.saving,
                "stale": self.stale,
                "ignored": self.ignored,
                "skipped": len(self.skipped),
            }
            | super().to_dict()
            | {
                "edited": self.edited,
                "ignored_containers": self.ignored_containers,
                "matched": self.matched,
            }
        )


def run_dedup(
    job: Job,
    snapshot: Snapshot,
    output_location: Location,
    *,
    against: Location | None,
    where: str | tuple[str, ...],
    edited: bool = False,
    reads_containers: bool = False,
) -> DuplicatesSummary:
    if not snapshot.has_images:
        raise CbirError(
            f"{snapshot.directory.location} holds vectors, and copies are confirmed on pixels; "
            "give an index of images"
        )
    searcher = create_searcher(
        snapshot, SearchOptions(k=CANDIDATE_COUNT, rerank="none", where=where)
    )
    matcher = create_matcher(snapshot, LINKS_PER_IMAGE, where) if edited else None
    output = JobOutput(open_directory(output_location), "duplicates")
    output.check_directory()
    other = (
        None
        if against is None
        else open_query_images(snapshot, against, output.directory, reads_containers)
    )
    skipped, listing = SKIPPED_QUERY.empty_table(), None
    with job.open_executor(), output.clean_up_staged_files():
        if other:
            listing = list_images(job, other)
            routed = route_image_source(job, searcher, other, listing, with_thumbnails=True)
            require_queries(routed.query_count, routed.skipped, other.name, "image")
            matches = find_matches(job, searcher, routed, other)
            members = choose_keepers(job, matches, snapshot, other, listing, routed.query_count)
            if matcher:
                members = add_edited_others(job, matcher, members, other, listing)
            skipped = routed.skipped
        else:
            members = verify_components(job, snapshot, find_components(job, searcher))
            if matcher:
                members = add_edited_images(job, matcher, members)
        groups = stage_groups(job, members, output)
        job.start_stage("publish")
        output.publish_results(groups.file_names, skipped)
    return DuplicatesSummary(
        snapshot=snapshot.manifest.snapshot_number,
        groups=groups.group_count,
        copies=groups.copy_count,
        saving=groups.saved_bytes,
        edited=groups.edited_count,
        matched=groups.other_count,
        stale=members.stale_count,
        ignored=listing.counts["ignored"] if listing else 0,
        ignored_containers=listing.ignored_container_count if listing else 0,
        skipped=skipped,
        preview=groups.preview,
        **job.summarize_stages(),
    )
