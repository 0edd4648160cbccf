"""Group real files as `duplicates` does after nomination, with every pair nominated."""

import hashlib
import os

import pyarrow as pa

from cbir.filesystem import open_directory
from cbir.images.decode import decode_image
from cbir.matching.keepers import group_files
from cbir.pipelines.dedup.originals import INDEXED_FILE, OriginalReader, parse_file_records
from tests.messy import encode_image


def encode_jpeg(image, quality=90, scale=1, **options):
    size = round(image.width * scale), round(image.height * scale)
    return encode_image(image.resize(size), "JPEG", quality=quality, **options)


def make_index_row(path):
    """The row that an index would hold for `path`."""
    data = path.read_bytes()
    image, entry = decode_image(data, (32, 32)), open_directory(path.parent).stat(path.name)
    return {
        "path": path.name,
        "hash": hashlib.sha256(data).digest(),
        "width": image.width,
        "height": image.height,
        "camera": image.is_from_camera,
        "file_size": entry.size,
        "modified": entry.modified_time,
        "stamp": entry.stamp,
    }


def group_rows(directory, rows):
    """Map each keeper that has copies to their sorted paths."""
    reader = OriginalReader(directory)
    records = parse_file_records(pa.Table.from_pylist(rows, INDEXED_FILE))
    files = filter(None, reader.inspect_files(records))
    groups = group_files(files, reader.load_file)
    return {keeper.path: sorted(c.path for c in copies) for keeper, *copies in groups if copies}


def group_paths(paths):
    return group_rows(open_directory(paths[0].parent), list(map(make_index_row, paths)))


def group_contents(directory, **contents):
    """Write each keyword's bytes to a file of that name, oldest first, and group them."""
    for age, (name, data) in enumerate(contents.items()):
        (directory / name).write_bytes(data)
        os.utime(directory / name, (1_000_000 + age,) * 2)
    return group_paths([directory / name for name in contents])
