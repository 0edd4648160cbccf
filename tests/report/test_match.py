import numpy as np

import cbir
from cbir import report
from tests import edits
from tests.edits import generate_textured_photo, save_image


def test_page_outlines_the_shared_region(keypoint_collection, open_html, tmp_path, cli):
    page = save_image(edits.paste_into_page(generate_textured_photo(1)), tmp_path / "<b>page.jpg")
    absent = save_image(generate_textured_photo(500), tmp_path / "absent.jpg")
    cli("match", keypoint_collection[1], page, absent, "--html", tmp_path / "page.html")
    tab = open_html((tmp_path / "page.html").read_text())
    assert tab.locator(".column-title").all_text_contents() == ["1 match", "No match"]
    assert tab.locator(".name").all_text_contents() == [str(page), "b/001.jpg", str(absent)]
    box = tab.locator(".outline").first.evaluate("""path => {
        const {x, y, width, height} = path.getBBox();
        const scale = 800 / path.ownerSVGElement.viewBox.baseVal.width;
        return [x, y, x + width, y + height].map(edge => edge * scale);
    }""")
    assert np.allclose(box, edits.INSET_BOX, atol=6)


def test_page_shows_a_query_that_is_not_a_file(keypoint_collection):
    index, query = (
        cbir.Index(keypoint_collection[1]),
        generate_textured_photo(1).rotate(-90, expand=True),
    )
    html = report.render_match_page(index, index.match(query), query)
    assert (html.count('class="thumbnail"'), "turned 90° clockwise" in html) == (2, True)
