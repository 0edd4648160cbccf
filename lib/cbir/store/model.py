"""The trained models: the embedding and its centroids, the covariance, the keypoint centroids."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np

from cbir.arrays import Doubles, Floats
from cbir.features.embedding import Embedding
from cbir.filesystem import Directory
from cbir.matching.keypoints.codes import Codes
from cbir.store import layout
from cbir.store.checksums import compute_checksum, read_verified_bytes
from cbir.store.file_list import ListedFile
from cbir.store.layout import Run
from cbir.store.manifest import Manifest
from cbir.store.read_errors import make_corrupt_error

_EMBEDDING_KEY_PREFIX = "embedding_"

type Shapes = dict[str, tuple[int, ...]]


class Archive(NamedTuple):
    """A NumPy archive under `models/`."""

    file: ListedFile
    checksum: str


@dataclass(frozen=True)
class Model:
    embedding: Embedding | None  # None if input vectors or descriptors are searched unchanged
    centroids: Floats

    def embed_descriptors(self, descriptors: Floats) -> Floats:
        return self.embedding.embed_descriptors(descriptors) if self.embedding else descriptors

    def write(self, run: Run) -> Archive:
        arrays: dict[str, Any] = {"centroids": self.centroids}
        if self.embedding:
            arrays |= {
                _EMBEDDING_KEY_PREFIX + key: value
                for key, value in self.embedding.to_arrays().items()
            }
        return _write_archive(run, "", arrays, len(self.centroids))

    @classmethod
    def read(cls, directory: Directory, manifest: Manifest) -> Model:
        """Read the model of `manifest`, and check its checksums and its arrays' shapes."""
        dimension_count = manifest.dimension_count
        shapes: Shapes = {"centroids": (manifest.cluster_count, dimension_count)}
        raw_count = sum(descriptor["size"] for descriptor in manifest.settings.descriptors)
        if manifest.settings.has_fitted_embedding:
            shapes |= {
                f"{_EMBEDDING_KEY_PREFIX}roots": (raw_count,),
                f"{_EMBEDDING_KEY_PREFIX}mean": (raw_count,),
                f"{_EMBEDDING_KEY_PREFIX}projection": (raw_count, dimension_count - 1),
            }

        def is_selected(key: str) -> bool:
            return key in shapes or key.startswith(_EMBEDDING_KEY_PREFIX)

        arrays = _read_archive(directory, manifest, manifest.model_file_name, shapes, is_selected)
        centroids = arrays.pop("centroids")
        embedding = {
            key.removeprefix(_EMBEDDING_KEY_PREFIX): value for key, value in arrays.items()
        }
        return cls(Embedding.from_arrays(embedding) if embedding else None, centroids)


def write_covariance(run: Run, covariance: Doubles) -> Archive:
    return _write_archive(run, "covariance-", {"covariance": covariance}, len(covariance))


def read_covariance(directory: Directory, manifest: Manifest) -> Doubles:
    shapes: Shapes = {"covariance": (manifest.dimension_count,) * 2}
    name = manifest.covariance_file_name
    return np.asarray(
        _read_archive(directory, manifest, name, shapes, shapes.__contains__)["covariance"]
    )


def write_keypoint_centroids(run: Run, centroids: Codes) -> Archive:
    return _write_archive(run, layout.KEYPOINTS_TAG, {"centroids": centroids}, len(centroids))


def read_keypoint_centroids(directory: Directory, manifest: Manifest, file: ListedFile) -> Codes:
    shapes: Shapes = {"centroids": (file.row_count, 2)}
    return np.array(
        _read_archive(directory, manifest, file.name, shapes, shapes.__contains__)["centroids"]
    )


def _write_archive(run: Run, tag: str, arrays: dict[str, Any], row_count: int) -> Archive:
    name, buffer = run.generate_file_name("models", "npz", tag), io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    data = buffer.getbuffer()
    run.directory.write(name, data)
    return Archive(ListedFile(name, "models", None, row_count, len(data)), compute_checksum(data))


def _read_archive(
    directory: Directory,
    manifest: Manifest,
    name: str,
    shapes: Shapes,
    is_selected: Callable[[str], bool],
) -> dict[str, Any]:
    """Parse only the arrays whose key `is_selected`. They must be exactly those of `shapes`."""
    data = read_verified_bytes(directory, name, manifest.checksums.get(name))
    try:
        archive = ZipFile(io.BytesIO(data))
        # `ZipFile.read` checks the CRC. NumPy would stop at the length that the header states.
        arrays = {
            key: np.load(io.BytesIO(archive.read(member)), allow_pickle=False)
            for member in archive.namelist()
            if is_selected(key := member.removesuffix(".npy"))
        }
        _check_shapes(arrays, shapes, manifest)
    except MemoryError:
        raise
    except Exception as error:  # zipfile and its codecs raise many types, and no I/O occurs
        raise make_corrupt_error(directory, name, str(error)) from None
    return arrays


def _check_shapes(arrays: dict[str, Any], expected_shapes: Shapes, manifest: Manifest) -> None:
    for key in sorted(expected_shapes.keys() | arrays.keys()):
        shape = arrays[key].shape if key in arrays else None
        if shape != expected_shapes.get(key):
            raise ValueError(
                f"`{key}` has shape {shape}, and "
                f"{layout.get_manifest_name(manifest.snapshot_number)} implies "
                f"{expected_shapes.get(key)}, so that may be the corrupt file"
            )
