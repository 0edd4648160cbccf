"""The baseline for a build: decode and describe every JPEG in a process pool, and store nothing.

python scripts/bench/bare_extraction.py SOURCE_DIRECTORY WORKER_COUNT
"""

import gc
import os
import sys
from itertools import batched
from multiprocessing import get_context
from pathlib import Path

gc.disable()  # imports allocate many objects and no garbage
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # read when NumPy is imported

import cv2  # noqa: E402

from cbir.features import DEFAULT_FEATURES, resolve_extractor  # noqa: E402
from cbir.images.decode import decode_image  # noqa: E402

FILES_PER_TASK = 32
EXTRACTOR = resolve_extractor(DEFAULT_FEATURES)


def describe_files(paths: tuple[Path, ...]) -> int:
    if hasattr(os, "posix_fadvise"):  # overlap disk reads with decoding
        for path in paths:
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
    for batch in batched(paths, EXTRACTOR.batch_size):
        images = [decode_image(path.read_bytes(), EXTRACTOR.decode_size) for path in batch]
        EXTRACTOR.describe_images([image.pixels for image in images])
    return len(paths)


def main(source_directory: Path, worker_count: int) -> None:
    cv2.setNumThreads(0)
    first_path, *paths = sorted(source_directory.rglob("*.jpg"))
    image_count = describe_files((first_path,))  # the workers inherit the loaded Numba kernels
    gc.freeze()
    gc.enable()
    with get_context("fork").Pool(worker_count) as pool:
        image_count += sum(pool.imap_unordered(describe_files, batched(paths, FILES_PER_TASK)))
    print(image_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
