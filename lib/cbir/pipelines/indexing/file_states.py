"""The rules that decide, for one partition of paths, what to decode, to skip and to retain."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbir.arrays import Ints
from cbir.errors import CbirError
from cbir.executors.base import Tables, pad_columns
from cbir.pipelines.listing import REJECTED_STATUSES
from cbir.pipelines.operations import Column, has_value, join_keys, set_columns
from cbir.sources.containers.names import iterate_ancestors
from cbir.sources.exclusion import NO_EXCLUSION, Exclusion
from cbir.store import layout, schema
from cbir.store.hashing import compute_ids

FILE_STATE = pa.schema(
    [
        *schema.JOURNAL,
        ("modified", pa.float64()),
        ("link", pa.bool_()),
        schema.MEMBERS.field("locator"),
        ("state", pa.string()),
    ]
)

# The values of `state`. `recall_files` sets the first five, and `resolve_files` the last five.
UNKNOWN = "unknown"  # a listed file that has to be read
SUPERSEDED = "superseded"  # an indexed row whose file version is no longer listed
REJECTED = "rejected"  # the listing could not reach the file, or it cannot be an image
FAILED = "failed"  # the file could not be read or decoded
DESCRIBED = "described"
RETAINED = "retained"  # an indexed row whose file is unreachable, perhaps only for now
MASKED = "masked"  # a `FAILED` file that has a `RETAINED` row
SKIPPED_STATES = (REJECTED, FAILED)

_VERSION_COLUMNS = schema.FILE_VERSION.names
_RESULT_COLUMNS = [*schema.CONTENT.names, *schema.FAILURE.names]


def recall_files(
    listing: pa.Table,
    indexed: pa.Table,
    skipped: pa.Table,
    journals: pa.Table,
    has_old_decoder: bool,
    needs_keypoints: bool = False,
) -> Tables:
    """Give each listed file the result that the index or `journals` record for its version.

    With `has_old_decoder`, files that were skipped, or that are not JPEG, are read again.
    With `needs_keypoints`, so are those without keypoints, which keep the `part` that they have.
    """
    files = listing.filter(has_value(listing["status"], "image"))
    is_valid = (
        np.isin(indexed["format"], ["JPEG"]) if has_old_decoder else np.ones(len(indexed), bool)
    )
    is_complete = is_valid & ~_lacks_keypoints(indexed, needs_keypoints)
    results = pa.concat_tables(
        pad_columns(table, schema.JOURNAL)
        for table in (
            indexed.filter(is_complete),
            _drop_retryable(skipped[:0] if has_old_decoder else skipped),
            _drop_retryable(journals).sort_by([("part", "ascending"), ("row", "ascending")]),
            indexed.filter(is_valid & ~is_complete),
        )
    )
    recalled = _attach_results(files, results)
    is_incomplete = _lacks_keypoints(recalled, needs_keypoints)
    yield set_columns(recalled, state=pc.if_else(is_incomplete, UNKNOWN, recalled["state"]))

    is_listed = pc.is_in(join_keys(indexed, _VERSION_COLUMNS), join_keys(files, _VERSION_COLUMNS))
    yield _set_state(indexed.filter(~(np.asarray(is_listed, bool) & is_complete)), SUPERSEDED)

    rejected = listing.filter(has_value(listing["status"], *REJECTED_STATUSES))
    yield _set_state(
        set_columns(rejected, retry=has_value(rejected["status"], "unreachable")), REJECTED
    )


def resolve_files(
    files: pa.Table,
    journals: pa.Table,
    rejected_directory_ids: Ints,
    exclusion: Exclusion = NO_EXCLUSION,
) -> Tables:
    """Give the `UNKNOWN` files their results from `journals`, and retain what is unreachable.

    `rejected_directory_ids` holds the `compute_ids` of the rejected paths that may be directories.
    """
    unknown, superseded = (
        files.filter(has_value(files["state"], s)) for s in (UNKNOWN, SUPERSEDED)
    )
    known = files.filter(has_value(files["state"], DESCRIBED, FAILED, REJECTED))
    current = pa.concat_tables([known, _attach_results(unknown, journals)])
    if unresolved := current.filter(has_value(current["state"], UNKNOWN)):
        # A lost executor's listing was recomputed. The file must not be taken for removed.
        raise CbirError(
            f"{unresolved['path'][0]} changed while it was being read, so nothing was committed; "
            "run this again"
        )
    described = current.filter(has_value(current["state"], DESCRIBED))
    skipped = current.filter(has_value(current["state"], FAILED, REJECTED))

    missing = superseded.filter(pc.invert(pc.is_in(superseded["path"], described["path"])))
    is_unreachable = pc.is_in(missing["path"], skipped.filter(skipped["retry"])["path"])
    is_retained = np.asarray(is_unreachable, bool) | _is_inside(
        missing["path"], rejected_directory_ids
    )
    retained = missing.filter(is_retained)
    if exclusion:
        paths = retained["path"].to_pylist()
        retained = retained.filter(
            np.array([not exclusion.find_glob(path) for path in paths], bool)
        )
    yield described
    yield _set_state(retained, RETAINED)
    has_row = pc.is_in(skipped["path"], retained["path"])
    yield _set_state(skipped.filter(pc.and_(has_row, has_value(skipped["state"], FAILED))), MASKED)
    # Every run lists a rejected file again, so it is stored as retryable.
    is_retryable = pc.or_kleene(skipped["retry"], has_value(skipped["state"], REJECTED))
    yield set_columns(skipped, retry=is_retryable).filter(pc.invert(has_row))


def predict_results(files: pa.Table) -> pa.Table:
    """Return journal rows for a dry run, in which each of the `UNKNOWN` `files` decodes.

    A file without a `hash` has other content than any superseded row.
    """
    placeholders = join_keys(files, _VERSION_COLUMNS).cast(pa.binary())
    return set_columns(files, hash=pc.coalesce(files["hash"], placeholders))


def count_skipped(state_counts: Counter[str]) -> int:
    return sum(state_counts[state] for state in SKIPPED_STATES)


def find_new_reasons(skipped: pa.Table, previous: pa.Table) -> Tables:
    """Yield the rows of `skipped` whose path and reason are not in `previous`."""
    keys, previous_keys = (join_keys(table, ["path", "reason"]) for table in (skipped, previous))
    yield skipped.filter(pc.invert(pc.is_in(keys, previous_keys)))


def _attach_results(files: pa.Table, results: pa.Table) -> pa.Table:
    """Join `files` to the first of `results` that has the same version, and set `state`."""
    indices = pc.index_in(join_keys(files, _VERSION_COLUMNS), join_keys(results, _VERSION_COLUMNS))
    columns = {name: results[name].take(indices) for name in _RESULT_COLUMNS}
    state = pc.if_else(columns["reason"].is_valid(), FAILED, DESCRIBED)
    state = pc.if_else(indices.is_valid(), state, UNKNOWN)
    return pad_columns(set_columns(files, **columns, state=state), FILE_STATE)


def _lacks_keypoints(rows: pa.Table, needs_keypoints: bool) -> NDArray[np.bool_]:
    has_keypoints = pc.match_substring(rows["part"], layout.KEYPOINTS_TAG).fill_null(True)
    return ~np.asarray(has_keypoints, bool) & needs_keypoints


def _drop_retryable(results: pa.Table) -> pa.Table:
    return results.filter(pc.invert(results["retry"].fill_null(False)))


def _set_state(rows: pa.Table, state: str) -> pa.Table:
    return pad_columns(set_columns(rows, state=state), FILE_STATE)


def _is_inside(paths: Column, directory_ids: Ints) -> NDArray[np.bool_]:
    """Return whether any ancestor directory of each path has one of `directory_ids`."""
    is_inside = np.zeros(len(paths), bool)
    if len(directory_ids):
        pairs = [
            (index, ancestor)
            for index, path in enumerate(paths.to_pylist())
            for ancestor in iterate_ancestors(path)
        ]
        indices = np.array([index for index, _ in pairs], np.int64)
        ancestor_ids = compute_ids(pa.array([ancestor for _, ancestor in pairs], pa.string()))
        is_inside[indices[np.isin(ancestor_ids, directory_ids)]] = True
    return is_inside
