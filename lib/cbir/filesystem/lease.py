"""Mutual exclusion among the publishers of one directory, with no conditional write.

A contender writes a lease file, lists the directory, and holds the lease if it sees no other. Of
two contenders, at least one sees the other's file. A lease is revoked by deleting its file, so a
holder must commit by moving that file: the move fails if the holder was slow rather than killed.
"""

import random
import time

from cbir.filesystem import Directory

TIMEOUT_SECONDS = 30.0
POLL_SECONDS = 0.5


def acquire_lease(directory: Directory, lease_name: str) -> None:
    """Block until `lease_name` is the only `.lease` file in `directory`.

    Other leases are revoked once they, and the top-level names, are unchanged for
    `TIMEOUT_SECONDS`. A live holder changes those names with each file that it publishes.
    """
    previous_names, deadline = set[str](), 0.0
    while True:
        names = _list_watched_names(directory)
        leases = _select_leases(names)
        if not leases:
            directory.write(lease_name, b"")
            if _select_leases(_list_watched_names(directory)) == {lease_name}:
                return
            directory.delete([lease_name])
        elif names != previous_names:
            previous_names, deadline = names, time.monotonic() + TIMEOUT_SECONDS
        elif time.monotonic() >= deadline:
            directory.delete(leases)
            continue
        time.sleep(random.uniform(0, 2 * POLL_SECONDS))  # jitter separates tied contenders


def _list_watched_names(directory: Directory) -> set[str]:
    names = {entry.name for entry in directory.list()}
    return {name for name in names if "/" not in name} | _select_leases(names)


def _select_leases(names: set[str]) -> set[str]:
    return {name for name in names if name.endswith(".lease")}
