"""The `--html FILE` option, and the validation of its destination."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cbir
from cbir import report
from cbir.filesystem import open_parent_directory
from tests.photos import write_photo
from tests.report.file_names import INJECTION_PATH

TITLES_BY_COMMAND = {"search": "Search results", "evaluate": "Evaluation", "info": "Index overview"}


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.mark.parametrize("command", TITLES_BY_COMMAND)
def test_html_option_writes_page_without_changing_output(
    cli, index, source_directory, tmp_path, command
):
    queries = [source_directory / INJECTION_PATH] if command == "search" else []
    arguments = [command, index.snapshot.directory.location, *queries]
    page_file = tmp_path / "new" / "page.html"
    result = cli(*arguments, "--html", page_file)
    assert result.exit_code == 0
    assert result.stdout == cli(*arguments).stdout
    assert f"<h1>{TITLES_BY_COMMAND[command]}</h1>" in page_file.read_text(encoding="utf-8")
    assert os.listdir(page_file.parent) == ["page.html"]


@pytest.mark.usefixtures("inline_tasks")
@pytest.mark.parametrize("command", ["evaluate", "info", "duplicates", "audit"])
def test_html_option_prints_location_and_size(cli, index, tmp_path, command):
    outputs = [tmp_path / "output"] if command in ("duplicates", "audit") else []
    page_file = tmp_path / "page.html"
    result = cli(command, index.snapshot.directory.location, *outputs, "--html", page_file)
    expected = f"Wrote an HTML page to {page_file} ({page_file.stat().st_size / 1000:.1f} kB)."
    assert [line for line in result.stderr.splitlines() if "page.html" in line] == [expected]
    assert "page.html" not in result.stdout


@pytest.mark.parametrize("command", TITLES_BY_COMMAND)
def test_image_destination_is_rejected_before_opening_index(cli, tmp_path, command):
    photo = write_photo(tmp_path / "photo.jpg", 1)
    original_bytes = photo.read_bytes()
    queries = [photo] if command == "search" else []
    result = cli(command, tmp_path / "no index", "--html", photo, *queries)
    assert result.exit_code == 2
    assert "photo.jpg is not an HTML page" in result.stderr
    assert photo.read_bytes() == original_bytes


@pytest.mark.parametrize("name", ["directory", "new/", "file/page.html", "pipe", "n" * 300])
def test_unwritable_destination_is_rejected(tmp_path, name):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(cbir.CbirError, match="; specify"):
        report.check_destination(f"{tmp_path}/{name}")


@pytest.mark.parametrize(
    "old_content", [b"", b"<!doctype html>\nold", b"\xef\xbb\xbf\n<HTML lang=en>"]
)
def test_html_or_empty_file_is_overwritten_through_symlink(tmp_path, old_content):
    (tmp_path / "page").write_bytes(old_content)
    (tmp_path / "link").symlink_to("page")
    report.write_page("<html>é", tmp_path / "link")
    assert (tmp_path / "page").read_bytes() == "<html>é".encode()


def test_object_store_accepts_page_and_rejects_overwriting_non_html(s3):
    directory, name = open_parent_directory(f"{s3}/pages/page.html")
    report.check_destination(f"{s3}/pages/page.html")
    report.write_page("<html>", f"{s3}/pages/page.html")
    assert [entry.name for entry in directory.list()] == [name]
    directory.write(name, b"notes")
    with pytest.raises(cbir.UsageError, match="not an HTML page"):
        report.write_page("<html>", f"{s3}/pages/page.html")


def test_report_is_not_imported_without_html_option(index, source_directory):
    code = """if True:
        import atexit, sys, cbir.cli
        atexit.register(lambda: print({"cbir.report", "jinja2", "IPython"} & set(sys.modules)))
        cbir.cli.main(sys.argv[1:])"""
    stdout = run_python(
        code, "search", index.snapshot.directory.location, source_directory / INJECTION_PATH
    )
    assert stdout.splitlines()[-1] == "set()"


def test_templates_load_from_zip_archive(index, tmp_path):
    library_directory = Path(cbir.__file__).parents[1]
    archive = shutil.make_archive(tmp_path / "cbir", "zip", library_directory, "cbir")
    code = """if True:
        import sys, cbir.report
        print(cbir.__file__, ascii(cbir.report.render_info_page(cbir.Index(sys.argv[1]))))"""
    stdout = run_python(code, index.snapshot.directory.location, PYTHONPATH=archive)
    assert stdout == f"{archive}/cbir/__init__.py {report.render_info_page(index)!a}\n"
