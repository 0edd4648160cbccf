"""Which executor the flags and the config file select, and how a summary prints."""

import csv
import io
import json
from types import SimpleNamespace

import pytest

from cbir.cli.jobs import create_executor_factory
from cbir.config import Config, LocalOptions, SparkOptions

YARN = Config(spark=SparkOptions("yarn"))


@pytest.mark.parametrize(
    ("config", "flags", "expected_workers", "expected_spark"),
    [
        (Config(), {}, None, None),
        (Config(), {"verbose": True}, None, None),
        (Config(), {"master": "local", "verbose": True}, None, SparkOptions("local", verbose=True)),
        (Config(spark=SparkOptions(verbose=False)), {}, None, SparkOptions(verbose=False)),
        (YARN, {}, None, YARN.spark),
        (YARN, {"workers": 3}, 3, None),
        (YARN, {"remote": "sc://a"}, None, SparkOptions(remote="sc://a")),
        (Config(local=LocalOptions(3)), {}, 3, None),
        (Config(local=LocalOptions(3)), {"master": "yarn"}, None, YARN.spark),
    ],
)
def test_executor_selection(config, flags, expected_workers, expected_spark):
    context = SimpleNamespace(params=dict.fromkeys(("workers", "master", "remote")) | flags)
    factory = create_executor_factory(config, context)
    assert (factory.local_options.workers, factory.spark_options) == (
        expected_workers,
        expected_spark,
    )


def test_summary_has_the_executor_and_the_stages_in_each_format(cli, mutable_collection):
    (summary,) = cli("index", *mutable_collection, "--format", "json").rows
    assert list(summary) == [
        *("snapshot", "images", "added", "changed", "removed", "unchanged", "skipped", "ignored"),
        *("action", "executor", "seconds", "stage_seconds", "ignored_containers", "dry_run"),
    ]
    assert summary["executor"] == "local"
    assert {"plan", "list", "diff"} <= summary["stage_seconds"].keys()
    (row,) = csv.DictReader(
        io.StringIO(cli("index", *mutable_collection, "--format", "csv").stdout)
    )
    assert "list" in json.loads(row["stage_seconds"])
    assert cli("index", *mutable_collection).stdout.splitlines()[-3].split()[:2] == [
        "stage_seconds",
        "plan",
    ]
