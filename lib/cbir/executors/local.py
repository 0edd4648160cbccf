"""The executor for one machine: worker processes, and Arrow files in a temporary directory."""

import mmap
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
from loky import cpu_count

from cbir.arrays import Floats, lists_to_matrix
from cbir.executors import spill
from cbir.executors.base import (
    KMEANS_ITERATIONS,
    KMEANS_SEED,
    Dataset,
    Executor,
    PartitionFunction,
    SortKeys,
    Tables,
    apply_function,
    concatenate_tables,
)
from cbir.executors.workers import run_tasks

type Partition = Callable[[], Tables]


class _SpillDirectory:
    """A directory that is deleted when no dataset on the driver refers to it."""

    def __init__(self, parent: str) -> None:
        with spill.translate_write_errors(parent):
            self.path = tempfile.mkdtemp(dir=parent)
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True)
class _LocalDataset:
    schema: pa.Schema
    partitions: Sequence[Partition]
    directories: Sequence[_SpillDirectory] = ()  # that `partitions` read
    is_stored: bool = False  # whether `partitions` only read files, so the driver may call them


@dataclass(frozen=True)
class _FileHandle[Value]:
    """A pickle whose buffers are memory-mapped files, which all workers share."""

    directory: str
    buffer_count: int

    @cached_property
    def value(self) -> Value:
        buffers = (_map_file(Path(self.directory, str(i))) for i in range(self.buffer_count))
        data = Path(self.directory, "pickle").read_bytes()
        return cast(Value, pickle.loads(data, buffers=buffers))

    def destroy(self) -> None:
        shutil.rmtree(self.directory)


def _map_file(path: Path) -> mmap.mmap | bytearray:
    """Copy-on-write keeps arrays writable, for which Numba has compiled its kernels already."""
    with path.open("rb") as file:
        if not path.stat().st_size:
            return bytearray()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


@dataclass(frozen=True)
class _FileCounter:
    """The count is the size of a file that tasks append to."""

    path: str

    @property
    def value(self) -> int:
        return os.path.getsize(self.path)

    def add(self, term: int) -> None:
        with (
            spill.translate_write_errors(os.path.dirname(self.path)),
            open(self.path, "ab") as file,
        ):
            file.write(bytes(term))


