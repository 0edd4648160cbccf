"""The built package works outside the checkout, with only its declared dependencies and no Java."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.data import REPOSITORY_ROOT
from tests.photos import write_photos


def link_dependencies(package, site_packages, extras=()):
    """Symlink the transitive requirements of `package` from this environment, to skip pip."""
    for requirement in map(Requirement, package.requires or []):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            continue
        dependency = distribution(requirement.name)
        assert requirement.specifier.contains(dependency.version, prereleases=True), requirement
        top_level_names = {line.split(",")[0].split("/")[0] for line in read_record(dependency)}
        new_names = top_level_names - {"..", "__pycache__", *os.listdir(site_packages)}
        for name in new_names:
            (site_packages / name).symlink_to(dependency.locate_file(name))
        if new_names or requirement.extras:
            link_dependencies(dependency, site_packages, requirement.extras)


def read_record(package):
    """`Distribution.files` would stat each of the files."""
    return [line.strip('"') for line in package.read_text("RECORD").splitlines()]


@pytest.fixture(scope="module")
def dist_directory(tmp_path_factory):
    """A directory with the sdist, and the wheel that was built from it."""
    directory = tmp_path_factory.mktemp("package")
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    source_directory = shutil.copytree(REPOSITORY_ROOT, directory / "source", ignore=ignore)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source_directory], check=True)
    return source_directory / "dist"


@pytest.fixture(scope="module")
def bin_directory(dist_directory, tmp_path_factory):
    """The `bin` of a new venv with the wheel and its declared dependencies."""
    prefix = tmp_path_factory.mktemp("venv")
    venv.create(prefix, symlinks=True)
    (wheel,) = dist_directory.glob("*.whl")
    pip = [sys.executable, "-I", "-m", "pip", "--python", prefix / "bin" / "python"]
    flags = ["--no-deps", "--no-index", "--no-compile", "--ignore-installed"]
    subprocess.run([*pip, "install", *flags, wheel], check=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (metadata_directory,) = site_packages.glob("cbir-*.dist-info")
    link_dependencies(Distribution.at(metadata_directory), site_packages)
    return prefix / "bin"


@pytest.fixture
def run_cbir(bin_directory, tmp_path):
    """A function that runs the installed `cbir` with no Java on PATH and no PYTHONPATH."""

    def run_cbir(*arguments, expected_exit_code=0):
        environment = {"PATH": str(bin_directory), "HOME": str(tmp_path)}
        result = subprocess.run(
            ["cbir", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == expected_exit_code, result.stderr
        return result

    return run_cbir


def test_distributions_contain_data_files(dist_directory):
    (wheel,), (sdist,) = dist_directory.glob("*.whl"), dist_directory.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        assert {"cbir/py.typed", "cbir/cbir.toml"} <= set(archive.namelist())
        for file in (REPOSITORY_ROOT / "lib/cbir/server/static").iterdir():
            assert f"cbir/server/static/{file.name}" in archive.namelist()
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("jobs/index.py") for name in archive.getnames())


def test_wheel_indexes_and_searches_without_java(run_cbir, tmp_path):
    write_photos(tmp_path / "photos", 12)
    result = run_cbir("index", "photos", "index", "--workers", "1", "--format", "json")
    assert json.loads(result.stdout)["images"] == 12
    arguments = ["photos/a/000.jpg", "-k", "1", "--format", "json", "--html", "page.html"]
    assert json.loads(run_cbir("search", "index", *arguments).stdout)["path"] == "a/000.jpg"
    assert "data:image/jpeg" in (tmp_path / "page.html").read_text()
    result = run_cbir("batch", "index", "photos", "hits", "--workers", "1", "--format", "json")
    assert json.loads(result.stdout)["queries"] == 12


def test_neural_features_without_the_extra_fail_with_one_line(run_cbir, tmp_path):
    write_photos(tmp_path / "photos", 1)
    (tmp_path / "model").mkdir()
    result = run_cbir("index", "photos", "index", "--features", "hf:./model", expected_exit_code=1)
    (message,) = result.stderr.splitlines()
    assert "[neural]" in message
