"""The content and layout of each page, as rendered by a browser."""

import shutil
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir import report
from cbir.errors import UsageError
from cbir.formatting import escape_unprintable
from cbir.report import info
from cbir.report.thumbnails import MAX_CARD_COUNT
from tests.photos import generate_photo, write_photo
from tests.report.file_names import (
    BIDI_OVERRIDE_PATH,
    DELETED_PATH,
    DUPLICATE_PATH,
    INJECTION_LABEL,
    INJECTION_PATH,
    OVERWRITTEN_PATH,
    TRUNCATED_PATH,
)

PAGE_NAMES = ["search", "evaluation", "info", "duplicates", "audit"]


def make_group_table(*groups, member_count=None):
    rows = [
        {
            "group": number,
            "path": path,
            "keep": member_index == 0,
            "identical": path == DUPLICATE_PATH,
            "width": 120,
            "height": 90,
            "file_size": 2500,
            "members": member_count or len(paths),
            "saving": 2500 * (len(paths) - 1),
        }
        for number, paths in enumerate(groups, 1)
        for member_index, path in enumerate(paths)
    ]
    return pa.Table.from_pylist(rows)


def get_texts(tab, selector):
    return [" ".join(text.split()) for text in tab.locator(selector).all_text_contents()]


def get_table_cells(tab, selector):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return tab.locator(f"{selector} tr").evaluate_all(script)


@pytest.fixture(scope="module")
def scores(index):
    return index.evaluate([1, 5, 10], exclude_self=True)


@pytest.fixture(scope="module")
def audit_output(index, tmp_path_factory):
    """The summary of an audit, and its output directory."""
    output_directory = tmp_path_factory.mktemp("audit")
    return cbir.audit(index.snapshot.directory.location, output_directory), output_directory


@pytest.fixture(scope="module")
def pages(index, source_directory, scores, audit_output):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(source_directory)
        patch.setattr(info, "SAMPLES_PER_CLUSTER", len(index))
        groups = make_group_table(
            [INJECTION_PATH, DUPLICATE_PATH, DELETED_PATH], ["a/000.jpg", BIDI_OVERRIDE_PATH]
        )
        return {
            "search": report.render_search_page(
                index, index.search(INJECTION_PATH, 99), settings={"like": [INJECTION_PATH]}
            ),
            "evaluation": report.render_evaluation_page(index, scores),
            "info": report.render_info_page(index),
            "duplicates": report.render_duplicates_page(index, groups, (2, 3, 7500)),
            "audit": report.render_audit_page(index, audit_output[0]),
        }


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_paths_are_escaped_and_thumbnails_load(open_html, pages, source_directory, page_name):
    tab = open_html(pages[page_name])
    assert INJECTION_PATH in get_texts(tab, ".name")
    assert not tab.locator("script, iframe, [onerror], img:not([src^='data:'])").count()
    assert BIDI_OVERRIDE_PATH.replace("\u202e", r"\u202e") in get_texts(tab, ".name")
    assert "\u202e" not in pages[page_name]
    assert source_directory.parent.name not in pages[page_name]
    widths = tab.evaluate("""Promise.all([...document.querySelectorAll('img, use')].map(async e => {
        const image = new Image();
        image.src = e.src ?? document.querySelector(e.href.baseVal).href.baseVal;
        await image.decode();
        return e.naturalWidth ?? e.getBBox().width;
    }))""")
    assert len(widths) == tab.locator(".card:not(:has(.placeholder))").count()
    assert min(widths) >= 120


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_page_fits_viewport_and_has_contrast_in_both_color_schemes(open_html, pages, page_name):
    tab = open_html(pages[page_name])
    for width in (320, 1280):
        tab.set_viewport_size({"width": width, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") == width
    green_channel_script = """['color', 'backgroundColor'].map(
        name => +getComputedStyle(document.body)[name].split(',')[1])"""
    for scheme, sign in (("light", 1), ("dark", -1)):
        tab.emulate_media(color_scheme=scheme)
        foreground, background = tab.evaluate(green_channel_script)
        assert sign * (background - foreground) > 180


def test_content_security_policy_blocks_injected_script(browser, pages):
    tab = browser.new_page()
    tab.set_content(pages["info"].replace("<main>", "<main><script>window.ran = 1</script>"))
    assert tab.evaluate("[document.scripts.length, window.ran]") == [1, None]


def test_search_shows_each_query_beside_its_hits(open_html, index, source_directory):
    queries = [source_directory / "a/000.jpg", generate_photo(1)]
    hits = index.search(queries, 4, where="label = b", metric="cosine", rerank="none")
    settings = {"k": 4, "rerank": "auto", "metric": "cosine", "where": ("label = b",), "like": []}
    tab = open_html(report.render_search_page(index, hits, queries, settings=settings))
    assert get_texts(tab, ".query .name") == [str(queries[0]), "number 1"]
    assert tab.locator(".query img").count() == 2
    assert get_texts(tab, ".hits figcaption") == [
        "{rank} {path} {label} {distance:.4f}".format(**hit) for hit in hits.to_pylist()
    ]
    assert get_texts(tab, ".hits .column-title") == ["4 hits nearest first"] * 2
    assert get_texts(tab, ".chips li") == ["metric cosine", "where label = b"]
    query_box, hits_box = (tab.locator(name).first.bounding_box() for name in (".query", ".hits"))
    assert query_box["y"] == hits_box["y"]
    assert query_box["x"] + query_box["width"] < hits_box["x"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"like": ["a/000.jpg"]}, "ranked with feedback; distances are to the original query"),
        ({"unlike": ["a/000.jpg"]}, "ranked with feedback; distances are to the original query"),
        ({"like": [], "unlike": []}, "re-ranked, so not in order of distance"),
        (None, "best first, not in order of distance"),
    ],
)
def test_search_caption_names_the_ranking_method(index, settings, expected):
    hits = index.search(generate_photo(1), 2, rerank="none").take([1, 0])
    assert f"<span>{expected}</span>" in report.render_search_page(index, hits, settings=settings)


