"""Store a directory of labelled images as the usual libraries do, for tests and benchmarks."""

import zipfile
from collections.abc import Sequence
from pathlib import Path


def write_webdataset(files: Sequence[Path], output_directory: Path, shard_size: int) -> None:
    """Sample `i` is `files[i]`, labelled by its directory."""
    import webdataset

    output_directory.mkdir(parents=True)
    pattern = str(output_directory / "%05d.tar")
    with webdataset.ShardWriter(pattern, maxcount=shard_size, verbose=0) as writer:
        for index, file in enumerate(files):
            label = file.parent.name.encode()
            writer.write({"__key__": f"{index:06}", "jpg": file.read_bytes(), "cls": label})


def write_huggingface(files: Sequence[Path], output_path: Path) -> None:
    import datasets

    names = sorted({file.parent.name for file in files})
    columns = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "label": [names.index(file.parent.name) for file in files],
    }
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=names)}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(output_path)


def write_zip(files: Sequence[Path], output_path: Path) -> None:
    with zipfile.ZipFile(output_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            archive.write(file, f"{file.parent.name}/{file.name}")
