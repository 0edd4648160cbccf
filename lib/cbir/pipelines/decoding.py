"""Read and decode the files of a task, prefetching the next few."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby
from time import perf_counter

from cbir.errors import CbirError, InsufficientMemoryError, UnreadableImageError, UsageError
from cbir.executors.base import Executor, Tables
from cbir.executors.task_context import isolate_decoder
from cbir.filesystem import Directory
from cbir.images.decode import DecodedImage, decode_image
from cbir.images.missing_codecs import MissingCodecError
from cbir.sources.containers.members import DamagedContainerError
from cbir.sources.containers.reading import read_member, read_members
from cbir.sources.loading import read_image_bytes
from cbir.sources.records import ImageRecord
from cbir.store.hashing import hash_content

READER_THREAD_COUNT = 8
PREFETCH_FILE_COUNT = 16
MAX_PREFETCH_BYTES = 12 << 20  # per file; a larger one is read when it is decoded
BYTES_PER_TASK = 128 << 20

_IMAGES_PER_TASK = 2000
_FAST_READ_SECONDS = 0.0002
_INITIAL_SLACK_SECONDS = 0.01


def choose_task_count(executor: Executor, file_count: int, byte_count: int) -> int:
    """Return a count of tasks of a few seconds each, so that no core waits long for another."""
    core_count = executor.parallelism
    task_count = max(
        file_count // _IMAGES_PER_TASK,
        min(byte_count // BYTES_PER_TASK, 64 * core_count),
        min(file_count // 125, 4 * core_count),
        1,
    )
    return max(min(-(-task_count // core_count) * core_count, -(-file_count // 8)), 1)


def iterate_records(tables: Tables) -> Iterator[ImageRecord]:
    return (ImageRecord.from_dict(row) for table in tables for row in table.to_pylist())


def decode_records(
    directory: Directory,
    records: Iterable[ImageRecord],
    size: tuple[int, int],
    detail_size: tuple[int, int] | None = None,
) -> Iterator[tuple[ImageRecord, DecodedImage | None]]:
    """Decode the file of each record and set its attributes, or else set its `reason`.

    The file is not read if the record has a `reason`, or a `part`, which holds its descriptors.
    """
    with isolate_decoder(partial(decode_image, size=size, detail_size=detail_size)) as decode:
        for record in prefetch_contents(directory, records):
            is_settled = record.part or record.reason
            yield record, None if is_settled else _decode_record(directory, record, decode)


def prefetch_contents(
    directory: Directory, records: Iterable[ImageRecord]
) -> Iterator[ImageRecord]:
    """Yield `records` in order, most with their `content`. Call `read_content` on each."""
    records = _attach_sequential_contents(directory, records)
    prefetch = partial(_prefetch_content, directory)
    # Threads cost more than a read from the page cache, so they start only once reads are slow.
    slack_seconds = _INITIAL_SLACK_SECONDS
    while slack_seconds > 0 and (record := next(records, None)):
        start_time = perf_counter()
        prefetch(record)
        slack_seconds += _FAST_READ_SECONDS - (perf_counter() - start_time)
        yield record
    with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        yield from pool.map(prefetch, records, buffersize=PREFETCH_FILE_COUNT)


def read_content(directory: Directory, record: ImageRecord) -> bytes:
    """Return the bytes of the file, and release them from `record`."""
    if record.content is not None:
        content, record.content = record.content, None
        return content
    if record.locator:
        return read_member(directory, record.locator)
    if not record.path:
        raise UnreadableImageError("no path")
    return read_image_bytes(directory, record.path)


def _needs_content(record: ImageRecord) -> bool:
    return record.content is None and not record.part and not record.reason


def _attach_sequential_contents(
    directory: Directory, records: Iterable[ImageRecord]
) -> Iterator[ImageRecord]:
    """Read consecutive members of a compressed tar or of Parquet in one pass, in their order."""

    def get_container(record: ImageRecord) -> str | None:
        locator = record.locator if _needs_content(record) else None
        return locator.container if locator and locator.is_sequential else None

    for container, group in groupby(records, get_container):
        if not container:
            yield from group
            continue
        records_by_locator = {record.locator: record for record in group if record.locator}
        for locator, result in read_members(directory, records_by_locator):
            record = records_by_locator[locator]
            if isinstance(result, bytes):
                record.content = result
            else:
                _set_failure(record, result)
            yield record


def _prefetch_content(directory: Directory, record: ImageRecord) -> ImageRecord:
    is_small = (record.file_size or 0) < MAX_PREFETCH_BYTES
    if record.path and _needs_content(record) and is_small:
        with suppress(OSError, CbirError):  # `read_content` tries again, and reports its error
            if record.locator:
                record.content = read_member(directory, record.locator)
            elif len(data := directory.read(record.path, MAX_PREFETCH_BYTES)) < MAX_PREFETCH_BYTES:
                record.content = data
    return record


def _decode_record(
    directory: Directory, record: ImageRecord, decode: Callable[[bytes], DecodedImage]
) -> DecodedImage | None:
    try:
        data = read_content(directory, record)
        record.hash = record.hash if record.is_hashed else hash_content(data)
        image = decode(data)
    except (UnreadableImageError, UsageError, OSError) as error:
        _set_failure(record, error)
        return None
    record.set_image(image)
    return image


def format_failure(error: Exception) -> str:
    """Return the reason that a file is skipped for `error`."""
    return (
        f"could not be read: {error.strerror or error}"
        if isinstance(error, OSError)
        else str(error)
    )


def _set_failure(record: ImageRecord, error: Exception) -> None:
    record.reason = format_failure(error)
    retryable_types = OSError, InsufficientMemoryError, MissingCodecError, DamagedContainerError
    record.is_retryable = isinstance(error, retryable_types)
