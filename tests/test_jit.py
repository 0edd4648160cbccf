import importlib
import shutil
import sys

import numba
import pytest

from cbir import jit

KERNEL_SOURCE = """
from cbir.jit import compile_kernel
from jit_example.inner.factor import get_factor

@compile_kernel()
def scale_value(value):
    return get_factor() * value
"""
FACTOR_SOURCE = """
from cbir.jit import compile_kernel

@compile_kernel(forceinline=True)
def get_factor():
    return {factor}
"""


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """An importable package whose kernel inlines a kernel from a subdirectory."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/.cache"))
    directory = tmp_path / "source/jit_example"
    (directory / "inner").mkdir(parents=True)
    (directory / "__init__.py").touch()
    (directory / "inner/__init__.py").touch()
    (directory / "kernel.py").write_text(KERNEL_SOURCE)
    (directory / "inner/factor.py").write_text(FACTOR_SOURCE.format(factor=2))
    monkeypatch.syspath_prepend(directory.parent)
    return directory


def import_kernel():
    """Import `scale_value` as a new process would, with only the disk cache."""
    for name in [name for name in sys.modules if name.startswith("jit_example")]:
        del sys.modules[name]
    jit._compute_source_checksum.cache_clear()
    jit._remove_truncated_cache_files.cache_clear()
    return importlib.import_module("jit_example.kernel").scale_value


def assert_kernel_is_cached():
    kernel = import_kernel()
    assert kernel(4) == 8
    assert kernel.stats.cache_hits.total() == 1


def test_second_import_loads_kernel_from_cache(package_directory):
    assert import_kernel()(2) == 4
    assert_kernel_is_cached()


def test_change_to_inlined_file_invalidates_cache(package_directory):
    assert import_kernel()(2) == 4
    (package_directory / "inner/factor.py").write_text(FACTOR_SOURCE.format(factor=30))
    assert import_kernel()(2) == 60


@pytest.mark.parametrize("pattern", ["kernel.*.nbi", "kernel.*.nbc"])
@pytest.mark.parametrize("byte_count", [0, 40])
def test_truncated_cache_file_is_replaced(package_directory, pattern, byte_count):
    assert import_kernel()(2) == 4
    (cache_file,) = package_directory.rglob(pattern)
    cache_file.write_bytes(cache_file.read_bytes()[:byte_count])
    assert import_kernel()(3) == 6
    assert_kernel_is_cached()


def test_unreadable_cache_file_is_ignored(package_directory):
    import_kernel()(2)
    (cache_file,) = package_directory.rglob("kernel.*.nbi")
    cache_file.unlink()
    cache_file.mkdir()
    assert import_kernel()(3) == 6


def test_kernel_compiles_without_writable_cache_directory(package_directory, tmp_path):
    # Unlike file permissions, a regular file at a directory's path also blocks the root user.
    (package_directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    kernel = import_kernel()
    assert kernel(2) == 4
    assert kernel.stats.cache_path is None


def test_kernel_in_zip_is_not_cached(package_directory, tmp_path, monkeypatch):
    archive_path = shutil.make_archive(tmp_path / "package", "zip", package_directory.parent)
    monkeypatch.syspath_prepend(archive_path)
    kernel = import_kernel()
    assert kernel.py_func.__code__.co_filename.startswith(archive_path)
    assert kernel(2) == 4
    assert not list(tmp_path.rglob("*.nbi"))
