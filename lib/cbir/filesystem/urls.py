"""Tell a URL from a path."""

import re

URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)


def strip_hadoop_scheme(name: str) -> str:
    """Hadoop, and so Spark's `binaryFile`, writes `/a b` as `file:/a b`, with nothing escaped."""
    return name.removeprefix("file:") if name.startswith("file:/") else name


def is_url(name: str) -> bool:
    return "://" in name and URL_PATTERN.match(name) is not None
