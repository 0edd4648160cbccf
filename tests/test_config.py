import re
from dataclasses import fields

import pytest

import cbir
from cbir.config import Config, SearchOptions, read_config
from cbir.errors import UsageError
from tests.data import REPOSITORY_ROOT

VALID_CONFIG = '[search]\nk = 7\nprobes = "all"\nwhere = ["width > 5"]\nalpha = 1\n'


def parse_config(tmp_path, data):
    (tmp_path / "cbir.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_config(tmp_path / "cbir.toml")


@pytest.mark.parametrize(
    "text", [VALID_CONFIG, "\ufeff" + VALID_CONFIG, VALID_CONFIG.replace("\n", "\r\n\r\n")]
)
def test_byte_order_mark_and_line_endings_are_ignored(tmp_path, text):
    expected = SearchOptions(k=7, probes="all", where=("width > 5",), alpha=1)
    assert parse_config(tmp_path, text) == Config(search=expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[search]\nkk = 3", "unknown key search.kk"),
        ("[serach]\nk = 3", "unknown key serach"),
        ("k = 3", "unknown key k"),
        ("[search]\nk = 0", "k is 0"),
        ("[search]\nk = true", "search.k is True"),
        ('[search]\nk = "many"', "search.k is 'many'"),
        ('[search]\nprobes = "some"', "probes.* is 'some'"),
        ('[search]\nrerank = "best"', "rerank is 'best'"),
        ("[search]\nalpha = nan", "alpha"),
        ("[index]\nkeep_days = -1", "keep_days is -1"),
        ("[index]\nfeatures = classic", "line 2"),
        (VALID_CONFIG.encode("utf-16"), "not UTF-8"),
        ("a = " + "[" * 5000, "cbir.toml"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_error_names_the_invalid_setting(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        parse_config(tmp_path, text)


def test_metadata_path_is_relative_to_the_config_file(tmp_path):
    assert (
        parse_config(tmp_path, '[index]\nmetadata = "m.csv"').index.metadata == tmp_path / "m.csv"
    )


def test_spark_keys_may_have_unquoted_dots(tmp_path):
    config = parse_config(
        tmp_path, '[spark.conf]\nspark.driver.memory = "4g"\n"spark.ui.enabled" = true'
    )
    assert config.spark.conf == {"spark.driver.memory": "4g", "spark.ui.enabled": True}


def test_example_sets_nothing_and_lists_every_key(tmp_path):
    example = (REPOSITORY_ROOT / "conf/cbir.toml").read_text()
    assert parse_config(tmp_path, example) == Config()
    enabled = re.sub(r"(?m)^#(?=\S)", "", example)
    assert parse_config(tmp_path, re.sub(r"(?m)^(remote|probes)", r"#\1", enabled)) != Config()
    for table in fields(Config):
        for key in fields(table.type):
            assert re.search(rf"(?m)^({key.name} =|\[spark\.{key.name}\])", enabled)


@pytest.mark.parametrize(
    ("function", "arguments", "valid_keyword"),
    [("build", ["photos", "index"], "clusters"), ("batch", ["index", "in", "out"], "probes")],
)
def test_unknown_keyword_is_named_with_the_valid_ones(function, arguments, valid_keyword):
    with pytest.raises(TypeError, match=rf"\Aunknown keyword 'nprobe'.*{valid_keyword}") as raised:
        getattr(cbir, function)(*arguments, nprobe=3)
    assert isinstance(raised.value, UsageError)
