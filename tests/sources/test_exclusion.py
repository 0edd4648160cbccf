"""Globs match as in .gitignore."""

import subprocess

import pytest

from cbir.sources.exclusion import Exclusion

PATHS = ["a.png", "b.jpg", "x/a.png", "x/y/b.jpg", "y/x/c.jpg", "xy/.d.png", "y/1.tar/x/e.jpg"]


@pytest.mark.parametrize(
    "glob",
    ["*.png", "x", "x/", "/x", "x/*", "*/x/*", "**/x/*.jpg", "y/**", "?.jpg", "[ab].*", "*.tar"],
)
def test_globs_agree_with_git(glob, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text(glob)
    result = subprocess.run(
        ["git", "check-ignore", *PATHS], cwd=tmp_path, capture_output=True, text=True
    )
    assert list(filter(Exclusion([glob]).find_glob, PATHS)) == result.stdout.split() != []


@pytest.mark.parametrize(
    ("glob", "path"),
    [
        ("Trip [2020]", "Trip [2020]/a.jpg"),
        ("/data/photos/x", "x/a.jpg"),
        ("./x/", "x/a.jpg"),
        ("caf\u00e9", "cafe\u0301/a.jpg"),
    ],
)
def test_globs_as_users_type_them(glob, path):
    exclusion = Exclusion([glob], "/data/photos")
    assert (exclusion.find_glob(path), exclusion.find_glob("y/a.jpg")) == (glob, None)
