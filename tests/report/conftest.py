"""A small index of edge-case files, and a headless browser."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import cbir
from tests.browser import browser  # noqa: F401
from tests.photos import write_photo, write_photos
from tests.report.file_names import (
    BIDI_OVERRIDE_PATH,
    DELETED_PATH,
    DUPLICATE_PATH,
    INJECTION_PATH,
    LATIN1_PATH,
    OVERWRITTEN_PATH,
    PRIVATE_METADATA,
    ROTATED_PATH,
    TRUNCATED_PATH,
)


@pytest.fixture(scope="session")
def source_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("private") / "photos"


@pytest.fixture(scope="session")
def index(source_directory):
    write_photos(source_directory, 24)
    paths = [INJECTION_PATH, DELETED_PATH, OVERWRITTEN_PATH, LATIN1_PATH, BIDI_OVERRIDE_PATH]
    for seed, path in enumerate(paths, 100):
        write_photo(source_directory / path, seed)
    jpeg_bytes = (source_directory / INJECTION_PATH).read_bytes()
    (source_directory / DUPLICATE_PATH).write_bytes(jpeg_bytes)
    (source_directory / TRUNCATED_PATH).write_bytes(jpeg_bytes[:900])

    upright_pixels = np.zeros((600, 400, 3), np.uint8)
    upright_pixels[:300, :, 0] = upright_pixels[300:, :, 2] = 255  # red above blue
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, PRIVATE_METADATA
    rotated_image = Image.fromarray(np.rot90(upright_pixels))
    rotated_image.save(source_directory / ROTATED_PATH, exif=exif, comment=PRIVATE_METADATA)

    index_directory = source_directory.parent / "index"
    cbir.build(source_directory, index_directory)
    (source_directory / DELETED_PATH).unlink()
    (source_directory / OVERWRITTEN_PATH).write_text("not an image")
    return cbir.Index(index_directory)


@pytest.fixture
def open_html(browser, tmp_path):  # noqa: F811
    """A function that loads HTML in a tab. A request, dialog or console message fails the test."""
    tab, html_file, unexpected_events = browser.new_page(), tmp_path / "loaded.html", []

    def record_dialog(dialog):
        unexpected_events.append(dialog.message)
        dialog.dismiss()

    def record_request(request):
        if request.url != html_file.as_uri():
            unexpected_events.append(request.url)

    def open_html(html):
        html_file.write_text(html, encoding="utf-8")
        tab.goto(html_file.as_uri())
        return tab

    tab.on("console", lambda message: unexpected_events.append(message.text))
    tab.on("dialog", record_dialog)
    tab.on("request", record_request)
    yield open_html
    tab.close()
    assert not unexpected_events
