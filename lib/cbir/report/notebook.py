"""Display the table that a search returned as thumbnails in a notebook.

The table remains a plain `pa.Table` and is recognized by object identity. A saved or derived table
therefore contains no location, and no other table can make the notebook read a file.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from cbir.index import Index, search_observers
from cbir.report.search import render_hits
from cbir.search.indexed import QueryImage

MAX_NOTEBOOK_CARD_COUNT = 105  # every cell output is stored in the notebook file

_searches_by_table_id: dict[int, tuple[Index, Sequence[QueryImage], Sequence[str]]] = {}


def register_formatter(shell: Any) -> None:
    """Add an HTML formatter to the IPython `shell`. Other tables use the previous formatter."""
    html_formatter = shell.display_formatter.formatters["text/html"]
    previous_formatter = html_formatter.for_type(pa.Table)

    def format_table(table: pa.Table) -> str | None:
        if id(table) not in _searches_by_table_id:
            return previous_formatter(table) if previous_formatter else None
        index, queries, texts = _searches_by_table_id[id(table)]
        return render_hits(
            "notebook.html",
            index,
            table,
            queries,
            MAX_NOTEBOOK_CARD_COUNT,
            texts=texts,
            is_enlargeable=False,
        )

    html_formatter.for_type(pa.Table, format_table)
    search_observers.add(_record_search)


def _record_search(
    index: Index, queries: Sequence[QueryImage], texts: Sequence[str], hits: pa.Table
) -> None:
    _searches_by_table_id[id(hits)] = index, list(queries), texts
    weakref.finalize(hits, _searches_by_table_id.pop, id(hits), None)
