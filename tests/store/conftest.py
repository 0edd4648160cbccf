import pytest

from cbir.store.manifest import FORMAT
from tests.store.indexes import create_index, restore_index


@pytest.fixture(scope="session", params=range(1, FORMAT + 1), ids="format-{}".format)
def template(request, tmp_path_factory):
    """A read-only index from `create_index`, in each format."""
    return create_index(tmp_path_factory.mktemp("template") / "index", request.param)


@pytest.fixture
def index(template, tmp_path):
    return restore_index(template, tmp_path / "index")
