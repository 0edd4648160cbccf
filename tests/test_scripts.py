import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.data import REPOSITORY_ROOT

SCRIPTS_DIRECTORY = REPOSITORY_ROOT / "scripts"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_java_stub(java_home, version, exit_code=0):
    properties = f"java.home = {java_home}\njava.specification.version = {version}"
    return write_script(java_home / "bin/java", f"echo '{properties}' >&2\nexit {exit_code}")


def test_package_zip_is_importable_and_has_no_bytecode(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("lib", "scripts"):
        shutil.copytree(
            REPOSITORY_ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", "lib/cbir/__pycache__/stale.pyc"):
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).touch()
    environment = os.environ | {"DIST": str(tmp_path), "PYTHON": sys.executable}
    subprocess.run([checkout / "scripts" / "package"], env=environment, check=True)
    archive_path = tmp_path / "cbir.zip"
    with zipfile.ZipFile(archive_path) as archive:
        assert "cbir/py.typed" in archive.namelist()
        assert not [name for name in archive.namelist() if name.endswith(".pyc")]
    code = "import cbir.filesystem; print(cbir.filesystem.__file__)"
    environment["PYTHONPATH"] = str(archive_path)
    module_path = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert module_path.startswith(str(archive_path))


@pytest.mark.parametrize(
    ("version", "exit_code", "is_supported"),
    [(17, 0, True), (21, 0, True), (16, 0, False), (99, 0, False), (21, 1, False)],
)
def test_java_version_check(tmp_path, monkeypatch, version, exit_code, is_supported):
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY / "tools")
    from java import get_supported_java_home

    java_home = get_supported_java_home(write_java_stub(tmp_path, version, exit_code))
    assert java_home == (str(tmp_path) if is_supported else None)


def test_java_script_replaces_an_unsupported_java_home(tmp_path):
    write_java_stub(tmp_path / "old", 11)
    executable = write_java_stub(tmp_path / "new", 21)
    path = os.pathsep.join(map(str, [executable.parent, Path(sys.executable).parent, os.defpath]))
    result = subprocess.run(
        ["bash", "-c", '. "$1" && printenv JAVA_HOME', "bash", SCRIPTS_DIRECTORY / "java"],
        env=os.environ | {"PATH": path, "JAVA_HOME": str(tmp_path / "old")},
        capture_output=True,
        text=True,
    )
    assert result.stdout == f"{tmp_path}/new\n"
    assert f"does not support JAVA_HOME ({tmp_path}/old)" in result.stderr


@pytest.fixture
def run_demo(tmp_path):
    """A function that runs `scripts/demo` in a checkout where everything it calls is a stub."""
    root = shlex.quote(str(tmp_path))
    write_script(tmp_path / "scripts/environment", f"repository_root={root} PATH={root}/bin:$PATH")
    write_script(tmp_path / "scripts/java", "echo java")
    write_script(tmp_path / "bin/python", "echo stub")
    write_script(tmp_path / "bin/cbir", 'echo cbir "$1"')
    write_script(tmp_path / "bin/spark-submit", 'echo submit "$1"; echo JVM log >&2; [ -d "$2" ]')
    (tmp_path / "photos").mkdir()
    demo = shutil.copy(SCRIPTS_DIRECTORY / "demo", tmp_path / "scripts")
    return lambda *arguments: subprocess.run(
        [demo, *arguments], cwd=tmp_path, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("flags", "expected_calls"),
    [
        ([], ["cbir index", "cbir search", "cbir match"]),
        (["--spark"], ["java", "submit jobs/index.py", "cbir search", "cbir match"]),
    ],
)
def test_demo_uses_java_only_with_spark_flag(run_demo, flags, expected_calls):
    result = run_demo(*flags, "photos")
    assert result.returncode == 0, result.stderr
    assert result.stdout.partition("\n\n")[0].splitlines() == expected_calls
    assert "JVM log" not in result.stderr
    assert ".venv/bin/cbir serve .demo/index-" in result.stdout


def test_demo_names_the_log_when_spark_submit_fails(run_demo, tmp_path):
    result = run_demo("--spark", "missing")
    assert result.returncode == 1
    assert ".demo/spark.log" in result.stderr
    assert "cbir search" not in result.stdout
    assert (tmp_path / ".demo/spark.log").read_text() == "JVM log\n"


def test_samples_script_writes_the_demo_photos(tmp_path):
    subprocess.run([sys.executable, SCRIPTS_DIRECTORY / "tools/samples.py", tmp_path], check=True)
    assert len(list(tmp_path.glob("*/*.jpg"))) == 39
    with Image.open(tmp_path / "people" / "astronaut-cropped.jpg") as photo:
        assert photo.size == (410, 410)
