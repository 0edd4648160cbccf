"""The label and the metadata of a sample, from its sidecar members or its Parquet columns."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cbir.errors import UnreadableImageError
from cbir.sources.column_types import AmbiguousCellError, infer_column_type
from cbir.sources.tables import cast_to_text, normalize_column_name

SIDECAR_EXTENSIONS = (".cls", ".txt", ".json")
MAX_SIDECAR_BYTES = 1 << 20
MAX_COLUMN_COUNT = 256

_ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d\S*)?$"
_WIDER_TYPES = {
    frozenset([pa.int64(), pa.float64()]): pa.float64(),
    frozenset([pa.date32(), pa.timestamp("us")]): pa.timestamp("us"),
}

type ColumnTypes = dict[str, pa.DataType]


def parse_sidecar(path: str, content: bytes) -> dict[str, Any]:
    """Return the values in the sidecar `path` by column."""
    extension = path.rpartition(".")[2].lower()
    try:
        text = content.decode("utf-8-sig").strip()
        if extension != "json":
            return {"label" if extension == "cls" else extension: text}
        document = json.loads(text)
        values = document if isinstance(document, dict) else {extension: document}
        return {
            key: _format_text(value) if isinstance(value, list | dict) else value
            for key, value in values.items()
        }
    except (ValueError, RecursionError) as error:
        raise UnreadableImageError(f"invalid {extension} sidecar: {error}") from None


def build_annotation_columns(samples: Sequence[dict[str, Any] | None]) -> dict[str, pa.Array]:
    """Return `label`, and `metadata` if there is any. Values of mixed types become text.

    At most one column more than `MAX_COLUMN_COUNT` is returned, so that the caller can report it.
    """
    columns: dict[str, list[Any]] = {"label": [None] * len(samples)}
    for index, values in enumerate(samples):
        for key, value in (values or {}).items():
            if (
                value is None
                or value == ""
                or value != value
                or not (name := _get_column_name(key))
            ):
                continue
            if name not in columns and len(columns) <= MAX_COLUMN_COUNT + 1:
                columns[name] = [None] * len(samples)
            if name in columns:
                columns[name][index] = value
    label = cast_to_text(_build_text_array(columns.pop("label")))
    if not columns:
        return {"label": label}
    metadata = pa.StructArray.from_arrays(list(map(_build_array, columns.values())), list(columns))
    return {"label": label, "metadata": metadata}


def unify_column_types(columns: Iterable[tuple[str, pa.DataType]]) -> ColumnTypes:
    """Return a type for each name, sorted: the wider of two that are alike, or else text."""
    types: dict[str, set[pa.DataType]] = {}
    for name, data_type in columns:
        types.setdefault(name, set()).add(data_type)
    return {
        name: each.pop() if len(each) == 1 else _WIDER_TYPES.get(frozenset(each), pa.string())
        for name, each in sorted(types.items())
    }


@lru_cache(4 * MAX_COLUMN_COUNT)
def _get_column_name(key: str) -> str:
    name = normalize_column_name(_replace_surrogates(key))
    return "source_path" if name == "path" else "" if name.startswith("__index_level_") else name


def _build_array(values: list[Any]) -> pa.Array:
    types = set(map(type, values)) - {type(None)}
    if str not in types and (len(types) == 1 or types == {int, float}):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    text = _build_text_array(values)
    if pc.all(pc.match_substring_regex(text, _ISO_DATE)).as_py():  # JSON has no type for dates
        with suppress(AmbiguousCellError):
            dates = infer_column_type(text.fill_null(""), assume_decimal_point=True)
            return text if dates.type == pa.string() else dates
    return text


def _build_text_array(values: list[Any]) -> pa.Array:
    return pa.array(
        [None if value is None else _format_text(value) for value in values], pa.string()
    )


def _format_text(value: Any) -> str:
    is_json = isinstance(value, bool | list | dict)
    return _replace_surrogates(json.dumps(value, ensure_ascii=False) if is_json else str(value))


def _replace_surrogates(text: str) -> str:
    """JSON can hold half of a surrogate pair, which Parquet cannot."""
    return text.encode(errors="replace").decode()
