"""The settings of a run, from keyword arguments, flags or a TOML file.

The fields of these classes are public: each name is a keyword, a flag and a TOML key.
"""

import json
import os
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

from cbir.errors import UsageError

EXAMPLE_PATH = Path(__file__).with_name("cbir.toml")
MAX_WORKER_COUNT = 1024
MAX_CONFIG_BYTES = 1 << 20
MAX_CLUSTER_COUNT = 1_000_000


def require_positive_integer(
    name: str, value: Any, maximum: int = 2**31 - 1, message_suffix: str = ""
) -> None:
    """Raise `UsageError` unless `value` is an integer from 1 to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"{name} is {value!r}; give a whole number of 1 or more{message_suffix}")
    if int(value) > maximum:
        raise UsageError(f"{name} is {value}; give at most {maximum:,}")


def _require_range(name: str, value: Any, minimum: float, maximum: float) -> None:
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise UsageError(f"{name} is {value!r}; give a number from {minimum:g} to {maximum:g}")


def _require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}; choose from {', '.join(choices)}")


def convert_to_texts(name: str, value: Any, noun: str) -> tuple[str, ...]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    texts = tuple(value) if is_collection else (value,)
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{name} is {value!r}; give a {noun} or a list of them, as text")
    return texts


class UnknownKeywordError(UsageError, TypeError):
    """A function was called with a keyword that is neither a parameter nor a setting."""


@dataclass(frozen=True)
class _KeywordOptions:
    """Public functions pass their `**keywords` on, so Python's own error would name this class."""

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        names = [setting.name for setting in fields(cls)]
        if unknown := [keyword for keyword in keywords if keyword not in names]:
            raise UnknownKeywordError(
                f"unknown keyword {unknown[0]!r}; expected a parameter of the function, or one of "
                + ", ".join(names)
            )
        return super().__new__(cls)


@dataclass(frozen=True)
class IndexOptions(_KeywordOptions):
    """How an index is built. `None` keeps what the index has, or takes the default."""

    features: str | None = None
    clusters: int | None = None
    metadata: str | os.PathLike[str] | None = None
    keep_days: float | None = None
    vectors: bool = False
    retrain: bool = False
    rebuild: bool = False
    allow_removals: bool = False
    allow_failures: bool = False
    keypoints: bool | None = None
    containers: bool | None = None
    exclude: str | tuple[str, ...] | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.exclude is not None:
            globs = convert_to_texts("exclude", self.exclude, "glob")
            object.__setattr__(self, "exclude", tuple(dict.fromkeys(filter(None, globs))))
        if self.clusters is not None:
            require_positive_integer("clusters", self.clusters, MAX_CLUSTER_COUNT)
        if self.keep_days is not None:
            _require_range("keep_days", self.keep_days, 0, 36_500)


@dataclass(frozen=True)
class SearchOptions(_KeywordOptions):
    """How hits are found and ordered. `search`, `batch` and `evaluate` all take it."""

    k: int = 20
    metric: str = "euclidean"
    p: float = 3.0
    probes: int | str | None = None
    rerank: str = "auto"
    where: str | tuple[str, ...] = ()
    alpha: float = 0.5
    threshold: float = 300.0
    split: Literal["principal", "sum"] = "principal"
    recall: float | None = None

    def __post_init__(self) -> None:
        require_positive_integer("k", self.k)
        if self.probes not in (None, "all"):
            require_positive_integer("probes", self.probes, message_suffix=", or all")
        if self.recall is not None:
            _require_range("recall", self.recall, 0.5, 1)
            if self.probes is not None:
                raise UsageError("`probes` and `recall` are both set; give one")
        _require_choice("rerank", self.rerank, "auto", "none", "regions")
        _require_choice("split", self.split, "principal", "sum")
        _require_range("alpha", self.alpha, 0, 1)
        _require_range("threshold", self.threshold, 0, 3 * 255**2)
        if not isinstance(self.metric, str):
            raise UsageError(f"metric is {self.metric!r}; give the name of a metric")
        conditions = () if self.where is None else self.where
        object.__setattr__(self, "where", convert_to_texts("where", conditions, "condition"))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings under the names of their keywords, flags and TOML keys."""
        return {
            "k": self.k,
            "metric": self.metric,
            "p": self.p,
            "probes": self.probes,
            "rerank": self.rerank,
            "where": self.where,
            "alpha": self.alpha,
            "threshold": self.threshold,
            "split": self.split,
            "recall": self.recall,
        }


@dataclass(frozen=True)
class LocalOptions:
    """The local executor. `None` is a worker per available core."""

    workers: int | None = None

    def __post_init__(self) -> None:
        if self.workers is not None:
            require_positive_integer("workers", self.workers, MAX_WORKER_COUNT)


@dataclass(frozen=True)
class SparkOptions:
    """The Spark session that a job starts when it has none. `None` is an unset key."""

    master: str | None = None
    remote: str | None = None
    verbose: bool | None = None
    conf: dict[str, str | int | float | bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.master and self.remote:
            raise UsageError("`master` and `remote` are both set; give one")


@dataclass(frozen=True)
class Config:
    """A whole config file: one table for each group of settings."""

    index: IndexOptions = field(default_factory=IndexOptions)
    search: SearchOptions = field(default_factory=SearchOptions)
    local: LocalOptions = field(default_factory=LocalOptions)
    spark: SparkOptions = field(default_factory=SparkOptions)


def _flatten_keys(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `spark.driver.memory` as nested tables, and Spark expects it as one name."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def read_config(file: Path) -> Config:
    """Read a TOML file. An unknown key or a bad value is an error that names it."""
    import pydantic  # slow to import, and most runs have no config file

    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise UsageError("it is larger than 1 MiB; check that this is the right file")
        tables = tomllib.loads(data.decode("utf-8-sig"))
        if isinstance(spark := tables.get("spark"), dict) and isinstance(spark.get("conf"), dict):
            spark["conf"] = dict(_flatten_keys(spark["conf"]))
        document = json.dumps(tables, default=str)
        config = pydantic.TypeAdapter(Config).validate_json(document, strict=True, extra="forbid")
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"][:2]))
        if detail["type"] == "unexpected_keyword_argument":
            cause = f"unknown key {key}; {EXAMPLE_PATH} lists the tables and their keys"
        elif detail["type"] == "value_error":
            cause = f"in [{key}], {detail['ctx']['error']}"
        else:
            cause = f"{key} is {detail['input']!r}; {detail['msg'].lower()}"
        raise UsageError(f"config file {file}: {cause}") from None
    except UnicodeDecodeError:
        raise UsageError(f"config file {file} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"config file {file}: {error}") from None
    metadata = config.index.metadata
    if metadata and "://" not in str(metadata):
        # A scheduler's working directory is arbitrary; the config file's own is not.
        path = file.parent / Path(metadata).expanduser()
        return replace(config, index=replace(config.index, metadata=path))
    return config
