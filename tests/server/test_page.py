"""Each flow of the page, in Chromium. The expected hits come from `Index`."""

import base64
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

import cbir
from tests.photos import write_photos
from tests.server.serving import (
    IMAGE_COUNT,
    INJECTION_LABEL,
    INJECTION_NOTE,
    INJECTION_PATH,
    run_server,
    wait_until,
)

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
SEND_FILE = """([type, base64]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.fromBase64(base64)], "sent.jpg"));
  const options = { bubbles: true, dataTransfer: transfer, clipboardData: transfer };
  document.body.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def index(collection):
    return cbir.Index(collection / "index")


def is_problem(message):
    """The page reports a failed request itself, and Chromium logs one too."""
    return message.type in ("error", "warning") and "Failed to load" not in message.text


@pytest.fixture
def open_page(browser, client):
    """A function that opens a URL. A script error, an alert or an outside request is a failure."""
    contexts, problems = [], []

    def open_page(url="", server=client, **context_options):
        base_url = str(server.base_url)
        contexts.append(
            browser.new_context(base_url=base_url, reduced_motion="reduce", **context_options)
        )
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on(
            "console",
            lambda message: is_problem(message) and problems.append(message.text),
        )
        page.on("request", lambda request: base_url in request.url or problems.append(request.url))
        page.goto(f"/{url}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


def read_state(page):
    return parse_qs(urlsplit(page.url).query)


def expect_cards(page, paths, section=".hits"):
    """Wait until `section` shows `paths`, in order."""
    expression = """([section, paths]) => !document.querySelector("main[aria-busy]") &&
        [...document.querySelectorAll(`${section} .card .name`)]
            .map((element) => element.title).join() === paths.join()"""
    assert paths
    page.wait_for_function(expression, arg=[section, paths])


def list_expected_paths(index, query, k=40, like=(), unlike=(), **options):
    """Return the verified matches and the look-alikes that the page shows for `query`."""
    options |= {"indexed": query} if isinstance(query, str) else {"images": query}
    matches = [
        path for path in index.match(**options)["path"].to_pylist() if path not in (None, query)
    ]
    hits = index.search(k=k, like=like, unlike=unlike, **options)["path"].to_pylist()
    return matches, [path for path in hits if path not in (query, *matches)]


def expect_search(page, index, query, **options):
    expect_cards(page, list_expected_paths(index, query, **options)[1])


def expect_no_overflow(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_browse_and_load_more(open_page):
    page = open_page()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{IMAGE_COUNT} images")
    expect(page.locator(".card img").first).not_to_have_js_property("naturalWidth", 0)
    expect(page.locator(".card")).to_have_count(48)
    page.get_by_role("button", name="Load more").click()
    expect(page.locator(".card")).to_have_count(IMAGE_COUNT)
    expect(page.get_by_role("button", name="Load more")).to_have_count(0)
    page.locator(".card a").last.scroll_into_view_if_needed()
    scroll_offset = page.evaluate("scrollY")
    page.locator(".card a").last.dispatch_event("click")
    expect(page.locator(".hits .card").first).to_be_visible()
    page.go_back()
    expect(page.locator(".card")).to_have_count(IMAGE_COUNT)
    page.wait_for_function("offset => offset > 1000 && scrollY === offset", arg=scroll_offset)


def test_load_more_after_an_update_lists_every_image(open_page, mutable_collection):
    source, index_directory = mutable_collection
    with run_server(index_directory) as server:
        page = open_page(server=server)
        expect(page.locator(".card")).to_have_count(48)
        write_photos(source, 5, first_seed=60)
        cbir.build(source, index_directory)
        wait_until(lambda: server.get("/api/info").json()["images"] == 65)
        page.get_by_role("button", name="Load more").click()
        expect_cards(
            page,
            [each["path"] for each in server.get("/api/images?k=100").json()["images"]],
            "main",
        )


def test_browse_by_label_and_by_cluster(open_page, index):
    page = open_page()
    page.get_by_role("link", name="Labels").click()
    expect(page.locator(".tile .name")).to_have_text([INJECTION_LABEL, "a", "b", "c", "copies"])
    page.get_by_label("Find a label").fill("cop")
    page.keyboard.press("Enter")
    expect(page.locator(".tile")).to_have_count(1)
    page.locator(".tile a").click()
    expect_cards(page, sorted(path for path in index.paths() if path.startswith("copies/")), "main")
    page.get_by_role("link", name="Clusters").click()
    page.locator(".tile a").first.click()
    cluster = int(read_state(page)["cluster"][0])
    rows = index.search(indexed="a/000.jpg", k=100, columns="cluster").to_pylist()
    expect_cards(page, sorted(row["path"] for row in rows if row["cluster"] == cluster), "main")


@pytest.mark.parametrize("method", ["choose", "drop", "paste"])
def test_upload_shows_matches_before_look_alikes(open_page, index, collection, method):
    page, query = open_page(), collection / "query.jpg"
    expect(page.locator(".card").first).to_be_visible()
    if method == "choose":
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Choose a picture").click()
        chooser.value.set_files(query)
    else:
        page.evaluate(SEND_FILE, [method, base64.b64encode(query.read_bytes()).decode()])
    expect_cards(page, ["a/002.jpg"], ".matches")
    expect_search(page, index, query)
    expect(page.locator(".matches")).to_contain_text(re.compile("1 verified match.*mirrored"))
    assert page.locator(".matches").bounding_box()["y"] < page.locator(".hits").bounding_box()["y"]
    left, top, right, bottom = index.match(query)["match_box"][0].as_py()
    expect(page.locator(".card .border")).to_have_attribute(
        "d", f"M{left} {top}H{right}V{bottom}H{left}z"
    )


def test_click_a_hit_then_go_back_and_share(open_page, index, collection):
    page = open_page()
    expect(page.locator(".card").first).to_be_visible()
    page.set_input_files("#file-input", collection / "query.jpg")
    page.locator(".matches .card a").click()
    expect_search(page, index, "a/002.jpg")
    expect(page.get_by_text("No verified match.")).to_be_visible()
    page.get_by_role("button", name="Load more").click()
    expect_search(page, index, "a/002.jpg", k=80)
    expect_search(open_page(f"?{urlsplit(page.url).query}"), index, "a/002.jpg", k=80)
    page.go_back()
    expect_search(page, index, collection / "query.jpg")
    page.reload()
    expect(page.get_by_role("heading", name="Choose the picture again")).to_be_visible()


def test_draw_a_region_with_the_mouse_and_the_keyboard(open_page, index):
    page = open_page("?indexed=a/004.jpg")
    expect_search(page, index, "a/004.jpg")
    box = page.locator(".query-picture").bounding_box()
    page.mouse.move(box["x"] + 0.75 * box["width"], box["y"] + 0.5 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"] - 20)
    page.mouse.up()
    page.wait_for_url(re.compile("crop="))
    (crop,) = read_state(page)["crop"]
    assert list(map(int, crop.split(","))) == pytest.approx([80, 0, 240, 120], abs=2)
    expect_search(page, index, "a/004.jpg", crop=crop)
    page.get_by_role("button", name="Whole picture").click()
    expect_search(page, index, "a/004.jpg")
    page.get_by_role("button", name="Select a region").press("Enter")
    for key in ("ArrowRight", "Shift+ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert read_state(page)["crop"] == ["92,60,253,190"]


def test_like_unlike_and_filter(open_page, index):
    query = "c/100% #1 & +more?.jpg"
    page = open_page("?where=path~more")
    page.locator(".card a").click()
    like, unlike = list_expected_paths(index, query)[1][5:7]
    for path, label in ((like, "More like this"), (unlike, "Fewer like this")):
        page.locator(".card", has=page.get_by_title(path, exact=True)).get_by_label(label).click()
        expect(page.get_by_role("button", name=f"Remove {path}")).to_be_visible()
    expect_search(page, index, query, like=like, unlike=unlike)
    page.get_by_role("button", name="Filter").click()
    page.get_by_label("Operator").select_option("is not")
    page.get_by_label("Value").fill("a")
    page.keyboard.press("Enter")
    expect_search(page, index, query, like=like, unlike=unlike, where="label != a")
    page.get_by_role("button", name=f"Remove {like}").click()
    expect_search(page, index, query, unlike=unlike, where="label != a")
    page.get_by_role("button", name="Remove label").click()
    expect_search(page, index, query, unlike=unlike)


def test_enlargement_shows_names_and_metadata_as_text(open_page):
    page = open_page("?view=labels")
    page.get_by_role("link", name=INJECTION_LABEL).click()
    expect_cards(page, [INJECTION_PATH], "main")
    page.get_by_label("Enlarge").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("dd")).to_contain_text(
        [INJECTION_PATH, INJECTION_LABEL, "120 × 90", "5", INJECTION_NOTE]
    )
    expect(dialog.locator("img")).to_be_visible()
    width = dialog.locator("img").bounding_box()["width"]
    assert width > 600
    dialog.get_by_label("Zoom in").click()
    assert dialog.locator("img").bounding_box()["width"] == pytest.approx(1.6 * width, abs=1)
    page.go_back()
    expect(dialog).to_be_hidden()


def test_keyboard_alone(open_page, index):
    page = open_page("?indexed=a/006.jpg")
    paths = list_expected_paths(index, "a/006.jpg")[1]
    expect_cards(page, paths)
    for key in ("g", "ArrowDown", "ArrowUp", "ArrowRight", "Space"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text(paths[1])
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("dialog")).to_contain_text(paths[2])
    page.keyboard.press("Escape")
    expect(page.locator(".card a").nth(2)).to_be_focused()
    page.keyboard.press("l")
    expect(page.get_by_role("button", name=f"Remove {paths[2]}")).to_be_visible()
    page.keyboard.press("Enter")
    expect_search(page, index, paths[2])
    page.keyboard.press("?")
    expect(page.get_by_role("heading", name="Keyboard shortcuts")).to_be_visible()


def test_search_by_words(open_page, text_index):
    expect(open_page().get_by_label("Search by words")).to_be_hidden()
    with run_server(text_index) as server:
        page = open_page(server=server)
        expect(page.locator(".card").first).to_be_visible()
        page.keyboard.press("/")
        page.keyboard.type("a red bus\n")
        expect_cards(page, cbir.Index(text_index).search_text("a red bus", 40)["path"].to_pylist())
        assert read_state(page) == {"text": ["a red bus"]}


def test_review_duplicates_and_download_the_list(open_page, collection):
    page, rows = open_page("?view=duplicates"), pq.read_table(collection / "copies").to_pylist()
    expect(page.locator(".group .name")).to_have_text([row["path"] for row in rows])
    page.get_by_role("link", name="copies/logo.jpg").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".name")).to_have_text(["a/000.jpg", "copies/logo.jpg"])
    expect(dialog.get_by_role("checkbox")).to_have_count(0)  # an edited version is always kept
    dialog.get_by_label("Zoom in").click()
    dialog.get_by_role("button", name="Difference").click()
    expect(dialog.get_by_alt_text("The difference")).to_be_visible()
    page.keyboard.press("Shift+ArrowRight")
    panes = dialog.locator(".pane").all()
    shifts = {
        round(pane.locator("img").bounding_box()["x"] - pane.bounding_box()["x"]) for pane in panes
    }
    assert (len(panes), len(shifts), max(shifts) < 0) == (3, 1, True)
    dialog.get_by_label("Next group").click()
    expect(dialog.get_by_role("heading")).to_have_text("Group 2 of 2")
    dialog.get_by_role("checkbox").uncheck()
    dialog.get_by_label("Close").click()
    expect(dialog).to_be_hidden()
    page.reload()
    expect(page.get_by_role("checkbox", checked=False)).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the list").click()
    assert Path(download.value.path()).read_text() == "copies/same.jpg\ncopies/small.jpg\n"
    assert all((collection / "photos" / row["path"]).exists() for row in rows)


def test_empty_loading_and_error_states(open_page):
    page, pending_routes = open_page("?where=width<0"), []
    expect(page.get_by_role("heading", name="No image meets these conditions")).to_be_visible()
    page.route("**/api/clusters*", lambda route: pending_routes.append(route))
    with page.expect_request("**/api/clusters*"):
        page.get_by_role("link", name="Clusters").click()
    expect(page.locator(".skeleton").first).to_be_visible()
    pending_routes[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.unroute("**/api/clusters*")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".tile").first).to_be_visible()
    page.set_input_files(
        "#file-input", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"text"}
    )
    expect(page.get_by_role("alert")).to_contain_text("Cannot read the image")
    page.goto("/?indexed=absent.jpg")
    expect(page.get_by_role("alert")).to_contain_text("is not in the index")


def test_token_is_asked_for_once(open_page, small_collection):
    with run_server(small_collection[1], token="secret") as server:
        page = open_page("?indexed=a/000.jpg", server)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That token is not correct")).to_be_visible()
        page.keyboard.type("secret\n")
        expect(page.locator(".card img").first).to_be_visible()
        page.reload()
        expect(page.locator(".card img").first).to_be_visible()
        assert (page.context.cookies(), "secret" in page.url) == ([], False)


def test_phone_fits_every_view(open_page):
    page = open_page("?indexed=a/000.jpg&like=b/001.jpg&where=label!=c", **PHONE)
    page.get_by_role("button", name="Filter").tap()
    expect(page.locator(".hits .card").first).to_be_visible()
    expect_no_overflow(page)
    for name in ("Images", "Labels", "Clusters", "Duplicates"):
        page.get_by_role("link", name=name, exact=True).tap()
        expect(page.locator("main:not([aria-busy]) .cell").first).to_be_visible()
        expect_no_overflow(page)
    page.get_by_role("button", name="Compare").first.tap()
    expect(page.get_by_label("Close")).to_be_in_viewport(ratio=1)
    expect(page.locator(".pane").last).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_theme_follows_the_system_until_switched(open_page, scheme):
    def is_dark():
        return (
            int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])
            < 128
        )

    page = open_page(color_scheme=scheme)
    assert is_dark() == (scheme == "dark")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert is_dark() != (scheme == "dark")
