"""Match the paths of a source against the globs of `--exclude`."""

import glob
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Exclusion:
    """As in .gitignore, a glob without an inner slash matches at any depth.

    A glob that matches a directory or a container matches everything in it.
    """

    globs: Sequence[str] = ()
    root: str = ""  # the prefix that the paths omit, and that a glob may have

    def __bool__(self) -> bool:
        return bool(self.globs)

    def find_glob(self, path: str) -> str | None:
        """Return the first glob that matches `path`."""
        if not self.globs:
            return None
        path = unicodedata.normalize("NFC", path).lstrip("/")
        return next((text for text, pattern in self._patterns if pattern.match(path)), None)

    @cached_property
    def _patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        return [(text, self._compile_glob(text)) for text in self.globs]

    def _compile_glob(self, text: str) -> re.Pattern[str]:
        text, root = (unicodedata.normalize("NFC", each).rstrip("/") for each in (text, self.root))
        prefix = "" if "/" in text else "**/"
        text = text.removeprefix(f"{root}/").removeprefix("./").lstrip("/")
        alternatives = (
            glob.translate(prefix + form + suffix, recursive=True, include_hidden=True)
            for form in dict.fromkeys([text, glob.escape(text)])  # as for `Photos [2020]`
            for suffix in ("", "/**")
        )
        return re.compile("|".join(alternatives))


NO_EXCLUSION = Exclusion()
