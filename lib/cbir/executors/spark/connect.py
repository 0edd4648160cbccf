"""Spark Connect: its session, and substitutes for the SparkContext features that it lacks."""

import os
import pickle
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from cbir.errors import CbirError, UsageError

CONNECT_TIMEOUT_SECONDS = 15
MAX_INLINE_BYTES = 1 << 20

_MODE_VARIABLE = "SPARK_CONNECT_MODE_ENABLED"


def is_connect_session(spark: SparkSession) -> bool:
    return hasattr(type(spark), "is_stopped")


@contextmanager
def open_connect_session(url: str, properties: dict[str, str]) -> Iterator[SparkSession]:
    """Yield a new session on the server at `url`. Errors omit `url`, which may hold a token."""
    _wait_for_server(url)
    with ExitStack() as cleanup:
        if _MODE_VARIABLE not in os.environ:  # PySpark sets it for good, barring classic sessions
            cleanup.callback(os.environ.pop, _MODE_VARIABLE, None)
        spark = SparkSession.builder.remote(url).config(map=dict(properties)).create()
        cleanup.callback(spark.stop)
        try:
            yield spark
        except KeyboardInterrupt:
            spark.interruptAll()
            raise


def _wait_for_server(url: str) -> None:
    """Fail early, since the client would retry an unreachable server for ten minutes."""
    try:
        import grpc
        from pyspark.sql.connect.client.core import DefaultChannelBuilder
    except ImportError as error:
        raise CbirError(
            f"Spark Connect needs more packages ({error}); install cbir with its `connect` extra"
        ) from None
    try:
        builder = DefaultChannelBuilder(url)
    except PySparkException, ValueError:
        raise UsageError("`remote` is not a Spark Connect URL; expected sc://HOST:PORT") from None
    with builder.toChannel() as channel:
        try:
            grpc.channel_ready_future(channel).result(CONNECT_TIMEOUT_SECONDS)
        except grpc.FutureTimeoutError:
            raise CbirError(
                f"no Spark Connect server answered at {builder.endpoint} within "
                f"{CONNECT_TIMEOUT_SECONDS} s; check --remote"
            ) from None


class NullCounter:
    """Spark Connect has no accumulators, so a stage shows progress only when it ends."""

    value = 0

    def add(self, term: int) -> None:
        """Discard `term`."""


@dataclass(frozen=True)
class _ArtifactHandle[Value]:
    """A pickle, or the name of the session artifact that holds it."""

    data: bytes | str

    @cached_property
    def value(self) -> Value:
        if isinstance(self.data, bytes):
            return cast(Value, pickle.loads(self.data))
        from pyspark import SparkFiles

        return cast(Value, pickle.loads(Path(SparkFiles.get(self.data)).read_bytes()))

    def destroy(self) -> None:
        """The server deletes artifacts when their session ends, and offers no other way."""


def broadcast_artifact[Value](spark: SparkSession, value: Value) -> _ArtifactHandle[Value]:
    """Stage `value` as a file that each executor downloads once, unless it is small."""
    data = pickle.dumps(value, protocol=5)
    if len(data) <= MAX_INLINE_BYTES:
        return _ArtifactHandle(data)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"cbir-{secrets.token_hex(8)}.pickle")
        path.write_bytes(data)
        spark.addArtifact(str(path), file=True)
    return _ArtifactHandle(path.name)
