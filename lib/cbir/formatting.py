"""Format strings and counts for display in a terminal or an HTML page."""

import re

# Control characters, line separators, bidirectional controls and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character of `text` with its backslash escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return a string such as "1,200 files". `plural` defaults to `noun` + "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def shorten_text(text: str, max_length: int = 60) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
