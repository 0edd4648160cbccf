"""Resolve a table's paths to image paths, across base directories, separators and Unicode forms."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import NamedTuple

from cbir.errors import CbirError
from cbir.filesystem import Directory, open_directory
from cbir.sources.listing import ListingEntry, stat_image_path

# What a written path is resolved against, in order of preference.
SOURCE_BASE, TABLE_BASE, PREFIX_BASE = range(3)

_MAX_MIXED_FORMS = 64
_SOURCE_NAME_STYLE = "SOURCE/"  # a relative path whose first component is the source's name
_RELATIVE_STYLES = ("", "../", _SOURCE_NAME_STYLE)
_STYLE_PATTERN = re.compile(r"(?:\.\./|/|[A-Za-z][A-Za-z0-9+.-]*:/)?")


class Interpretation(NamedTuple):
    """One image path that a path in a table may refer to."""

    path: str
    style: str  # how the written path starts: a relative style, "/", a drive or a URL scheme
    base: int
    prefix: str  # for `PREFIX_BASE`, the directory that is assumed to be the source
    is_inexact: bool  # whether the written path could also refer to another file


class BaseMatches(NamedTuple):
    """How many of a table's paths of one style match an image under one base."""

    style: str
    base: int
    prefix: str
    match_count: int
    example_path: str  # one of those paths, as written


def stat_listed_path(directory: Directory, root: str, written_path: str) -> list[ListingEntry]:
    """Return the entries for `written_path` of a path list, with paths relative to `root`.

    The file gets one entry, under its name in storage. A variant of the path whose stat failed
    also gets an `unreachable` entry, so that an image indexed under it is not removed.
    """
    # On most systems a name may contain a literal backslash.
    paths = [
        _make_relative(root, _normalize_path(path))
        for path in (written_path.replace("\\", "/"), written_path)
    ]
    candidates = dict.fromkeys(
        form for path in paths[::-1] for form in _generate_unicode_forms(path)
    )
    unreachable_entries: list[ListingEntry] = []
    missing_entries: dict[str, ListingEntry] = {}
    for candidate in candidates:
        entry = stat_image_path(directory, candidate)
        if entry.stamp:
            return [*unreachable_entries, entry]
        if entry.status == "unreachable":
            unreachable_entries.append(entry)
        else:
            missing_entries[candidate] = entry
    return unreachable_entries or [missing_entries[paths[0]]]


def interpret_path(root: str, table_directory: str, written_path: str) -> list[Interpretation]:
    """Return the interpretations of `written_path`, the most likely first.

    Each path is relative to `root`. `written_path` may be absolute, relative to `root` or to
    `table_directory`, or contain a directory that has the name of `root`, as on another machine.
    """
    posix_path = _normalize_path(written_path.replace("\\", "/"))
    source_name = unicodedata.normalize("NFC", posixpath.basename(root))
    nfc_path = unicodedata.normalize("NFC", posix_path)
    starts_with_source = root and nfc_path.startswith(f"{source_name}/")
    style = _SOURCE_NAME_STYLE if starts_with_source else _STYLE_PATTERN.findall(posix_path)[0]
    paths = [(written_path, SOURCE_BASE, ""), (_make_relative(root, posix_path), SOURCE_BASE, "")]
    if style in _RELATIVE_STYLES:
        joined_path = posixpath.normpath(posixpath.join(table_directory, posix_path))
        paths.append((_make_relative(root, joined_path.replace(":/", "://", 1)), TABLE_BASE, ""))
    directories = nfc_path.split("/")[:-1]
    contains_source_name = source_name and source_name in directories
    if contains_source_name and _make_relative(root, posix_path) == posix_path:
        *prefix, path = posix_path.split("/", directories.index(source_name) + 1)
        paths.append((path, PREFIX_BASE, "/".join(prefix)))
    interpretations: dict[str, Interpretation] = {}
    for path, base, directory in paths:
        is_fallback = base == PREFIX_BASE or (base == TABLE_BASE and style != "../")
        for form in _generate_unicode_forms(path):
            is_guess = is_fallback or form != path
            interpretations.setdefault(form, Interpretation(form, style, base, directory, is_guess))
    return list(interpretations.values())


def choose_bases(matches: Iterable[BaseMatches], root: str, table_name: str) -> list[BaseMatches]:
    """Choose one base for all the paths of each style: the first that matches any image.

    With a base per row, the row of a deleted image would fall back to another image.
    """
    selected_bases: dict[str, BaseMatches] = {}
    for candidate in sorted(matches):
        preferred = selected_bases.setdefault(candidate.style, candidate)
        is_unambiguous = preferred.base == SOURCE_BASE and preferred.style not in _RELATIVE_STYLES
        is_competing = (
            candidate.base == preferred.base or candidate.match_count > preferred.match_count
        )
        if candidate is not preferred and is_competing and not is_unambiguous:
            raise CbirError(
                f"{table_name} has the paths {preferred.example_path!r} and "
                f"{candidate.example_path!r}, which match images from different base directories; "
                "write its paths relative to SOURCE, and delete the rows of deleted images"
            )
    return [base for base in selected_bases.values() if not _refers_to_subdirectory(root, base)]


def _refers_to_subdirectory(root: str, matches: BaseMatches) -> bool:
    """Return whether `photos/a.jpg` is a deleted file of `root/photos`, and not `root/a.jpg`."""
    parent = posixpath.dirname(_normalize_path(matches.example_path.replace("\\", "/")))
    if matches.base == SOURCE_BASE or matches.style not in ("", _SOURCE_NAME_STYLE) or not root:
        return False
    if posixpath.basename(root) not in parent.split("/"):
        return False
    directory = open_directory(root)
    return os.path.isdir(directory.locate(parent)) or any(directory.list(parent))


def _normalize_path(path: str) -> str:
    """Remove `./`, `..` and doubled slashes. A URL's keys are literal."""
    return path if "://" in path else posixpath.normpath(path)


def _make_relative(root: str, path: str) -> str:
    """Return `path` relative to `root` if it is under `root`, in any Unicode normalization form."""
    if not root:
        return path
    prefix = root.rstrip("/")
    *directories, relative_path = path.split("/", prefix.count("/") + 1)
    forms = {unicodedata.normalize("NFC", text) for text in (prefix, "/".join(directories))}
    return relative_path if directories and len(forms) == 1 else path


def _generate_unicode_forms(path: str) -> Iterator[str]:
    """Yield `path`, then its other Unicode forms, with repeats.

    macOS decomposes accents and most other systems compose them, so the components of one path
    can differ in form.
    """
    yield path
    if not path.isascii():
        forms = [unicodedata.normalize(form, path) for form in ("NFC", "NFD")]
        yield from forms
        components = zip(*(form.split("/") for form in forms), strict=True)
        yield from map("/".join, islice(product(*map(dict.fromkeys, components)), _MAX_MIXED_FORMS))
