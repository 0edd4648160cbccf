"""Spark sessions for fixtures. None may outlive its module, or later jobs would run on it."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pyspark

from cbir.config import SparkOptions
from cbir.executors.spark.session import open_session
from tests.data import REPOSITORY_ROOT
from tests.s3 import wait_for_port

SPARK_HOME = Path(pyspark.__file__).parent
JVM_OPTIONS = (
    # The tests' jobs are too short to repay Java's optimising compiler, or a parallel collector.
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC "
    # Each JVM loads 25,000 classes. These skip their verification, and the full collections that
    # a growing metaspace triggers.
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote -XX:MetaspaceSize=256m"
) + (" -XX:+UseTransparentHugePages" if sys.platform == "linux" else "")
JVM_VARIABLES = {"JAVA_TOOL_OPTIONS": JVM_OPTIONS}
SUBMIT_VARIABLES = JVM_VARIABLES | {
    "SPARK_HOME": str(SPARK_HOME),
    "PYTHONPATH": str(REPOSITORY_ROOT),  # tasks import the tests' functions
    "SPARK_LOCAL_IP": "127.0.0.1",
    "PYSPARK_PYTHON": sys.executable,
}


@contextmanager
def open_classic_session():
    os.environ.setdefault("SPARK_SUBMIT_OPTS", JVM_OPTIONS)
    properties = {
        "spark.sql.shuffle.partitions": 2,
        "spark.executorEnv.PYTHONPATH": str(REPOSITORY_ROOT),
    }
    with open_session(SparkOptions("local[2]", conf=properties)) as spark:
        yield spark


@contextmanager
def run_connect_server(directory):
    """Yield the URL of a new Spark Connect server on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    properties = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.sql.shuffle.partitions": 2,
        "spark.ui.enabled": "false",
        "spark.log.level": "WARN",
    }
    command = [SPARK_HOME / "bin/spark-submit", "--master", "local[2,3]"]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    command += [f"--conf={key}={value}" for key, value in properties.items()]
    with (
        open(directory / "server.log", "wb") as log,
        subprocess.Popen(
            command, env=os.environ | SUBMIT_VARIABLES, cwd=directory, stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_for_port(server, port)
            yield f"sc://127.0.0.1:{port}"
        finally:
            server.terminate()
