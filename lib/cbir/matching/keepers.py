"""Split nominated files into groups, each with a keeper that covers every other member."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from cbir.arrays import Floats
from cbir.images.attributes import Attributes
from cbir.images.frames import PREVIEW_SIDE, Frame, ImageFile
from cbir.matching.coverage import (
    FileRecord,
    covers_attributes,
    covers_pixels,
    may_cover_size,
    may_replace,
)
from cbir.matching.fidelity import is_encoding_of, is_finer

type FileLoader = Callable[[FileRecord], ImageFile | None]

_MAX_CANDIDATES = 32  # keepers whose attributes are checked for one file
_MAX_COMPARISONS = 4  # of pixels, for one file
_MAX_SMALL_SET_COMPARISONS = 12
_SMALL_SET_SIZE = 30
_MIN_REENCODED_SIZE_RATIO = 1.02  # of a re-encoded file's bytes to its source's
_SKETCH_LENGTH = 512
_SKETCH_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), PREVIEW_SIDE**2)


@dataclass
class _Group:
    keeper: FileRecord
    attributes: Attributes
    copies: list[FileRecord] = field(default_factory=list)
    unverified: list[FileRecord] = field(default_factory=list)  # copies of an earlier keeper


def get_sort_key(file: FileRecord) -> tuple[Any, ...]:
    """Return a key that sorts the likeliest keeper first, from fields that need no decoding."""
    content = -file.pixel_count, -len(file.sidecars), not file.is_from_camera
    return (
        file.availability,
        file.is_symlink,
        bool(file.locator),
        *content,
        *_get_tie_breakers(file),
    )


def _get_tie_breakers(file: FileRecord) -> tuple[Any, ...]:
    return file.is_reached_by_link, file.modified, -file.file_size, len(file.path), file.path


def group_files(files: Iterable[FileRecord], load_file: FileLoader) -> Iterator[list[FileRecord]]:
    """Yield each keeper followed by its copies. A file with no copy forms a group alone.

    `load_file` returns a file's content, or None if it cannot be read or decoded. Such a file is
    grouped by its hash only.
    """
    identical_files = _group_identical_files(sorted(files, key=get_sort_key))
    if len({file.hash for file in identical_files}) == 1:
        yield from identical_files.values()
        return
    pending = list(identical_files)
    while pending:
        groups, undecodable = _assign_files(pending, load_file)
        yield from (identical_files[file] for file in undecodable)
        pending = []
        for group in groups:
            for file in group.unverified:
                is_covered = covers_file(group.keeper, file, load_file)
                (group.copies if is_covered else pending).append(file)
            members = group.keeper, *group.copies
            yield [file for member in members for file in identical_files[member]]
        pending.sort(key=get_sort_key)


def covers_file(keeper: FileRecord, copy: FileRecord, load_file: FileLoader) -> bool:
    """Return whether deleting `copy` loses no content, provided that `keeper` is retained."""
    if not may_replace(keeper, copy) or not may_cover_size(keeper, copy):
        return False
    if keeper.hash == copy.hash:
        return True
    if not ((keeper_content := load_file(keeper)) and (copy_content := load_file(copy))):
        return False
    return covers_attributes(keeper_content.attributes, copy_content.attributes) and covers_pixels(
        keeper_content, copy_content
    )


def is_same_image(first: FileRecord, second: FileRecord, load_file: FileLoader) -> bool:
    """Return whether the pixels of either file derive from the other's, ignoring other content."""
    if first.hash == second.hash:
        return True
    if not ((a := load_file(first)) and (b := load_file(second))):
        return False
    capture_times = {a.attributes.capture_time, b.attributes.capture_time} - {None}
    if len(capture_times) > 1 or a.attributes.frame_count != b.attributes.frame_count:
        return False
    return covers_pixels(b, a) or covers_pixels(a, b)


def _group_identical_files(files: list[FileRecord]) -> dict[FileRecord, list[FileRecord]]:
    """Map the best of each set of byte-identical files to the set. `files` are sorted."""
    groups: dict[FileRecord, list[FileRecord]] = {}
    keepers_by_hash: dict[bytes, list[FileRecord]] = {}
    for file in files:
        keepers = keepers_by_hash.setdefault(file.hash, [])
        candidates = keepers[:_MAX_CANDIDATES]
        keeper = next((other for other in candidates if may_replace(other, file)), file)
        if keeper is file:
            keepers.append(file)
        groups.setdefault(keeper, []).append(file)
    return groups


