"""Pages show members of containers, and images that only the index holds."""

import pytest

import cbir
from cbir import report
from tests.containers import CONTAINER_NAMES, create_photo_members, get_member_path, write_container
from tests.report.embedded import measure_thumbnail_errors

pytestmark = pytest.mark.usefixtures("inline_tasks")

PHOTOS = create_photo_members(range(6))


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_pages_show_members(name, tmp_path, cli):
    path = write_container(tmp_path / name, PHOTOS)
    cbir.build(path, tmp_path / "index", features="moments")
    index, page = cbir.Index(tmp_path / "index"), tmp_path / "page.html"
    query = tmp_path / get_member_path(name, PHOTOS, "002.jpg")
    assert cli("search", tmp_path / "index", query, "--html", page).exit_code == 0
    assert "could not be shown" not in page.read_text()
    assert max(measure_thumbnail_errors(page.read_text(), range(6))) < 15

    other = write_container(tmp_path / "other" / name, create_photo_members([30, 4]))
    cli("duplicates", tmp_path / "index", tmp_path / "groups", "--against", other, "--html", page)
    assert "could not be shown" not in page.read_text()
    assert measure_thumbnail_errors(page.read_text(), [4])[0] < 15

    write_container(path, create_photo_members(range(10, 16)))
    assert "6 pictures could not be shown" in report.render_info_page(index)
