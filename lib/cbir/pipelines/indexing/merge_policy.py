"""Choose the stored files that an update merges into its new ones.

An update writes at most one file for each segment. That file holds the segment's new rows, and the
live rows of any number of its newest files, which it replaces. If it replaces them all, it is the
new base file; otherwise it is a delta.
"""

from collections.abc import Mapping
from typing import NamedTuple

from cbir.store.file_list import ListedFile
from cbir.store.segments import SegmentKey

# The rows that an update writes, new and merged, for each row that changed.
WRITE_BUDGET_FACTOR = 2.4
# A merge exceeds the budget only to keep a segment's files within this count, and its deleted rows
# within its live rows.
MAX_SEGMENT_FILE_COUNT = 12

_FILE_READ_COST = 200  # opening a file takes as long as reading this many rows
_MIN_SAVING_FRACTION = 0.25  # of the rows that a merge copies


class _Merge(NamedTuple):
    priority: float
    key: SegmentKey
    file_count: int  # of the segment's newest files
    copied_count: int  # their live rows
    saving: int  # in each later read of the segment, in rows
    is_within_limits: bool


def choose_files_to_merge(
    segments: Mapping[SegmentKey, list[ListedFile]],
    new_counts: Mapping[SegmentKey, int],
    change_count: int,
) -> list[ListedFile]:
    """Return the files to merge.

    `segments` has each segment's files, oldest first, with this update's deletions applied. Each
    has a live row. `new_counts` has the rows that each segment gains.
    """
    selected_merges: dict[SegmentKey, _Merge] = {}
    optional_merges = []
    for key, files in segments.items():
        merges = _list_merges(key, files, new_counts.get(key, 0))
        if merges[0].is_within_limits:
            selected_merges[key] = merges[0]
        else:
            selected_merges[key] = max(merge for merge in merges if merge.is_within_limits)
        optional_merges += [
            merge
            for merge in merges
            if merge.is_within_limits and merge.saving >= _MIN_SAVING_FRACTION * merge.copied_count
        ]

    budget = WRITE_BUDGET_FACTOR * change_count - sum(new_counts.values())
    budget -= sum(merge.copied_count for merge in selected_merges.values())
    for merge in sorted(optional_merges, reverse=True):
        extra_count = merge.copied_count - selected_merges[merge.key].copied_count
        if 0 < extra_count <= budget:
            selected_merges[merge.key] = merge
            budget -= extra_count
    return [
        file
        for key, merge in selected_merges.items()
        for file in segments[key][::-1][: merge.file_count]
    ]


def _list_merges(key: SegmentKey, files: list[ListedFile], new_count: int) -> list[_Merge]:
    """Return the merge of the newest 0, 1, 2, … and all of `files`. The last is within limits."""
    live_count = new_count + sum(file.live_count for file in files)
    deleted_count = sum(file.deleted_count for file in files)
    is_valid = len(files) + bool(new_count) <= MAX_SEGMENT_FILE_COUNT
    merges = [_Merge(0, key, 0, 0, 0, is_valid and deleted_count <= live_count)]
    copied_count = purged_count = 0
    for file_count, file in enumerate(reversed(files), 1):
        copied_count += file.live_count
        purged_count += file.deleted_count
        saved_file_count = file_count if new_count else file_count - 1
        saving = _FILE_READ_COST * saved_file_count + purged_count
        # Ranking by the saving alone would copy the newest delta again in every run.
        priority = max(saved_file_count, 1) * saving / copied_count
        is_valid = (
            len(files) - file_count < MAX_SEGMENT_FILE_COUNT
            and deleted_count - purged_count <= live_count
        )
        merges.append(_Merge(priority, key, file_count, copied_count, saving, is_valid))
    return merges
