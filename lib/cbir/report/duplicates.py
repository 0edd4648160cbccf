"""The page of `cbir duplicates`."""

from dataclasses import replace
from itertools import accumulate, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa
from jinja2.filters import do_filesizeformat as format_file_size

from cbir.filesystem import Directory, open_directory
from cbir.index import Index
from cbir.report.rendering import get_basename, render_template
from cbir.report.thumbnails import MAX_CARD_COUNT, Card, ImageFile, get_image_file
from cbir.sources.containers.members import Locator

MAX_CARDS_PER_GROUP = 12
# An equal share of the byte budget keeps a scanned document legible up to this number of cards.
_MAX_EQUAL_SHARE_CARD_COUNT = 240
_PRIORITY_CARD_COUNT = 100  # on a longer page


class GroupView(NamedTuple):
    number: int
    member_count: int
    reclaimable_bytes: int
    cards: list[Card]


def render_duplicates_page(
    index: Index, groups: pa.Table, totals: tuple[int, int, int], against: str | None = None
) -> str:
    """Return a page that shows each duplicate group, with its keeper marked.

    `groups` has a row per member, in display order, with the columns `group`, `path`, `keep`,
    `identical`, `width`, `height` and `file_size`, and the whole group's `members` (a count) and
    `saving` (bytes). It may be truncated to the first groups and their first members; `totals` is
    the untruncated (group count, copy count, reclaimable bytes). With `against`, the paths of the
    copies, and of rows whose `side` is "other", are relative to that directory, and a member of
    a container has its `locator`.
    """
    against_directory = open_directory(against) if against else None
    group_views, card_count = [], 0
    rows = (row for batch in groups.to_batches(MAX_CARD_COUNT) for row in batch.to_pylist())
    for number, group_rows in groupby(rows, itemgetter("group")):
        members = list(islice(group_rows, MAX_CARDS_PER_GROUP))
        card_count += len(members)
        if card_count > MAX_CARD_COUNT:
            break
        cards = [_create_member_card(index, member, against_directory) for member in members]
        if len({member.get("label") for member in members} - {None}) > 1:
            cards = [
                replace(card, label=m["label"]) for card, m in zip(cards, members, strict=True)
            ]
        group_views.append(GroupView(number, members[0]["members"], members[0]["saving"], cards))
    group_views = prioritize_groups(group_views)
    return render_template(
        "duplicates.html",
        index,
        (card for group in group_views for card in group.cards),
        groups=group_views,
        totals=totals,
        has_edits="relation" in groups.column_names
        and "edited" in groups["relation"].unique().to_pylist(),
        against_name=against_directory and get_basename(against_directory.location),
    )


def prioritize_groups(groups: list[GroupView]) -> list[GroupView]:
    """Give priority to every group or, on a long page, to the first groups."""
    card_counts = list(accumulate(len(group.cards) for group in groups))
    is_short_page = max(card_counts, default=0) <= _MAX_EQUAL_SHARE_CARD_COUNT
    return [
        group._replace(cards=[replace(card, has_priority=True) for card in group.cards])
        if is_short_page or card_count <= _PRIORITY_CARD_COUNT
        else group
        for group, card_count in zip(groups, card_counts, strict=True)
    ]


def _create_member_card(
    index: Index, member: dict[str, Any], against_directory: Directory | None
) -> Card:
    path = member["path"]
    file_size = format_file_size(member["file_size"] or 0)
    note = f"{member['width']} × {member['height']} · {file_size}" if member["width"] else ""
    source: ImageFile | None
    if against_directory and (not member["keep"] or member.get("side") == "other"):
        source = ImageFile(
            against_directory, path, locator=Locator.from_dict(member.get("locator"))
        )
        keeper_badge = "✓ Keep: holds more"
    else:
        source = get_image_file(index, path)
        keeper_badge = "✓ In the index" if against_directory else "✓ Keep"
    if member.get("relation") == "edited":
        return Card(source, path, note=note, badge="Edited: keep", variant="neutral")
    if member["keep"]:
        return Card(source, path, note=note, badge=keeper_badge, variant="positive")
    return Card(source, path, note=note, badge="Identical" if member["identical"] else "Copy")
