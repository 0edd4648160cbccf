"""docs/training-sets.md removes the defects that are planted in a part of WANG."""

import csv
import shutil

from PIL import Image, ImageFilter

from scripts.tools.training_sets import write_webdataset
from tests.data import REPOSITORY_ROOT, require_dataset
from tests.examples import run_examples


def test_page_lists_the_clean_samples(cli, tmp_path, monkeypatch):
    wang, photos = require_dataset("wang"), tmp_path / "photos"
    monkeypatch.chdir(tmp_path)
    for label in ("buses", "dinosaurs", "horses"):
        (photos / label).mkdir(parents=True)
        for file in sorted((wang / label).iterdir())[:50]:
            (photos / label / file.name).write_bytes(file.read_bytes())
    files = sorted(photos.glob("*/*.jpg"))
    unused_buses = sorted((wang / "buses").iterdir())[50:]
    defects = [
        photos / "buses" / f"{name}.jpg"
        for name in ("copy", "leak", "cropped leak", "blurred", "mislabelled")
    ]
    Image.open(files[3]).resize((192, 128)).save(defects[0])
    (tmp_path / "test").mkdir()
    for path in (tmp_path / "test/bus.jpg", defects[1]):
        shutil.copyfile(unused_buses[0], path)
    Image.open(unused_buses[0]).crop((80, 16, 304, 240)).save(defects[2])
    Image.open(unused_buses[1]).filter(ImageFilter.GaussianBlur(5)).save(defects[3])
    shutil.copyfile(max((wang / "dinosaurs").iterdir()), defects[4])
    write_webdataset([*files, *defects], tmp_path / "shards", 100)
    write_webdataset(unused_buses[2:8], tmp_path / "truncated", 100)
    data = (tmp_path / "truncated/00000.tar").read_bytes()
    (tmp_path / "shards/truncated.tar").write_bytes(data[: len(data) // 2])

    run_examples(REPOSITORY_ROOT / "docs/training-sets.md", cli)
    with open("clean.csv") as stream:
        rows = list(csv.DictReader(stream))
    indices = [int(row["path"].partition("/")[2].removesuffix(".jpg")) for row in rows]
    assert not any(row["path"].startswith("truncated") for row in rows)
    assert max(indices) < len(files)
    assert len(indices) >= len(files) - 5
    assert [row["label"] for row in rows] == [files[index].parent.name for index in indices]
