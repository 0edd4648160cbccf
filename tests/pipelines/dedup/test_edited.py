import os
import shutil
from itertools import groupby
from operator import itemgetter

import pyarrow.parquet as pq
import pytest
from PIL import ImageOps

import cbir
from tests import edits
from tests.edits import generate_textured_photo, save_image, write_textured_photos


def read_groups(directory):
    rows = pq.read_table(directory).to_pylist()
    assert all(row["keep"] == (row["relation"] in ("keeper", "edited")) for row in rows)
    return sorted(
        [(row["path"], row["relation"]) for row in group]
        for _, group in groupby(rows, itemgetter("group"))
    )


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    source = tmp_path_factory.mktemp("edited") / "photos"
    for path in write_textured_photos(source, 5):
        os.utime(path, (0, 0))
    photos = list(map(generate_textured_photo, range(8)))
    save_image(edits.add_captions(photos[0]), source / "x/caption.jpg")
    save_image(ImageOps.mirror(photos[0].crop((0, 0, 200, 150))), source / "x/corner.jpg")
    save_image(photos[0].crop((0, 0, 250, 190)), source / "x/crop.jpg")  # the most connected
    save_image(photos[1].rotate(90, expand=True), source / "x/turned.jpg")
    shutil.copy(source / "x/turned.jpg", source / "x/turned2.jpg")
    shutil.copy(source / "a/000.jpg", source / "x/same.jpg")
    for seed in (6, 7):
        save_image(edits.paste_into_page(photos[seed]), source / f"x/page{seed}.jpg")
    cbir.build(source, source.parent / "index", keypoints=True, workers=2)
    return source, source.parent / "index"


def test_edited_versions_join_groups_and_copies_keep_their_keepers(collection, tmp_path):
    summary = cbir.duplicates(collection[1], tmp_path / "out", edited=True, workers=2)
    assert read_groups(tmp_path / "out") == [
        [
            ("a/000.jpg", "keeper"),
            ("x/caption.jpg", "edited"),
            ("x/corner.jpg", "edited"),
            ("x/crop.jpg", "edited"),
            ("x/same.jpg", "identical"),
        ],
        [("b/001.jpg", "keeper"), ("x/turned.jpg", "edited")],
        [("x/turned.jpg", "keeper"), ("x/turned2.jpg", "identical")],
    ]
    plain = cbir.duplicates(collection[1], tmp_path / "plain", workers=2)
    assert (summary.copies, summary.saving, summary.edited) == (plain.copies, plain.saving, 4)


def test_where_limits_both_ends_of_a_link(collection, tmp_path):
    cbir.duplicates(collection[1], tmp_path / "out", edited=True, where="label != x", workers=2)
    assert read_groups(tmp_path / "out") == []


def test_against_lists_leaked_edits_once(collection, tmp_path, cli):
    source, index = collection
    other, photo = tmp_path / "test", generate_textured_photo(2)
    save_image(edits.paste_into_page(photo), other / "page.jpg")
    save_image(photo.convert("L").rotate(15), other / "tilted.jpg")
    save_image(edits.paste_into_page(generate_textured_photo(500)), other / "absent.jpg")
    shutil.copy(source / "a/002.jpg", other / "same.jpg")
    result = cli(
        "duplicates",
        index,
        tmp_path / "out",
        "--against",
        other,
        "--edited",
        "--html",
        tmp_path / "page.html",
    )
    assert "1 copy and 2 edited versions in 1 group" in result.stderr
    assert read_groups(tmp_path / "out") == [
        [
            ("a/002.jpg", "keeper"),
            ("page.jpg", "edited"),
            ("same.jpg", "identical"),
            ("tilted.jpg", "edited"),
        ]
    ]
    assert pq.read_table(tmp_path / "out")["side"].to_pylist() == ["index", *["other"] * 3]
    html = (tmp_path / "page.html").read_text()
    # Each of the two badges is on a card and on its enlargement.
    assert (html.count("Edited: keep"), "could not be shown" in html) == (4, False)


def test_file_of_the_source_is_not_an_edit_of_itself(collection, tmp_path):
    source, index = collection
    cbir.duplicates(index, tmp_path / "out", against=source / "b", edited=True, workers=2)
    assert read_groups(tmp_path / "out") == [[("x/turned.jpg", "keeper"), ("001.jpg", "edited")]]
