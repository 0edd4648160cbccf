"""Print the home of a Java that the installed Spark supports, downloading one if there is none."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from conda_forge import TOOLS_DIRECTORY, create_environment, print_message

DOWNLOAD_DIRECTORY = TOOLS_DIRECTORY / "java"
DOWNLOAD_VERSION = 21
JAVA_HOME_LINK = Path(sys.prefix, "java")  # cbir's default when JAVA_HOME is not set


def get_supported_java_home(executable: str | Path | None) -> str | None:
    """Return the `java.home` of `executable`, or None if it is missing or Spark cannot use it."""
    if not executable or not shutil.which(executable):
        return None
    # Spark requires this module at startup, and minimal runtimes omit it.
    flags = ["--add-modules=jdk.incubator.vector", "-XshowSettings:properties", "-version"]
    result = subprocess.run([executable, *flags], capture_output=True, text=True, errors="replace")
    if result.returncode:
        return None
    properties = dict(re.findall(r"(java\.\S+) = (.*)", result.stderr))
    max_version = 25 if tuple(map(int, version("pyspark").split(".")[:2])) >= (4, 2) else 21
    is_supported = 17 <= float(properties["java.specification.version"]) <= max_version
    return properties["java.home"] if is_supported else None


def install_java() -> str:
    """Download a JDK unless that was done before, link it into the venv, and return its home."""
    executable = DOWNLOAD_DIRECTORY / "bin" / "java"
    java_home = get_supported_java_home(executable)
    if not java_home:
        print_message(
            f"No supported Java found: downloading conda-forge's OpenJDK {DOWNLOAD_VERSION} "
            "into .tools"
        )
        if create_environment(DOWNLOAD_DIRECTORY, f"openjdk={DOWNLOAD_VERSION}"):
            java_home = get_supported_java_home(executable)
    if not java_home:
        sys.exit(
            f"Java could not be downloaded; install Java 17 or {DOWNLOAD_VERSION} "
            "(`apt install default-jre-headless`, `brew install openjdk@21`), and retry"
        )
    # The second link puts `java` on PATH, for spark-submit, while the venv is active.
    for link, target in [
        (JAVA_HOME_LINK, Path(java_home)),
        (Path(sys.prefix, "bin", "java"), JAVA_HOME_LINK / "bin/java"),
    ]:
        if not link.exists():
            link.unlink(missing_ok=True)
            link.symlink_to(target)
    return java_home


def main() -> None:
    java_home = None
    if configured_home := os.environ.get("JAVA_HOME"):
        java_home = get_supported_java_home(Path(configured_home, "bin", "java"))
        if not java_home:
            print_message(
                f"Spark does not support JAVA_HOME ({configured_home}); unset it before running "
                "Spark outside these scripts"
            )
    print(java_home or get_supported_java_home(shutil.which("java")) or install_java())


if __name__ == "__main__":
    main()
