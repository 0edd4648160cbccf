"""Locate the labelled datasets, which are next to the repository and never copied into it."""

import os
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DATASETS_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"


def require_dataset(name):
    """Return the directory of dataset `name`. If it is missing, skip the test, or fail in CI."""
    directory = DATASETS_DIRECTORY / name
    if not directory.is_dir():
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test(f"missing dataset ../shared/data/{name}")
    return directory