def test_repeated_query_is_shown_once_with_or_without_hits(open_html, index, source_directory):
    queries = [source_directory / INJECTION_PATH] * 2
    tab = open_html(report.render_search_page(index, index.search(queries, 3), queries))
    assert get_texts(tab, "figcaption .badge") == ["1", "2", "3"]
    tab = open_html(
        report.render_search_page(index, index.search(queries, where="width > 9999"), queries)
    )
    assert get_texts(tab, ".column-title") == ["Query", "No hits"]


def test_deleted_and_overwritten_files_get_placeholders(open_html, pages):
    tab = open_html(pages["search"])
    assert sorted(get_texts(tab, ".card:has(.placeholder) .name")) == [
        DELETED_PATH,
        OVERWRITTEN_PATH,
    ]
    assert get_texts(tab, ".notice")[0].startswith("2 pictures could not be shown")


def test_search_truncates_queries_with_notice(open_html, index):
    hits = index.search_vectors(index.row_reader.read_vectors(np.arange(1000) % len(index)), 30)
    tab = open_html(report.render_search_page(index, hits))
    assert tab.locator(".card").count() == MAX_CARD_COUNT
    assert "Showing 50 of 1,000 queries, from the first." in get_texts(tab, ".notice")
    assert get_texts(tab, ".truncation-note") == ["and 19 more, not shown"] * 50


