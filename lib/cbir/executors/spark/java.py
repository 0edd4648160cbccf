"""Find a Java runtime, and launch Spark's JVM on it."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pyspark
from py4j.java_gateway import JavaGateway
from py4j.protocol import Py4JError
from pyspark import SparkConf
from pyspark.errors import PySparkException
from pyspark.java_gateway import launch_gateway

from cbir.errors import CbirError
from cbir.executors.submission import is_submitted

MIN_JAVA_VERSION = 17

_JVM_DEFAULTS = {"spark.driver.memory": "2g"}
# Thirty times HotSpot's thresholds. Its optimising compiler then works only on the loops over rows,
# and does not take a core from the tasks to compile Spark's planner, which runs only briefly.
# MLlib's BLAS is slow until it is compiled, so its thresholds are lowered.
_JIT_OPTIONS = (
    "-XX:Tier4InvocationThreshold=150000 -XX:Tier4MinInvocationThreshold=18000 "
    "-XX:Tier4CompileThreshold=450000 -XX:Tier4BackEdgeThreshold=1200000 "
    "-XX:CompileCommand=CompileThresholdScaling,dev.ludovic.*::*,0.003"
)
_REMEDY = (
    f"install Java {MIN_JAVA_VERSION} or 21 (`apt install default-jre-headless`, `brew install "
    "openjdk@21`, `conda install openjdk=21`) or set JAVA_HOME; with no --master and no "
    "[spark] setting, the job runs without Java"
)

_launched: list[JavaGateway] = []  # PySpark uses one JVM for all the sessions of a process


def launch_jvm(properties: dict[str, str], verbose: bool) -> JavaGateway:
    """Return this process's JVM: spark-submit's, or one launched with its log hidden."""
    if _launched:
        return _launched[0]
    if is_submitted():
        _launched.append(gateway := launch_gateway())  # type: ignore[no-untyped-call]
        if not verbose:
            # MLlib's search for a native BLAS prints what looks like an error when it finds none.
            gateway.jvm.System.setProperty("dev.ludovic.netlib.blas.allowNative", "false")
            log4j = gateway.jvm.org.apache.logging.log4j
            log4j.core.config.Configurator.setRootLevel(log4j.Level.ERROR)
        return gateway
    _check_java()
    if (bundled_home := Path(pyspark.__file__).parent).joinpath("jars").is_dir():
        os.environ.setdefault("SPARK_HOME", str(bundled_home))
    os.environ.setdefault("SPARK_SUBMIT_OPTS", _JIT_OPTIONS)
    conf = SparkConf(loadDefaults=False).setAll(list((_JVM_DEFAULTS | properties).items()))
    with tempfile.TemporaryFile() as log_file:
        sink = sys.__stderr__ if verbose else log_file
        try:
            _launched.append(launch_gateway(conf, {"stdout": sink, "stderr": sink}))  # type: ignore[no-untyped-call]
        except PySparkException as error:
            log_file.seek(0)
            match = re.search(".*(?:Error|Exception).*", log_file.read().decode(errors="replace"))
            raise CbirError(
                f"Java did not start Spark: {match[0] if match else 'it exited'}; --verbose shows "
                "its log"
            ) from error
    return _launched[0]


def get_system_properties() -> dict[str, str]:
    """Return the Spark properties that the JVM of `launch_jvm` was started with."""
    properties = _launched[0].jvm.System.getProperties()
    return {key: properties[key] for key in properties if key.startswith("spark.")}


def write_spark_log(message: str) -> None:
    """Log `message` as an error in the JVM of `launch_jvm`, if that is running."""
    for gateway in _launched:
        with suppress(Py4JError, OSError):
            gateway.jvm.org.apache.logging.log4j.LogManager.getLogger("cbir").error(message)


def wait_for_jvm_exit(timeout: float) -> int | None:
    """Return the exit code of the JVM that this process launched, or None unless it is exiting."""
    if not _launched or not (gateway := _launched[0]).proc:
        return None
    with suppress(Py4JError, OSError):
        # This throws once the JVM has begun to shut down.
        gateway.jvm.Runtime.getRuntime().removeShutdownHook(gateway.jvm.Thread())
        return None
    with suppress(subprocess.TimeoutExpired):
        return int(gateway.proc.wait(timeout))
    return None


def _check_java() -> None:
    """Spark runs JAVA_HOME's java, or else PATH's. `scripts/java` may have downloaded one."""
    downloaded_home = Path(sys.prefix, "java")
    if not os.environ.get("JAVA_HOME") and downloaded_home.is_dir():
        os.environ["JAVA_HOME"] = str(downloaded_home)
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=os.path.join(home, "bin") if home else None)
    if not java:
        cause = f"JAVA_HOME ({home}) holds none" if home else "there is none on PATH"
        raise CbirError(f"Spark needs Java, and {cause}; {_REMEDY}")
    result = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace")
    version = re.search(r'version "(?:1\.)?(\d+)', result.stderr)
    if not version or int(version[1]) < MIN_JAVA_VERSION:
        cause = f"is version {version[1]}" if version else "does not run"
        raise CbirError(f"Spark needs a newer Java: {java} {cause}; {_REMEDY}")
