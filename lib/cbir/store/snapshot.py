"""One version of an index: its manifest, and the files that the manifest points to."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from cbir.arrays import Doubles, Ints
from cbir.errors import CbirError, DamagedIndexError, MissingCapabilityError, MissingIndexFileError
from cbir.features import FeatureExtractor, restore_extractor
from cbir.filesystem import Directory, open_directory
from cbir.images import decode
from cbir.matching.keypoints.codes import Codes
from cbir.matching.keypoints.features import KEYPOINTS_VERSION
from cbir.store import layout, manifest, parquet, schema
from cbir.store.containers import ContainerState, MemberFinder, parse_container_table
from cbir.store.file_list import ListedFile, read_file_list, read_table_files
from cbir.store.hashing import hash_content
from cbir.store.manifest import Manifest
from cbir.store.model import Archive, Model, read_covariance, read_keypoint_centroids
from cbir.store.parquet import DataFile
from cbir.store.read_errors import (
    make_corrupt_error,
    make_missing_error,
    read_bytes,
    translate_parse_errors,
)
from cbir.store.segments import ClusteredTable, Segment

_COLUMNS_BY_TABLE = {
    "vectors": [*schema.VECTOR_ROW.names, "vector"],
    "keypoints": schema.KEYPOINTS.names,
    "images": schema.IMAGES.names,
    "skipped": schema.SKIPPED.names,
    "containers": schema.CONTAINERS.names,
}


def require_visible_files(directory: Directory, files: Iterable[DataFile | ListedFile]) -> None:
    """Raise unless `directory` lists each of `files` with its size.

    On a cluster, a local path is a different disk on each executor, which must prevent the commit.
    """
    expected_sizes = {file.name: file.byte_count for file in files}
    for table_name in {name.partition("/")[0] for name in expected_sizes}:
        for entry in directory.list(table_name):
            if expected_sizes.get(entry.name) == entry.size:
                del expected_sizes[entry.name]
    if expected_sizes:
        raise CbirError(
            f"the driver cannot see {directory.locate(min(expected_sizes))}, which a task wrote; "
            "INDEX must be a bucket or a disk that the driver and the executors share"
        )


class Snapshot:
    """Reads its files lazily. It pickles as its manifest, so it is cheap to send to tasks.

    An *address* is the index of a row among the live rows, with the segments in order.
    """

    def __init__(self, directory: Directory, manifest: Manifest) -> None:
        self.directory = directory
        self.manifest = manifest

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.directory, self.manifest)

    @classmethod
    def open(cls, directory: Directory, number: int | None = None) -> Snapshot:
        resolved_number = manifest.resolve_snapshot_number(directory, number)
        try:
            return cls(directory, manifest.read_manifest(directory, resolved_number))
        except DamagedIndexError:
            if resolved_number in manifest.list_snapshot_numbers(directory):
                raise
        return cls.open(directory, number)  # a vacuum truncated the manifest after the listing

    def inherit_models(self, previous: Snapshot) -> None:
        """Share the models that `previous` has loaded, if this snapshot has the same files."""
        for attribute, get_name in (
            ("model", attrgetter("model_file_name")),
            ("covariance", attrgetter("covariance_file_name")),
            ("keypoint_centroids", attrgetter("keypoint_model_file_name")),
            ("extractor", attrgetter("settings")),
        ):
            if attribute in vars(previous) and get_name(previous.manifest) == get_name(
                self.manifest
            ):
                vars(self)[attribute] = vars(previous)[attribute]

    @property
    def has_images(self) -> bool:
        return self.manifest.settings.features is not None

    @cached_property
    def extractor(self) -> FeatureExtractor:
        """The index's feature extractor. Raises if this release's descriptors are incompatible."""
        settings = self.manifest.settings
        if not self.has_images:
            raise MissingCapabilityError(
                f"{self.directory.location} holds vectors, not images; query it with "
                "`cbir batch --vectors` or `Index.search_vectors`"
            )
        if settings.decoder_version not in decode.COMPATIBLE_VERSIONS:
            raise CbirError(
                f"{self.directory.location} was built with decoder version "
                f"{settings.decoder_version}, and this release has {decode.DECODER_VERSION}; "
                "run `cbir index --rebuild`"
            )
        try:
            return restore_extractor(settings.descriptors)
        except (KeyError, TypeError) as error:
            name = layout.get_manifest_name(self.manifest.snapshot_number)
            cause = f"invalid settings in `descriptors`: {error}"
            raise make_corrupt_error(self.directory, name, cause) from None

    @cached_property
    def reads_texts(self) -> bool:
        """Whether the index can be searched by words."""
        with suppress(MissingCapabilityError):
            return self.manifest.settings.is_joint and bool(self.extractor.get_text_encoder())
        return False

    @cached_property
    def source(self) -> str:
        """The location of the source images in the last run."""
        name = layout.get_moved_source_name(self.manifest.snapshot_number)
        try:
            data = read_bytes(self.directory, name)
        except MissingIndexFileError:
            return self.manifest.source
        with translate_parse_errors(self.directory, name):
            return data.decode()

    @cached_property
    def model(self) -> Model:
        return Model.read(self.directory, self.manifest)

    @cached_property
    def covariance(self) -> Doubles:
        return read_covariance(self.directory, self.manifest)

    @cached_property
    def files(self) -> list[ListedFile]:
        return read_file_list(self.directory, self.manifest.file_list_name, self.manifest)

    def get_table_files(self, table_name: str) -> list[ListedFile]:
        return [file for file in self.files if file.table == table_name]

    @cached_property
    def vector_files(self) -> list[ListedFile]:
        return read_table_files(self.directory, self.manifest, "vectors")

    @cached_property
    def model_files(self) -> list[ListedFile]:
        return read_table_files(self.directory, self.manifest, "models")

    def get_archive(self, name: str) -> Archive:
        file = next(file for file in self.model_files if file.name == name)
        return Archive(file, self.manifest.checksums[name])

    @cached_property
    def containers(self) -> dict[str, ContainerState]:
        """The containers of the source, by path."""
        if manifest.CONTAINERS_EXTENSION not in self.manifest.extensions:
            return {}
        files = read_table_files(self.directory, self.manifest, "containers")
        tables = (self.read_file(file, schema.CONTAINERS.names) for file in files)
        return {
            path: state for table in tables for path, state in parse_container_table(table).items()
        }

    @cached_property
    def member_finder(self) -> MemberFinder:
        return MemberFinder(self.directory, self.containers)

    def read_member(self, location: str) -> bytes | None:
        """Return the member at the absolute `location`, if it is indexed and unchanged."""
        from cbir.sources.containers.reading import read_members  # a search rarely needs it

        path = location.removeprefix(self.source.rstrip("/") + "/")
        if not (member := self.member_finder.find_member(path)):
            return None
        _, content = next(read_members(open_directory(self.source), [member.locator]))
        return (
            content if isinstance(content, bytes) and hash_content(content) == member.hash else None
        )

    @cached_property
    def keypoint_files(self) -> list[ListedFile]:
        return read_table_files(self.directory, self.manifest, "keypoints")

    @cached_property
    def keypoint_files_by_cluster(self) -> dict[int, list[ListedFile]]:
        groups = groupby(self.keypoint_files, lambda file: file.cluster or 0)
        return {cluster: list(files) for cluster, files in groups}

    @cached_property
    def keypoint_centroids(self) -> Codes:
        """Raises unless the index has keypoints that this release can match."""
        self.check_keypoints_version()
        if not (name := self.manifest.keypoint_model_file_name):
            _ = self.extractor  # raises for an index of vectors
            raise MissingCapabilityError(
                f"snapshot {self.manifest.snapshot_number} of {self.directory.location} has no "
                "keypoints; add them with `cbir index SOURCE INDEX --keypoints`"
            )
        return read_keypoint_centroids(self.directory, self.manifest, self.get_archive(name).file)

    @cached_property
    def parts_without_keypoints(self) -> set[str]:
        names = (file.name for file in self.get_table_files("images"))
        return {name for name in names if not layout.has_keypoints(name)}

    @cached_property
    def vector_table(self) -> ClusteredTable:
        return ClusteredTable(self.vector_files, self.read_file, self.directory.is_remote)

    @cached_property
    def segments(self) -> list[Segment]:
        """The segments, sorted by cluster. None is empty."""
        return self.vector_table.segments

    @cached_property
    def segment_offsets(self) -> Ints:
        """The first address of each segment, then the number of rows."""
        return np.cumsum([0, *(segment.row_count for segment in self.segments)], dtype=np.int64)

    @cached_property
    def segment_indices_by_cluster(self) -> list[list[int]]:
        segment_indices: list[list[int]] = [[] for _ in range(self.manifest.cluster_count)]
        for segment_index, segment in enumerate(self.segments):
            segment_indices[segment.cluster].append(segment_index)
        return segment_indices

    @cached_property
    def cluster_sizes(self) -> Ints:
        row_counts = [
            sum(self.segments[index].row_count for index in segment_indices)
            for segment_indices in self.segment_indices_by_cluster
        ]
        return np.array(row_counts, np.int64)

    def get_segment_indices(self, addresses: Ints) -> Ints:
        return np.searchsorted(self.segment_offsets, addresses, side="right") - 1

    def locate_address(self, address: int) -> tuple[int, int]:
        """Return the index of the segment of `address`, and that of its row in the segment."""
        segment_index = int(self.segment_offsets.searchsorted(address, side="right")) - 1
        return segment_index, address - int(self.segment_offsets[segment_index])

    def get_clusters(self, addresses: Ints) -> Ints:
        return self._segment_clusters[self.get_segment_indices(addresses)]

    @cached_property
    def _segment_clusters(self) -> Ints:
        return np.array([segment.cluster for segment in self.segments], np.int64)

    def read_segment(self, segment_index: int, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of the segment's live rows, sorted by path. It is thread-safe."""
        return self.vector_table.read_segment(segment_index, columns)

    def read_file(self, file: ListedFile, columns: Sequence[str] | None = None) -> pa.Table:
        """Return all rows of `file`, including the deleted ones."""
        table = parquet.read_table(self.directory, file.name, columns, file.row_count)
        if "metadata" in table.column_names:
            self._check_metadata_columns(file, table["metadata"].type)
        return table

    def _check_metadata_columns(self, file: ListedFile, struct_type: pa.StructType) -> None:
        columns = [[field.name, str(field.type)] for field in struct_type]
        if columns != self.manifest.metadata_columns:
            cause = (
                f"its metadata columns are {columns}, and "
                f"{layout.get_manifest_name(self.manifest.snapshot_number)} has "
                f"{self.manifest.metadata_columns}, so that may be the corrupt file"
            )
            raise make_corrupt_error(self.directory, file.name, cause)

    def read_skipped(self) -> pa.Table:
        """Return the path and reason of every file that could not be indexed."""
        tables = [
            self.read_file(file, schema.SKIPPED.names) for file in self.get_table_files("skipped")
        ]
        table = pa.concat_tables([schema.SKIPPED.empty_table(), *tables])
        return table.select(["path", "reason"]).sort_by("path")

    def verify_files(self) -> None:
        """Read every file in full, and raise at the first that is damaged."""
        self.check_model()
        for file in self.files:
            if columns := _COLUMNS_BY_TABLE.get(file.table):
                if file.table == "vectors" and self.manifest.metadata_columns:
                    columns = [*columns, "metadata"]
                elif layout.has_keypoints(file.name):
                    columns = [*columns, "keypoints"]
                self.read_file(file, columns)
            elif file.table == "members":
                parquet.read_table(self.directory, file.name, row_count=file.row_count)
        self.check_features()

    def check_features(self) -> None:
        """Raise unless this release computes the descriptors that the manifest records."""
        if self.has_images:
            _ = self.extractor

    def check_keypoints_version(self) -> None:
        if (version := self.manifest.settings.keypoints_version) not in (None, KEYPOINTS_VERSION):
            raise CbirError(
                f"{self.directory.location} has keypoints of version {version}, and this release "
                f"has {KEYPOINTS_VERSION}; upgrade cbir, or run `cbir index --rebuild`"
            )

    def check_model(self) -> None:
        """Read the models and the covariance from storage, and raise if any is damaged."""
        if name := self.manifest.keypoint_model_file_name:
            read_keypoint_centroids(self.directory, self.manifest, self.get_archive(name).file)
        Model.read(self.directory, self.manifest)
        read_covariance(self.directory, self.manifest)

    def check_files_present(self, file_sizes: Mapping[str, int] | None = None) -> None:
        """Raise unless every listed file has its size in `file_sizes`, by default a new listing."""
        if file_sizes is None:
            file_sizes = {entry.name: entry.size for entry in self.directory.list()}
        for file in self.files:
            if file.name not in file_sizes:
                raise make_missing_error(self.directory, file.name)
            if file_sizes[file.name] != file.byte_count:
                cause = f"it has {file_sizes[file.name]:,} bytes, expected {file.byte_count:,}"
                raise make_corrupt_error(self.directory, file.name, cause)
