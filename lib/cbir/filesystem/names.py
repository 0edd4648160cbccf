r"""Losslessly encode file names as text that is valid in Parquet, JSON and Spark.

A byte that is not UTF-8 is written `\xe9`. A backslash that would parse as the start of such an
escape is written `\x5c`. All other characters are unchanged.
"""

import os
import re

_AMBIGUOUS_BACKSLASH_PATTERN = re.compile(rb"\\(?=x(?:5c|[89a-f][0-9a-f]))")
_ESCAPE_PATTERN = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")


def encode_name(os_name: str | bytes) -> str:
    """Encode `os_name`, a name or path from the operating system."""
    if isinstance(os_name, str) and os_name.isascii() and "\\" not in os_name:
        return os_name
    name_bytes = _AMBIGUOUS_BACKSLASH_PATTERN.sub(rb"\\x5c", os.fsencode(os_name))
    return name_bytes.decode("utf-8", "backslashreplace")


def decode_name(text: str) -> bytes:
    """Decode `text` to the bytes of the name. The inverse of `to_text`."""
    name_bytes = text.encode("utf-8", "surrogateescape")
    return (
        _ESCAPE_PATTERN.sub(lambda escape: bytes([int(escape[1], 16)]), name_bytes)
        if "\\" in text
        else name_bytes
    )
