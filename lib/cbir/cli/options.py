"""The arguments and flags that commands share, and how they override a config file."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from enum import StrEnum
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cbir.config import Config, IndexOptions, LocalOptions, SearchOptions, SparkOptions, read_config
from cbir.errors import UsageError

Command = Callable[..., None]

_NEGATABLE_FLAGS = ("keypoints", "containers")  # any other flag is false when it is absent
_REQUIRED_SETTINGS = {"p": ("metric", "minkowski")}
_REQUIRED_SETTINGS |= dict.fromkeys(("alpha", "threshold", "split"), ("rerank", "regions"))


class OutputFormat(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def _create_ranking_option(*names: str, **settings: Any) -> Any:
    return Option(*names, rich_help_panel="Ranking", show_default=False, **settings)


def _create_executor_option(*names: str, **settings: Any) -> Any:
    return Option(*names, rich_help_panel="Executor", show_default=False, **settings)


IndexLocation = Annotated[str, Argument(metavar="INDEX", help="The index's directory or URL.")]
OutputLocation = Annotated[str, Argument(metavar="OUT", help="The Parquet directory to write.")]
Images = Annotated[list[str], Argument(metavar="IMAGE...", help="Query images: paths or URLs.")]
OptionalImages = Annotated[
    list[str] | None, Argument(metavar="IMAGE", help="Query images: paths or URLs.")
]
FormatFlag = Annotated[
    OutputFormat, Option("--format", case_sensitive=False, help="How to print the result.")
]
ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE", help="A TOML file of settings; flags win.")
]
SnapshotNumber = Annotated[
    int | None, Option("--snapshot", metavar="N", help="Read this snapshot, not the newest.")
]
HtmlFile = Annotated[
    str | None, Option("--html", metavar="FILE", help="Also write a page with images.")
]
ReadsContainers = Annotated[
    bool, Option("--containers", help="Also read the tar, zip and Parquet files in the directory.")
]
KeepDays = Annotated[
    float | None,
    Option(metavar="DAYS", help="How long a superseded snapshot is kept; by default 7."),
]

HitCount = Annotated[
    int | None,
    _create_ranking_option("-k", "--k", metavar="N", help="Hits per query; by default 20."),
]
Where = Annotated[
    list[str] | None,
    _create_ranking_option(
        metavar="'COLUMN OP VALUE'", help="Keep only matching images; may be repeated."
    ),
]
CropRegion = Annotated[
    str | None,
    Option(
        "--crop",
        metavar="LEFT,TOP,RIGHT,BOTTOM",
        help="Query only this region of each IMAGE, in pixels.",
    ),
]
IndexedPaths = Annotated[
    list[str] | None,
    Option(
        "--indexed",
        metavar="PATH...",
        help="Paths of hits to query with, after INDEX and any IMAGE.",
    ),
]
Columns = Annotated[
    list[str] | None,
    Option(
        metavar="NAME,...", help="Add columns to each hit, such as width or those of --metadata."
    ),
]
_METRIC_HELP = (
    "euclidean (default), manhattan, chebyshev, minkowski, cosine, inner_product, correlation, "
    "spearman, seuclidean, mahalanobis or jaccard."
)


def declare_search_flags(
    metric: Annotated[str | None, _create_ranking_option(metavar="NAME", help=_METRIC_HELP)] = None,
    p: Annotated[
        float | None,
        _create_ranking_option("--p", "-p", help="Minkowski's exponent; by default 3."),
    ] = None,
    probes: Annotated[
        str | None,
        _create_ranking_option(
            metavar="N|all", help="Scan a fixed number of clusters, instead of --recall."
        ),
    ] = None,
    recall: Annotated[
        float | None,
        _create_ranking_option(
            metavar="SHARE", help="The share of the exact nearest to find; by default 0.95."
        ),
    ] = None,
    rerank: Annotated[
        str | None,
        _create_ranking_option(
            metavar="auto|none|regions",
            help="By neighbourhood (default), not at all, or by pixels.",
        ),
    ] = None,
    where: Where = None,
    alpha: Annotated[
        float | None, _create_ranking_option(help="regions: the weight of the spread, from 0 to 1.")
    ] = None,
    threshold: Annotated[
        float | None,
        _create_ranking_option(help="regions: the colour variance above which a cluster splits."),
    ] = None,
    split: Annotated[
        str | None,
        _create_ranking_option(metavar="principal|sum", help="regions: how a cluster splits."),
    ] = None,
) -> None:
    """The flags of `SearchOptions`, less k."""


def declare_executor_flags(
    workers: Annotated[
        int | None,
        _create_executor_option(metavar="N", help="Local processes; by default one per core."),
    ] = None,
    master: Annotated[
        str | None,
        _create_executor_option(metavar="URL", help="Run on this Spark master, such as local[*]."),
    ] = None,
    remote: Annotated[
        str | None,
        _create_executor_option(
            metavar="URL", help="Run on this Spark Connect server: sc://HOST:PORT."
        ),
    ] = None,
    verbose: Annotated[
        bool, _create_executor_option("--verbose", help="On Spark, show its own log.")
    ] = False,
) -> None:
    """The flags of `LocalOptions` and `SparkOptions`."""


def add_flags(*declarations: Command) -> Callable[[Command], Command]:
    """Give a command the flags of `declarations` too. It reads them through `apply_flags`."""

    def extend_command(command: Command) -> Command:
        own_parameters = signature(command).parameters
        parameters = [
            parameter
            for function in (command, *declarations)
            for parameter in signature(function).parameters.values()
        ]

        @wraps(command)
        def run_command(**arguments: Any) -> None:
            command(**{name: arguments[name] for name in own_parameters})

        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {each.name: each.annotation for each in parameters}
        return run_command

    return extend_command


def load_config(file: Path | None) -> Config:
    if not file:
        return Config()
    from cbir.features import resolve_extractor
    from cbir.knn.metrics import create_metric

    config = read_config(file)
    try:
        create_metric(config.search.metric, p=config.search.p, covariance=None)
        if config.index.features and not config.index.features.startswith("hf:"):
            resolve_extractor(config.index.features)
    except UsageError as error:
        raise UsageError(f"config file {file}: {error}") from None
    return config


def apply_flags[Options: (IndexOptions, SearchOptions, LocalOptions, SparkOptions)](
    options: Options, context: typer.Context
) -> Options:
    """Return `options`, with each field replaced by the flag of the same name if that is set."""
    flags = {
        field.name: value
        for field in fields(options)
        if (value := context.params.get(field.name)) not in (None, (), [])
        and (value is not False or field.name in _NEGATABLE_FLAGS)
    }
    for name in flags.keys() & {"probes", "rerank", "split"}:
        value = flags[name].strip().lower()
        flags[name] = int(value) if value.isdecimal() else value
    for name in flags.keys() & {"where", "exclude"}:
        flags[name] = tuple(map(decode_argument, flags[name]))
    if "metadata" in flags:
        flags["metadata"] = decode_argument(flags["metadata"])
    if flags.keys() & {"probes", "recall"}:  # either flag overrides both keys of a config file
        flags = {"probes": None, "recall": None} | flags
    merged = replace(options, **flags)
    for name in flags.keys() & _REQUIRED_SETTINGS.keys():
        setting, value = _REQUIRED_SETTINGS[name]
        if getattr(merged, setting).lower() != value:
            raise UsageError(f"--{name} has no effect without --{setting} {value}; add that too")
    return merged


def decode_argument(argument: str) -> str:
    """Return `argument` as encoded text, whatever its bytes and the locale. It is idempotent."""
    return os.fsencode(argument).decode("utf-8", "backslashreplace")
