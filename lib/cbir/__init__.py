"""Content-based image retrieval on Apache Spark."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cbir.errors import CbirError, UsageError

if TYPE_CHECKING:
    from cbir.api import audit, batch, build, duplicates
    from cbir.index import Index
    from cbir.search.standalone import describe, regions_distance

__version__ = "0.1.0"
__all__ = [
    "CbirError",
    "Index",
    "UsageError",
    "audit",
    "batch",
    "build",
    "describe",
    "duplicates",
    "regions_distance",
]

# Imported on first use, so that a search loads no pipeline, and `cbir --help` no NumPy.
_MODULE_NAMES = {
    "Index": "cbir.index",
    "describe": "cbir.search.standalone",
    "regions_distance": "cbir.search.standalone",
    "build": "cbir.api",
    "batch": "cbir.api",
    "duplicates": "cbir.api",
    "audit": "cbir.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'cbir' has no attribute {name!r}")
    return getattr(import_module(_MODULE_NAMES[name]), name)


# In a notebook, hits display as images.
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    import_module("cbir.report.notebook").register_formatter(_shell)
