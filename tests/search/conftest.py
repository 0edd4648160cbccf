import pytest

import cbir
from tests.data import require_dataset


@pytest.fixture(scope="session")
def scenes_index(tmp_path_factory):
    index = tmp_path_factory.mktemp("scenes") / "index"
    cbir.build(require_dataset("scenes"), index, workers=2)
    return index
