"""Open and close an enlargement by mouse, keyboard and touch."""

import numpy as np
import pytest

from cbir import report
from cbir.report.search import render_hits
from tests.report.embedded import decode_images
from tests.report.file_names import INJECTION_PATH

QUERY = np.zeros((2000, 1000, 3), np.uint8)


@pytest.fixture(scope="module")
def page(index, source_directory):
    queries = [QUERY, source_directory / INJECTION_PATH]
    return report.render_search_page(index, index.search(queries, 2), queries)


def test_mouse_and_keyboard_open_and_close_enlargement(open_html, page):
    tab = open_html(page)
    enlargement, buttons = tab.locator(":popover-open"), tab.locator(".enlarge")
    page_box = tab.locator("main").bounding_box()
    buttons.first.click()
    assert tab.locator("main").bounding_box()["height"] == page_box["height"]
    assert 600 < enlargement.locator(".thumbnail").bounding_box()["height"] < 720
    enlargement.get_by_label("Full size").check()
    box = enlargement.locator(".thumbnail").bounding_box()
    assert (box["width"], box["height"]) == (800, 1600)
    tab.mouse.click(5, 400)  # beside the picture
    assert not enlargement.count()

    buttons.nth(3).focus()
    for closing_key in ("Escape", "Enter"):  # Close has the focus, and then returns it
        tab.keyboard.press("Enter")
        assert enlargement.locator("b").inner_text().endswith(INJECTION_PATH)
        tab.keyboard.press(closing_key)
        assert not enlargement.count()


def test_touch_opens_and_closes_enlargement_on_a_phone(browser, page):
    viewport = {"width": 320, "height": 600}
    with browser.new_page(viewport=viewport, has_touch=True, is_mobile=True) as tab:
        tab.set_content(page)
        enlargement = tab.locator(":popover-open")
        tab.locator(".enlarge").last.tap()
        expected_text = tab.locator("figcaption").last.text_content().split()
        caption = enlargement.locator("p").text_content().replace(" · ", " ")
        assert caption.split() == expected_text
        assert enlargement.evaluate("element => element.scrollWidth") == 320
        enlargement.get_by_text("Close").tap()
        assert not enlargement.count()


def test_notebook_has_only_thumbnails(index):
    hits = index.search(QUERY, 1)
    fragment = render_hits("notebook.html", index, hits, QUERY, 10, is_enlargeable=False)
    assert "popover" not in fragment
    assert decode_images(fragment)[0].size == (220, 440)
