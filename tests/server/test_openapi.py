"""schemathesis finds no server error, and every response is as the OpenAPI document says."""

import os
from collections.abc import Mapping

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.server.serving import INJECTION_PATH

EXAMPLE_COUNT = int(os.environ.get("CBIR_FUZZ_EXAMPLES", 100))
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
PATHS = st.sampled_from(["a/000.jpg", "c/rotated.jpg", "copies/small.jpg", INJECTION_PATH])
# Random text names no image or column, so most examples get these instead.
VALID_VALUES = {
    "path": PATHS,
    "other": PATHS,
    **dict.fromkeys(["indexed", "like", "unlike"], st.lists(PATHS, min_size=1, max_size=2)),
    "columns": st.sampled_from(["rating,note", "date_taken,cluster,format"]),
    "where": st.tuples(
        st.sampled_from(["label", "rating", "date_taken", "file_size"]),
        st.sampled_from(["=", "<", "in", "~"]),
        st.text("0123456789e-.,' a"),
    ).map(" ".join),
    "crop": st.lists(st.integers(0, 130), min_size=4, max_size=4).map(
        lambda box: ",".join(map(str, sorted(box)))
    ),
    "text": st.just([]),
}


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_operations_conform(client, collection, mode):
    schema = schemathesis.openapi.from_url(f"{client.base_url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    image, statuses = (collection / "query.jpg").read_bytes(), set()
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for operation in operations)

    @settings(
        max_examples=EXAMPLE_COUNT,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.fixed_dictionaries(VALID_VALUES), st.integers(0, 3))
    def check_case(case, valid_values, choice):
        if choice < 3 and isinstance(case.query, Mapping):
            case.query = {name: valid_values.get(name, value) for name, value in case.query.items()}
            if case.media_type == "multipart/form-data":
                case.body = {"image": image}
        statuses.add(case.call_and_validate(checks=CHECKS).status_code)

    check_case()
    assert len(operations) == 16
    assert {200, 400} <= statuses
