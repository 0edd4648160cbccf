import base64
import io
import re

import numpy as np
from PIL import Image

from cbir import report
from cbir.filesystem.names import encode_name
from cbir.report.thumbnails import Card, ThumbnailSet, get_image_file
from tests.report.file_names import LATIN1_PATH, PRIVATE_METADATA, ROTATED_PATH


def encode_thumbnail(index, card):
    return base64.b64decode(
        ThumbnailSet(index, [card]).get_thumbnail(card).data_uri.partition(",")[2]
    )


def test_thumbnail_is_upright_and_has_no_metadata(index, source_directory):
    assert PRIVATE_METADATA.encode() in (source_directory / ROTATED_PATH).read_bytes()
    jpeg_bytes = encode_thumbnail(index, Card(get_image_file(index, ROTATED_PATH), ""))
    image = Image.open(io.BytesIO(jpeg_bytes))
    assert image.size == (400, 600)
    assert np.asarray(image)[[0, -1], 0].argmax(axis=1).tolist() == [0, 2]  # red above blue
    assert not image.getexif()
    assert PRIVATE_METADATA.encode() not in jpeg_bytes


def test_non_utf8_path_and_extreme_aspect_ratio_have_thumbnails(index):
    card = Card(get_image_file(index, encode_name(LATIN1_PATH)), "")
    assert Image.open(io.BytesIO(encode_thumbnail(index, card))).size == (120, 90)
    card = Card(np.zeros((3, 10_000, 3), np.uint8), "")
    assert Image.open(io.BytesIO(encode_thumbnail(index, card))).size == (1200, 1)


def test_cards_with_different_outlines_and_priorities_share_a_thumbnail(index):
    source = np.zeros((1000, 2000, 3), np.uint8)
    cards = [Card(source, "", has_priority=True), Card(source, "", outline=(0, 0, 9, 9))]
    assert [each.width for each in ThumbnailSet(index, cards).shared.values()] == [1600]


def test_each_distinct_thumbnail_is_embedded_once(index):
    hits = index.search_vectors(index.row_reader.read_vectors(np.arange(5)), len(index))
    data_uris = re.findall('data:image/jpeg[^"]+', report.render_search_page(index, hits))
    # One file is a duplicate, one was deleted and one was overwritten.
    assert len(data_uris) == len(set(data_uris)) == len(index) - 3
