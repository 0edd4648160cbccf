import csv
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import cbir
from tests.browser import browser  # noqa: F401
from tests.edits import add_logo, generate_textured_photo, save_image, write_textured_photos
from tests.photos import write_photo, write_photos
from tests.server.serving import INJECTION_NOTE, INJECTION_PATH, PRIVATE_METADATA, run_server
from tests.two_tower_models import save_two_tower_model


@pytest.fixture(scope="session")
def collection(tmp_path_factory):
    """A directory with `photos`, their `index` with keypoints, its `copies`, and `query.jpg`."""
    root = tmp_path_factory.mktemp("private")
    source, photo = root / "photos", generate_textured_photo(0)
    write_textured_photos(source, 6)
    write_photos(source, 54, first_seed=6)
    save_image(photo.resize((160, 120)), source / "copies/small.jpg")
    save_image(add_logo(photo), source / "copies/logo.jpg")
    shutil.copy(source / "a/000.jpg", source / "copies/same.jpg")
    shutil.copy(source / "b/001.jpg", source / "copies/other.jpg")
    write_photo(source / INJECTION_PATH, 100)
    write_photo(source / "c/100% #1 & +more?.jpg", 101)
    upright_pixels = np.zeros((600, 400, 3), np.uint8)
    upright_pixels[:300, :, 0] = upright_pixels[300:, :, 2] = 255  # red above blue
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, PRIVATE_METADATA
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:06:30 14:05:00"
    Image.fromarray(np.rot90(upright_pixels)).save(
        source / "c/rotated.jpg", exif=exif, comment=PRIVATE_METADATA
    )
    with (root / "metadata.csv").open("w") as file:
        csv.writer(file).writerows(
            [("path", "rating", "note"), (INJECTION_PATH, 5, INJECTION_NOTE), ("a/002.jpg", 4, "")]
        )
    save_image(
        ImageOps.mirror(generate_textured_photo(2).crop((40, 30, 280, 210))), root / "query.jpg"
    )
    cbir.build(source, root / "index", keypoints=True, metadata=root / "metadata.csv", workers=2)
    cbir.duplicates(root / "index", root / "copies", edited=True, workers=2)
    return root


@pytest.fixture(scope="module")
def client(collection):
    with run_server(collection / "index", collection / "copies") as client:
        yield client


@pytest.fixture(scope="session")
def text_index(small_collection, tmp_path_factory):
    root = tmp_path_factory.mktemp("words")
    cbir.build(
        small_collection[0],
        root / "index",
        features=save_two_tower_model(root / "model"),
        workers=2,
    )
    return root / "index"
