"""JPEG thumbnails, encoded from the decoded pixels so that they contain no source metadata."""

import base64
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from cbir.errors import CbirError
from cbir.index import Index
from cbir.report.budget import (
    PictureLimits,
    allocate_limits,
    encode_within_limits,
    get_thumbnail_limits,
)
from cbir.sources.loading import ImageInput, MemberReader, open_image
from cbir.store import originals
from cbir.store.originals import ImageFile

__all__ = ["Card", "ImageFile", "ThumbnailSet", "get_image_file"]

MAX_CARD_COUNT = 600  # per page
_MIN_DISPLAY_SIDE = 480  # in CSS pixels, so that an enlargement is no smaller than its card
_MAX_THREAD_COUNT = 8  # each thread may have a full-size decoded image in memory


@dataclass(frozen=True, eq=False)
class Card:
    """A thumbnail and its caption. If `source` is None, as for a vector, only the caption."""

    source: ImageFile | ImageInput | None
    name: str
    label: str | None = None
    note: str = ""
    badge: str = ""
    variant: str = ""  # a CSS class: "positive", "neutral", "negative" or "text"
    has_priority: bool = False  # gets a larger share of the page's byte budget
    outline: tuple[int, ...] | None = None  # left, top, right, bottom in the image's pixels


class Thumbnail(NamedTuple):
    element_id: str
    data_uri: str
    width: int
    height: int
    image_width: int  # of the original, which `Card.outline` refers to

    @property
    def display_size(self) -> tuple[int, int]:
        """The (width, height) of the enlargement, in CSS pixels."""
        scale = max(_MIN_DISPLAY_SIDE / max(self.width, self.height), 1)
        return round(self.width * scale), round(self.height * scale)

    def scale_box(self, box: tuple[int, ...]) -> list[float]:
        """Convert `box` from the pixels of the original to those of the thumbnail."""
        return [round(edge * self.width / self.image_width, 1) for edge in box]


class ThumbnailSet:
    """The thumbnails of `cards`, one per source.

    If `is_enlargeable`, they have the resolution that the page's byte budget allows. `shared` maps
    the ids of those that several cards use, and `failure_count` counts unreadable sources.
    """

    def __init__(self, index: Index, cards: Iterable[Card], is_enlargeable: bool = True) -> None:
        self.is_enlargeable = is_enlargeable
        cards = sorted(
            (card for card in cards if card.source is not None), key=attrgetter("has_priority")
        )
        cards_by_key = {_get_cache_key(card): card for card in cards}  # priority cards come last
        priority_flags = [card.has_priority for card in cards_by_key.values()]
        limits = (
            allocate_limits(priority_flags)
            if is_enlargeable
            else map(get_thumbnail_limits, priority_flags)
        )
        limits_by_card = dict(zip(cards_by_key.values(), limits, strict=True))
        with ThreadPoolExecutor(min(_MAX_THREAD_COUNT, 2 * (os.cpu_count() or 1))) as pool:
            thumbnails = _create_thumbnails(index, limits_by_card, pool)
        self._thumbnails_by_key = {key: thumbnails.get(card) for key, card in cards_by_key.items()}
        used_thumbnails = list(filter(None, map(self.get_thumbnail, cards)))
        use_counts = Counter(thumbnail.element_id for thumbnail in used_thumbnails)
        self.shared = {
            thumbnail.element_id: thumbnail
            for thumbnail in used_thumbnails
            if use_counts[thumbnail.element_id] > 1
        }
        self.has_pictures = bool(used_thumbnails)
        self.failure_count = list(self._thumbnails_by_key.values()).count(None)

    def get_thumbnail(self, card: Card) -> Thumbnail | None:
        """Return None if the `source` of `card` is None or unreadable."""
        return None if card.source is None else self._thumbnails_by_key[_get_cache_key(card)]


def get_image_file(index: Index, path: str) -> ImageFile | None:
    return originals.get_source_file(index.snapshot, path)


def _get_cache_key(card: Card) -> object:
    if isinstance(card.source, ImageFile):
        return card.source.directory.location, card.source.path
    return id(card.source)  # an array is not hashable


def _create_thumbnails(
    index: Index, limits_by_card: dict[Card, PictureLimits], pool: ThreadPoolExecutor
) -> dict[Card, Thumbnail | None]:
    files = {card: card.source for card in limits_by_card if isinstance(card.source, ImageFile)}
    paths = [file.path for file in files.values() if file.snapshot]
    stored = originals.read_stored_thumbnails(index.row_reader, paths) if paths else {}
    cards_by_file = defaultdict(list)
    for card, file in zip(files, pool.map(originals.locate_member, files.values()), strict=True):
        # The path of an image that was indexed from bytes may be that of an unrelated file.
        has_stored_copy = file.snapshot and file.path in stored
        cards_by_file[
            file._replace(hash=stored[file.path].hash) if has_stored_copy else file
        ].append(card)

    def create_group_thumbnails(group: list[ImageFile]) -> dict[Card, Thumbnail | None]:
        thumbnails = {}
        for file, content in zip(group, originals.read_files(group), strict=True):
            for card in cards_by_file[file]:
                if content is not None:
                    thumbnails[card] = _create_thumbnail(content, limits_by_card[card])
                elif file.snapshot and (thumbnail := stored.get(file.path)):
                    pixels = thumbnail.restore_shape(
                        get_thumbnail_limits(card.has_priority).max_side
                    )
                    thumbnails[card] = _create_thumbnail(
                        pixels, limits_by_card[card], image_width=thumbnail.width
                    )
        return thumbnails

    def create_query_thumbnail(card: Card) -> dict[Card, Thumbnail | None]:
        source = card.source
        if source is None or isinstance(source, ImageFile):
            return {}
        return {card: _create_thumbnail(source, limits_by_card[card], index.snapshot.read_member)}

    results = chain(
        pool.map(create_group_thumbnails, originals.group_files(cards_by_file)),
        pool.map(create_query_thumbnail, limits_by_card),
    )
    return {card: thumbnail for result in results for card, thumbnail in result.items()}


def _create_thumbnail(
    source: ImageInput,
    limits: PictureLimits,
    read_indexed: MemberReader | None = None,
    image_width: int = 0,
) -> Thumbnail | None:
    """`image_width` is that of the original, if `source` is not the original."""
    try:
        decoded = open_image(source, (limits.max_side, 1), read_indexed=read_indexed)
    except CbirError, OSError:
        return None
    jpeg_bytes, size = encode_within_limits(decoded.pixels, limits)
    data_uri = "data:image/jpeg;base64," + base64.b64encode(jpeg_bytes).decode()
    element_id = "t" + hashlib.sha256(jpeg_bytes).hexdigest()[:16]
    return Thumbnail(element_id, data_uri, *size, image_width or decoded.width)
