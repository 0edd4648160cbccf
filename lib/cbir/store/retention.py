"""Decide which snapshots a vacuum expires. No single corrupt value can make one expire early."""

import time
from datetime import datetime

from cbir.store.manifest import Manifest

CLOCK_SKEW_SECONDS = 15 * 60  # the maximum that S3 accepts between client and server
_SECONDS_PER_DAY = 86_400


def select_expired(
    modified_times: dict[int, float], manifests: dict[int, Manifest], keep_days: float | None
) -> set[int]:
    """Return the numbers of the snapshots that were superseded over the retention period ago.

    `modified_times` has the modification time of each unexpired manifest file, and `manifests`
    has those that are valid, always including the newest. If `keep_days` is None, a snapshot's
    period is the longer of its own setting and the newest snapshot's.
    """
    newest = manifests[max(modified_times)]
    superseded_time = now = time.time()
    expired_numbers = set()
    for number in sorted(modified_times, reverse=True):
        manifest = manifests.get(number)
        stored_days = max(newest.settings.keep_days, (manifest or newest).settings.keep_days)
        retention_days = stored_days if keep_days is None else keep_days
        if manifest is not newest and superseded_time <= now - retention_days * _SECONDS_PER_DAY:
            expired_numbers.add(number)
        superseded_time = min(superseded_time, _get_commit_time(modified_times[number], manifest))
    return expired_numbers


def _get_commit_time(modified_time: float, manifest: Manifest | None) -> float:
    """Return the later of `created_at` and `modified_time` minus the allowed clock skew."""
    if manifest is None:
        return modified_time
    created_time = datetime.fromisoformat(manifest.created_at).timestamp()
    return max(created_time, modified_time - CLOCK_SKEW_SECONDS)
