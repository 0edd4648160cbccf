"""The seeded datasets of the `match` benchmarks, cached in the workspace.

A dataset is a directory with `images/` to index, `queries/`, and `ground_truth.json`.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from duplicates import PHOTO_ALIASES
from edits import EDITS, OVERLAYS, apply_overlay, encode_jpeg
from harness import CORE_COUNT
from numpy.random import Generator
from PIL import Image
from workspace import DATASETS_DIRECTORY, Workspace

PHOTO_SET_NAMES = ("wang", "scenes", "captions")
ABSENT_PHOTO_COUNT = 300
SOURCE_PHOTO_COUNT = 150
EDITS_PER_ABSENT_PHOTO = 4
# Each overlay type has one variant for each entry, drawn on that many indexed images.
OVERLAY_IMAGE_COUNTS = (1, 1, 3, 10, 100)
ABSENT_QUERIES_PER_OVERLAY = 34

# The public sets repeat some photos, and have several shots of some scenes. These are the sets, by
# file name, that have an absent photo (model-labelled, from the pairs that `match` reported).
SAME_SCENE_SETS = (
    {"918", "924"},
    {"935", "981"},
    {"art643", "art656"},
    {"bost156", "bost300"},
    {"854", "n737041"},
    {"228", "229", "230"},
    {"242", "243", "264"},
    {"278", "279"},
    {"510", "529"},
    {"515", "575"},
    {"521", "544", "564"},
    {"522", "554"},
    {"724", "787"},
    {"753", "756"},
    {"761", "776"},
)


class Query(NamedTuple):
    path: str  # relative to `Dataset.query_directory`: GROUP/CATEGORY/NAME.jpg
    expected_path: str | None  # relative to `Dataset.image_directory`; None for an absent photo
    source_path: str  # of the photo in `DATASETS_DIRECTORY` that the query was made from

    @property
    def group(self) -> str:
        return self.path.split("/")[0]

    @property
    def category(self) -> str:
        """The name of the edit or overlay."""
        return self.path.split("/")[1]


@dataclass(frozen=True)
class Dataset:
    directory: Path

    @property
    def image_directory(self) -> Path:
        return self.directory / "images"

    @property
    def query_directory(self) -> Path:
        return self.directory / "queries"

    def read_queries(self, group: str | None = None) -> list[Query]:
        records = json.loads((self.directory / "ground_truth.json").read_text())
        queries = (Query(**record) for record in records)
        return [query for query in queries if group in (None, query.group)]

    def write_queries(self, queries: Sequence[Query]) -> None:
        records = [query._asdict() for query in queries]
        (self.directory / "ground_truth.json").write_text(json.dumps(records, indent=1))


class PhotoSplit(NamedTuple):
    """Disjoint lists of paths relative to `DATASETS_DIRECTORY`, each in random order."""

    absent: list[str]  # not indexed; the negative queries are made from them
    sources: list[str]  # indexed; the positive queries are made from them
    others: list[str]  # indexed; the distractors are made from them

    @property
    def indexed(self) -> list[str]:
        return [*self.sources, *self.others]


@cache
def split_photos() -> PhotoSplit:
    """Split the photos. No query comes from a photo that the public sets are known to repeat."""
    paths = [
        path
        for name in PHOTO_SET_NAMES
        for path in list_photos(DATASETS_DIRECTORY / name, DATASETS_DIRECTORY)
    ]
    shuffled_paths = np.random.default_rng(0).permutation(paths).tolist()
    repeated_names = {*PHOTO_ALIASES, *PHOTO_ALIASES.values()}
    unique_paths = (path for path in shuffled_paths if Path(path).stem not in repeated_names)
    absent = list(islice(unique_paths, ABSENT_PHOTO_COUNT))
    sources = list(islice(unique_paths, SOURCE_PHOTO_COUNT))
    query_photos = {*absent, *sources}
    return PhotoSplit(
        absent, sources, [path for path in shuffled_paths if path not in query_photos]
    )


def list_photos(directory: Path, base_directory: Path | None = None) -> list[str]:
    """Return the sorted JPEG paths in `directory`, relative to `base_directory` or to itself."""
    paths = directory.rglob("*.jpg")
    return sorted(path.relative_to(base_directory or directory).as_posix() for path in paths)


def get_edit_dataset(workspace: Workspace) -> Dataset:
    """Return the unmodified photos, with the query groups `edited` and `absent`."""
    return Dataset(workspace.get_or_create("match-edits", _write_edit_dataset))


def get_overlay_dataset(workspace: Workspace) -> Dataset:
    """Return the photos, some with shared overlays, and three query groups.

    `absent`: photos that are not indexed, with the overlays of indexed ones. `clean`: the originals
    of indexed images that have an overlay. `overlaid`: clean indexed photos, with an overlay.
    """
    return Dataset(workspace.get_or_create("match-overlays", _write_overlay_dataset))


def get_large_image_directory(workspace: Workspace, image_count: int) -> Path:
    """Return the images of `get_edit_dataset`, and distractors up to `image_count` in total."""
    return workspace.get_or_create(
        f"match-images-{image_count}", partial(_write_large_image_set, image_count=image_count)
    )


def get_building_directories(workspace: Workspace) -> tuple[Path, Path]:
    """Return a directory with views 1 to 4 of each building, and a directory with view 0."""

    def copy_views(output_directory: Path) -> None:
        source_directory = DATASETS_DIRECTORY / "buildings"
        for path in list_photos(source_directory):
            role = "queries" if Path(path).stem == "0" else "images"
            _write_file(output_directory / role / path, (source_directory / path).read_bytes())

    directory = workspace.get_or_create("match-buildings", copy_views)
    return directory / "images", directory / "queries"


def _write_edit_dataset(output_directory: Path) -> None:
    dataset, split = Dataset(output_directory), split_photos()
    _copy_photos(split.indexed, dataset.image_directory)
    queries = []
    for seed, (path, edit_name) in enumerate(product(split.sources, EDITS)):
        rng = np.random.default_rng([1, seed])
        data = encode_jpeg(EDITS[edit_name](_load_photo(path), rng), rng)
        queries.append(_write_query(dataset, f"edited/{edit_name}", path, data, is_indexed=True))
    edit_names = cycle(EDITS)
    for seed, path in enumerate(split.absent):
        rng, data = np.random.default_rng([2, seed]), (DATASETS_DIRECTORY / path).read_bytes()
        queries.append(_write_query(dataset, "absent/plain", path, data))
        for edit_name in islice(edit_names, EDITS_PER_ABSENT_PHOTO):
            data = encode_jpeg(EDITS[edit_name](_load_photo(path), rng), rng)
            queries.append(_write_query(dataset, f"absent/{edit_name}", path, data))
    dataset.write_queries(queries)


def _write_overlay_dataset(output_directory: Path) -> None:
    """Write the dataset. Query names end with the variant, and its count of indexed images."""
    dataset, split = Dataset(output_directory), split_photos()
    _copy_photos(split.indexed, dataset.image_directory)
    rng, queries = np.random.default_rng(3), []
    clean_paths, absent_paths, source_paths = (
        iter(split.others),
        cycle(split.absent),
        iter(split.sources),
    )
    variants = list(product(OVERLAYS, enumerate(OVERLAY_IMAGE_COUNTS)))
    for name, (seed, image_count) in variants:
        write_query = partial(_write_query, dataset, suffix=f"-variant{seed}-on{image_count}")
        for position, path in enumerate(islice(clean_paths, image_count)):
            image = apply_overlay(_load_photo(path), name, seed)
            image.save(dataset.image_directory / path, quality=90)
            if position < 10:
                data = (DATASETS_DIRECTORY / path).read_bytes()
                queries.append(write_query(f"clean/{name}", path, data, is_indexed=True))
        for position, path in enumerate(islice(absent_paths, ABSENT_QUERIES_PER_OVERLAY)):
            image = apply_overlay(_load_photo(path), name, seed)
            if position % 3 == 0:
                size = np.rint(np.multiply(image.size, rng.uniform(0.6, 1.3))).astype(int)
                image = image.resize(size.tolist())
            queries.append(write_query(f"absent/{name}", path, encode_jpeg(image, rng)))
        for path in islice(source_paths, SOURCE_PHOTO_COUNT // len(variants)):
            data = encode_jpeg(apply_overlay(_load_photo(path), name, seed), rng)
            queries.append(write_query(f"overlaid/{name}", path, data, is_indexed=True))
    dataset.write_queries(queries)


def _write_large_image_set(output_directory: Path, image_count: int) -> None:
    split = split_photos()
    _copy_photos(split.indexed, output_directory)
    photos = [cv2.imread(str(DATASETS_DIRECTORY / path)) for path in split.others]

    def write_distractor(seed: int) -> None:
        pixels = create_distractor(photos, np.random.default_rng([4, seed]))
        data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
        _write_file(output_directory / "distractors" / f"{seed // 1000:03}" / f"{seed}.jpg", data)

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        list(pool.map(write_distractor, range(image_count - len(split.indexed))))


def create_distractor(photos: Sequence[np.ndarray], rng: Generator) -> np.ndarray:
    """Return a tinted 384 × 256 collage of 1, 2 or 4 cropped, flipped and stretched `photos`."""
    row_count, column_count = [(1, 1), (1, 1), (1, 2), (2, 2)][rng.integers(4)]
    tiles = _generate_tiles(photos, (384 // column_count, 256 // row_count), rng)
    collage = cv2.vconcat(
        [cv2.hconcat(list(islice(tiles, column_count))) for _ in range(row_count)]
    )
    return cv2.transform(collage, np.diag(rng.normal(1, 0.08, 3)))


def _generate_tiles(
    photos: Sequence[np.ndarray], tile_size: tuple[int, int], rng: Generator
) -> Iterator[np.ndarray]:
    while True:
        pixels = photos[rng.integers(len(photos))]
        size = (pixels.shape[:2] * rng.uniform(0.4, 1, 2)).astype(int)
        top, left = rng.integers(0, pixels.shape[:2] - size + 1)
        tile = cv2.resize(pixels[top : top + size[0], left : left + size[1]], tile_size)
        yield cv2.flip(tile, 1) if rng.random() < 0.5 else tile


def _load_photo(path: str) -> Image.Image:
    return Image.open(DATASETS_DIRECTORY / path).convert("RGB")


def _copy_photos(paths: Sequence[str], output_directory: Path) -> None:
    for path in paths:
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(DATASETS_DIRECTORY / path, output_directory / path)


def _write_query(
    dataset: Dataset,
    subdirectory: str,
    source_path: str,
    data: bytes,
    is_indexed: bool = False,
    suffix: str = "",
) -> Query:
    name = source_path.removesuffix(".jpg").replace("/", "-")
    query_path = f"{subdirectory}/{name}{suffix}.jpg"
    _write_file(dataset.query_directory / query_path, data)
    return Query(query_path, source_path if is_indexed else None, source_path)


def _write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
