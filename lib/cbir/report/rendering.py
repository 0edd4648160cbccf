"""Render Jinja templates. Every `str` value is escaped."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from cbir.config import SearchOptions
from cbir.formatting import escape_unprintable, format_count
from cbir.images.crop import parse_crop
from cbir.index import Index
from cbir.report.thumbnails import Card, ThumbnailSet

_ENVIRONMENT = Environment(
    loader=PackageLoader("cbir.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
)
_ENVIRONMENT.filters |= {
    "format_count": format_count,
    "format_number": "{:,}".format,
    "format_percent": "{:.1%}".format,
    "format_score": "{:.3f}".format,
    "hash_sha256": lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
    "render_stylesheet": lambda name: Markup(_ENVIRONMENT.get_template(name).render()),
}


def render_template(
    template_name: str,
    index: Index,
    cards: Iterable[Card],
    *,
    is_enlargeable: bool = True,
    **context: Any,
) -> str:
    """Render `template_name` with `context`. `cards` must include every card that it displays."""
    element_numbers = count(1)
    return _ENVIRONMENT.get_template(template_name).render(
        index_name=get_basename(index.snapshot.directory.location),
        manifest=index.snapshot.manifest,
        thumbnails=ThumbnailSet(index, cards, is_enlargeable),
        create_element_id=lambda: f"e{next(element_numbers)}",
        **context,
    )


def get_basename(location: str) -> str:
    """Return the last component of `location`. Pages are shared, so they omit the parent path."""
    return location.rstrip("/").rpartition("/")[2]


def format_settings(settings: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    """Return (name, value) for the non-default `settings`, with a pair per item of a list."""
    defaults, settings = (
        SearchOptions().to_dict() | {"crop": None, "max_distance": None},
        dict(settings or {}),
    )
    if settings.get("crop"):
        settings["crop"] = str(parse_crop(settings["crop"]))
    return [
        (name.replace("_", " "), "yes" if item is True else str(item))
        for name, value in settings.items()
        if value != defaults.get(name, False) and name != "k"  # the page shows the hit count
        for item in (value if isinstance(value, list | tuple) else [value])
    ]