def test_evaluation_shows_scores(open_html, pages, scores):
    tab = open_html(pages["evaluation"])
    assert {label: values for label, *values in get_table_cells(tab, ".scores tbody")} == {
        label: [f"{value:.3f}" for value in values.values()]
        for label, values in scores.per_label.items()
    }
    (_, *columns), *rows = get_table_cells(tab, ".confusion")
    assert INJECTION_LABEL in columns
    assert scores.confusion == {
        label: {
            column: int(count)
            for column, count in zip(columns, counts, strict=True)
            if count != "0"
        }
        for label, *counts in rows
    }
    sorted_queries = sorted(
        scores.by_query.to_pylist(), key=itemgetter("average_precision", "path")
    )
    assert get_texts(tab, ".query .name")[:2] == [query["path"] for query in sorted_queries[:2]]
    assert get_texts(tab, ".hits figcaption .badge") == [
        "✓" if hit.startswith(query["label"] + "/") else "✗"
        for query in sorted_queries[:10]
        for hit in query["hits"]
    ]


def test_precision_curve_matches_scores(open_html, pages, scores):
    chart = open_html(pages["evaluation"]).locator(".chart").first
    gridline_ys = chart.locator(".gridline").evaluate_all(
        "lines => lines.map(line => line.getBBox().y)"
    )
    point_ys = chart.locator(".mean circle").evaluate_all(
        "points => points.map(c => c.cy.baseVal.value)"
    )
    heights = [(gridline_ys[0] - y) / (gridline_ys[0] - gridline_ys[-1]) for y in point_ys]
    assert heights == pytest.approx(list(scores.precision.values()), abs=1e-3)


def test_evaluation_truncates_labels_to_lowest_precision(open_html, index, scores):
    labels = [f"{number:03}" for number in range(1000)]
    many_label_scores = replace(
        scores,
        per_label={
            label: dict.fromkeys(scores.precision, 1 - int(label) / 1000) for label in labels
        },
        confusion={label: {label: 5, "000": int(label) + 1, None: 2} for label in labels},
    )
    tab = open_html(report.render_evaluation_page(index, many_label_scores))
    assert get_texts(tab, ".scores tbody th") == labels[:-101:-1]
    (_, *columns), *rows = get_table_cells(tab, ".confusion")
    assert columns == ["000", *labels[-19:], "(other)"]
    assert rows[-1] == ["999", "1000", *"0" * 18, "5", "2"]
    assert sum("of 1,000 labels" in notice for notice in get_texts(tab, ".notice")) == 2


def test_evaluation_with_one_cutoff_and_perfect_scores(open_html, index):
    tab = open_html(report.render_evaluation_page(index, index.evaluate([1], where="label = b")))
    assert tab.locator(".mean circle").count() == 2
    assert "Every query has an average precision of 1." in get_texts(tab, ".description")


def test_info_shows_clusters_and_skipped_files(open_html, pages, index):
    tab = open_html(pages["info"])
    sizes = [int(text.split()[0]) for text in get_texts(tab, ".cluster header b")]
    assert sizes == sorted(index.snapshot.cluster_sizes, reverse=True)
    assert get_texts(tab, ".bar") == list(map(str, sizes))
    assert len(set(get_texts(tab, ".cluster .name"))) == len(index)
    assert get_table_cells(tab, ".skipped") == [
        [TRUNCATED_PATH, index.skipped()["reason"][0].as_py()]
    ]


def test_info_shows_labels_as_text(open_html, pages, index):
    cells = get_table_cells(open_html(pages["info"]), "[aria-label=Labels]")
    assert cells[0] == ["a", "", str(sum(path.startswith("a/") for path in index.paths()))]
    assert INJECTION_LABEL in [name for name, _, _ in cells]
    assert sum(int(count) for _, _, count in cells) == len(index)


def test_audit_shows_worst_images_beside_their_neighbours(open_html, pages, index, audit_output):
    tab, (summary, output_directory) = open_html(pages["audit"]), audit_output
    rows = pq.read_table(output_directory)
    for score_name in ("mislabel_score", "outlier_score", "blur_score"):
        worst = rows.sort_by([(score_name, "descending"), ("path", "ascending")])[0:1].to_pylist()[
            0
        ]
        finding = f"#{score_name} .finding:first-of-type"
        assert get_texts(tab, f"{finding} header b")[0] == f"{worst[score_name]:.3f}"
        vector = index.row_reader.read_vectors(index.row_reader.find_addresses([worst["path"]]))
        hits = index.search_vectors(vector, 8, rerank="none", probes="all")["path"].to_pylist()
        skipped_path = max(INJECTION_PATH, DUPLICATE_PATH)  # the first path represents both
        expected = [escape_unprintable(path) for path in hits if path != skipped_path]
        assert get_texts(tab, f"{finding} .name") == expected[:6]
    with pytest.raises(UsageError, match="snapshot 1, expected 7"):
        report.render_audit_page(index, replace(summary, snapshot=7))