def _assign_files(
    files: list[FileRecord], load_file: FileLoader
) -> tuple[list[_Group], list[FileRecord]]:
    """Add each file to the group of a keeper that resembles it, or start a group with it.

    Returns the groups, and the files that cannot be loaded.
    """
    groups: list[_Group] = []
    undecodable = []
    is_small = len(files) <= _SMALL_SET_SIZE
    max_comparisons = _MAX_SMALL_SET_COMPARISONS if is_small else _MAX_COMPARISONS
    sketches = np.empty((len(files), _SKETCH_LENGTH), np.float32)
    for file in files:
        if (content := load_file(file)) is None:
            undecodable.append(file)
            continue
        sketch = _compute_sketch(content.primary_frame)
        indices = _find_nearest_sketches(sketches[: len(groups)], sketch)
        comparisons = _iterate_comparisons(file, content, (groups[i] for i in indices), load_file)
        for group, keeper, copy in islice(comparisons, max_comparisons):
            if not covers_file(keeper, copy, load_file):
                continue
            if keeper is file:
                group.unverified += group.copies
                group.keeper, group.attributes, group.copies = file, content.attributes, []
            group.copies.append(copy)
            break
        else:
            sketches[len(groups)] = sketch
            groups.append(_Group(file, content.attributes))
    return groups, undecodable


def _iterate_comparisons(
    file: FileRecord, content: ImageFile, groups: Iterable[_Group], load_file: FileLoader
) -> Iterator[tuple[_Group, FileRecord, FileRecord]]:
    """Yield each (group, keeper, copy) that passes all but the pixel check, the preferred first."""
    for group in groups:
        pair = (group.keeper, group.attributes), (file, content.attributes)
        comparisons = [
            (group, keeper, copy)
            for (keeper, keeper_attributes), (copy, copy_attributes) in (pair, pair[::-1])
            if may_replace(keeper, copy)
            and may_cover_size(keeper, copy)
            and covers_attributes(keeper_attributes, copy_attributes)
        ]
        is_mutual = len(comparisons) == 2
        if is_mutual and _is_preferred(file, content, group.keeper, load_file(group.keeper)):
            comparisons.reverse()
        yield from comparisons


def _is_preferred(
    file: FileRecord, content: ImageFile, other: FileRecord, other_content: ImageFile | None
) -> bool:
    """Return whether `file` is a better keeper than `other`, assuming each covers the other."""
    if other_content is None:
        return True
    if content.size != other_content.size:  # then the larger is an enlargement, or barely larger
        return file.pixel_count < 0.9 * other.pixel_count
    frame, other_frame = content.primary_frame, other_content.primary_frame
    if abs(frame.thumbnail.mean() - other_frame.thumbnail.mean()) < 2:  # neither was brightened
        if _is_source_of(content, other_content):
            return True
        if _is_source_of(other_content, content):
            return False
        if (is_better := is_finer(frame, other_frame)) != is_finer(other_frame, frame):
            return is_better
    return _get_tie_breakers(file) < _get_tie_breakers(other)


def _is_source_of(file: ImageFile, other: ImageFile) -> bool:
    """Return whether `other` re-encodes `file`, and so is no better even if finer quantized.

    Of two JPEGs, the finer always re-encodes to the coarser, so only a larger `other` is tested.
    """
    frame, other_frame = file.primary_frame, other.primary_frame
    is_larger = len(other.data) > _MIN_REENCODED_SIZE_RATIO * len(file.data)
    has_unknown_step = frame.encoding.quantization_step is None
    return (is_larger or has_unknown_step) and is_encoding_of(other_frame, frame)


def _compute_sketch(frame: Frame) -> Floats:
    """Project `frame.preview` to a unit vector whose distances resolve one changed word."""
    levels = frame.preview.ravel() - frame.preview.mean()
    sketch = (levels * _SKETCH_SIGNS).reshape(-1, _SKETCH_LENGTH).sum(axis=0)
    return np.asarray(sketch / (np.linalg.norm(sketch) + 1e-6))


def _find_nearest_sketches(sketches: Floats, sketch: Floats) -> list[int]:
    """Return the indices of the `_MAX_CANDIDATES` nearest `sketches`, the nearest first."""
    indices = np.arange(len(sketches))
    if len(sketches) > _MAX_CANDIDATES:
        indices = np.argpartition(sketches @ -sketch, _MAX_CANDIDATES)[:_MAX_CANDIDATES]
    distances = np.square(sketches[indices] - sketch).sum(axis=1)
    return indices[np.argsort(distances, kind="stable")].tolist()  # type: ignore[no-any-return]