class LocalExecutor(Executor):
    name = "local"
    is_single_machine = True

    def __init__(self, directory: str, parallelism: int) -> None:
        self._directory = directory
        self.parallelism = parallelism

    def from_table(self, table: pa.Table) -> Dataset:
        directory = _SpillDirectory(self._directory)
        tables = (pa.Table.from_batches([batch]) for batch in table.to_batches(100_000) if batch)
        paths = spill.write_partition(directory.path, tables)
        partitions = [partial(spill.read_partition, [path]) for path in paths]
        return _LocalDataset(table.schema, partitions, [directory])

    def map_items[Item](
        self,
        items: Sequence[Item],
        function: Callable[[Item], Iterable[pa.Table]],
        schema: pa.Schema,
        partition_count: int | None = None,
    ) -> Dataset:
        def map_slice(item_slice: Sequence[Item]) -> Tables:
            return apply_function(iter, schema, chain.from_iterable(map(function, item_slice)))

        item_count = len(items)
        count = min(partition_count or item_count, item_count)
        slices = (
            items[i * item_count // count : (i + 1) * item_count // count] for i in range(count)
        )
        return _LocalDataset(schema, [partial(map_slice, each) for each in slices])

    def map_partitions(
        self, dataset: Dataset, function: PartitionFunction, schema: pa.Schema
    ) -> Dataset:
        def map_partition(partition: Partition) -> Tables:
            return apply_function(function, schema, partition())

        source = cast(_LocalDataset, dataset)
        partitions = [partial(map_partition, partition) for partition in source.partitions]
        return _LocalDataset(schema, partitions, source.directories)

    def select_columns(self, dataset: Dataset, names: Sequence[str]) -> Dataset:
        selected = cast(_LocalDataset, super().select_columns(dataset, names))
        return replace(selected, is_stored=cast(_LocalDataset, dataset).is_stored)

    def concatenate(self, datasets: Sequence[Dataset]) -> Dataset:
        sources = cast(Sequence[_LocalDataset], datasets)
        return _LocalDataset(
            sources[0].schema,
            [partition for source in sources for partition in source.partitions],
            [directory for source in sources for directory in source.directories],
        )

    def repartition(
        self, dataset: Dataset, key: str | None, partition_count: int, sort_keys: SortKeys = ()
    ) -> Dataset:
        directory = _SpillDirectory(self._directory)
        write = partial(
            spill.write_shuffle, directory.path, key=key, partition_count=partition_count
        )
        paths = list(chain.from_iterable(self._run_partitions(dataset, write)))
        partitions = [
            partial(spill.read_shuffle, paths, index, sort_keys)
            for index in range(partition_count if paths else 0)
        ]
        return _LocalDataset(dataset.schema, partitions, [directory])

    def materialize(self, dataset: Dataset) -> Dataset:
        directory = _SpillDirectory(self._directory)
        results = self._run_partitions(dataset, partial(spill.write_partition, directory.path))
        partitions = [partial(spill.read_partition, paths) for paths in results if paths]
        return _LocalDataset(dataset.schema, partitions, [directory], is_stored=True)

    def collect(self, dataset: Dataset) -> pa.Table:
        return concatenate_tables(self.iterate(dataset), dataset.schema)

    def iterate(self, dataset: Dataset) -> Tables:
        stored = cast(_LocalDataset, dataset)
        if not stored.is_stored:
            stored = cast(_LocalDataset, self.materialize(dataset))
        for partition in stored.partitions:
            yield from partition()

    def broadcast[Value](self, value: Value) -> _FileHandle[Value]:
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        with spill.translate_write_errors(self._directory):
            directory = tempfile.mkdtemp(dir=self._directory)
            Path(directory, "pickle").write_bytes(data)
            for index, buffer in enumerate(buffers):
                Path(directory, str(index)).write_bytes(buffer.raw())
        return _FileHandle(directory, len(buffers))

    def create_counter(self) -> _FileCounter:
        with spill.translate_write_errors(self._directory):
            descriptor, path = tempfile.mkstemp(dir=self._directory)
        os.close(descriptor)
        return _FileCounter(path)

    @contextmanager
    def preload_kmeans(self) -> Iterator[None]:
        """Import scikit-learn in a spare worker. As the last to finish, it gets the next task."""
        with ThreadPoolExecutor(1) as thread:
            if self.parallelism > 1:
                thread.submit(run_tasks, [_import_kmeans], 1)
            yield

    def fit_kmeans(self, dataset: Dataset, cluster_count: int) -> Floats:
        partitions = cast(_LocalDataset, dataset).partitions
        return run_tasks([partial(_fit_kmeans, partitions, cluster_count, self.parallelism)], 1)[0]

    def _run_partitions[Result](
        self, dataset: Dataset, function: Callable[[Tables], Result]
    ) -> list[Result]:
        def run_partition(partition: Partition) -> Result:
            return function(partition())

        partitions = cast(_LocalDataset, dataset).partitions
        return run_tasks([partial(run_partition, each) for each in partitions], self.parallelism)


def _import_kmeans() -> None:
    import_module("sklearn.cluster")


def _fit_kmeans(partitions: Sequence[Partition], cluster_count: int, thread_count: int) -> Floats:
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    tables = (table for partition in partitions for table in partition())
    # Threads add their sums in any order. In float64 that does not show in a float32 centroid.
    points = np.concatenate([lists_to_matrix(t["vector"]) for t in tables], dtype=np.float64)
    model = KMeans(
        cluster_count,
        init="random",
        n_init=1,
        max_iter=KMEANS_ITERATIONS,
        random_state=KMEANS_SEED,
        copy_x=False,
    )
    with threadpool_limits(thread_count, "openmp"):
        return np.asarray(model.fit(points).cluster_centers_, np.float32)


@contextmanager
def open_local_executor(worker_count: int | None = None) -> Iterator[LocalExecutor]:
    """Yield an executor with `worker_count` processes, by default one per available core."""
    with spill.create_temporary_directory() as directory:
        yield LocalExecutor(directory, worker_count or cpu_count())