def test_info_truncates_clusters_with_notice(open_html, index, monkeypatch):
    monkeypatch.setattr(info, "MAX_CLUSTER_COUNT", 2)
    tab = open_html(report.render_info_page(index))
    assert tab.locator(".cluster").count() == 2
    assert f"Showing 2 of {index.info()['clusters']} clusters." in get_texts(tab, ".notice")


def test_duplicates_marks_keeper(open_html, pages):
    tab = open_html(pages["duplicates"])
    assert get_texts(tab, "figcaption .badge") == ["✓ Keep", "Identical", "Copy", "✓ Keep", "Copy"]
    assert get_texts(tab, ".group header p") == ["3 files · saves 5.0 kB", "2 files · saves 2.5 kB"]
    assert get_texts(tab, ".stats dd") == ["2", "3", "7.5 kB"]


def test_duplicates_reads_copies_from_against_directory(open_html, index, tmp_path):
    write_photo(tmp_path / "test set" / "new.jpg", 7)
    groups = make_group_table([INJECTION_PATH, "new.jpg"])
    html = report.render_duplicates_page(index, groups, (1, 1, 9), str(tmp_path / "test set"))
    assert get_texts(open_html(html), ".card:has(img) .name") == [INJECTION_PATH, "new.jpg"]
    assert "test set" in html
    assert tmp_path.name not in html


def test_duplicates_marks_keeper_in_against_directory(open_html, index, tmp_path):
    write_photo(tmp_path / "new.jpg", 7)
    rows = make_group_table([INJECTION_PATH, "new.jpg"]).to_pylist()
    groups = pa.Table.from_pylist(
        [rows[0] | {"side": "index"}, rows[1] | {"side": "other", "keep": True}]
    )
    tab = open_html(report.render_duplicates_page(index, groups, (1, 0, 0), str(tmp_path)))
    assert get_texts(tab, ".card:has(img) figcaption .badge") == [
        "✓ In the index",
        "✓ Keep: holds more",
    ]


def test_duplicates_shows_notice_when_truncated_or_empty(open_html, index):
    groups = make_group_table(*[index.paths(30)] * 300, member_count=5000)
    tab = open_html(report.render_duplicates_page(index, groups, (9000, 10**6, 10**10)))
    assert tab.locator(".card").count() == MAX_CARD_COUNT
    assert any("50 of 9,000 groups" in notice for notice in get_texts(tab, ".notice"))
    assert set(get_texts(tab, ".truncation-note")) == {"and 4,988 more, not shown"}
    tab = open_html(report.render_duplicates_page(index, groups.slice(0, 0), (0, 0, 0)))
    assert get_texts(tab, ".notice") == ["No duplicates were found."]


def test_vector_index_has_captions_without_thumbnails(open_html, index, tmp_path):
    vector_index = cbir.Index(
        shutil.copytree(index.snapshot.directory.location, tmp_path / "index")
    )
    manifest = vector_index.snapshot.manifest
    vector_index.snapshot.manifest = replace(
        manifest, settings=replace(manifest.settings, features=None)
    )
    for html in (
        report.render_search_page(
            vector_index, vector_index.search_vectors(index.row_reader.read_vectors(np.arange(2)))
        ),
        report.render_evaluation_page(vector_index, vector_index.evaluate()),
        report.render_info_page(vector_index),
    ):
        tab = open_html(html)
        assert tab.locator(".name").count() > 10
        assert not tab.locator(".thumbnail, .notice").count()
