import hashlib
import time
from threading import Barrier

from cbir.filesystem import open_directory
from cbir.pipelines import decoding
from cbir.pipelines.decoding import decode_records
from cbir.sources.records import ImageRecord
from tests.photos import write_photo

SIZE = (64, 64)


class RecordingDirectory:
    """Records the name of each file that is read, and calls `before_read`."""

    def __init__(self, path, before_read=lambda: None):
        self.directory, self.before_read, self.read_names = open_directory(path), before_read, []

    def read(self, name, limit):
        self.read_names.append(name)
        self.before_read()
        return self.directory.read(name, limit)


def write_records(directory, count):
    return [ImageRecord(write_photo(directory / f"{seed}.jpg", seed).name) for seed in range(count)]


def hash_files(directory, records):
    return [hashlib.sha256((directory / record.path).read_bytes()).digest() for record in records]


def test_files_are_read_concurrently_after_a_slow_read_and_yielded_in_order(tmp_path):
    records = write_records(tmp_path, 1 + 2 * decoding.READER_THREAD_COUNT)
    barrier = Barrier(decoding.READER_THREAD_COUNT, timeout=60)

    def delay_read():
        barrier.wait() if len(directory.read_names) > 1 else time.sleep(0.05)

    directory = RecordingDirectory(tmp_path, delay_read)
    decoded = [record for record, image in decode_records(directory, records, SIZE) if image]
    assert [record.hash for record in decoded] == hash_files(tmp_path, records)
    assert len(directory.read_names) == len(records)
    assert all(record.content is None for record in records)


def test_prefetching_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_INITIAL_SLACK_SECONDS", 0)
    write_records(tmp_path, 1)
    records = (ImageRecord("0.jpg") for _ in range(1000))
    decoded = decode_records(open_directory(tmp_path), records, SIZE)
    next(decoded)
    decoded.close()
    assert len(list(records)) >= 1000 - decoding.PREFETCH_FILE_COUNT - 1


def test_large_file_is_read_whole_whether_or_not_its_size_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PREFETCH_BYTES", 100)
    records, directory = write_records(tmp_path, 2), RecordingDirectory(tmp_path)
    records[0].file_size = (tmp_path / "0.jpg").stat().st_size
    assert all(image for _, image in decode_records(directory, records, SIZE))
    assert [record.hash for record in records] == hash_files(tmp_path, records)
    assert directory.read_names.count("0.jpg") == 1


def test_failure_is_set_on_its_record_and_a_described_file_is_not_read(tmp_path):
    records = [
        ImageRecord("missing.jpg"),
        ImageRecord(),
        ImageRecord("stored.jpg", part="images/1"),
    ]
    directory = RecordingDirectory(tmp_path)
    decoded = decode_records(directory, [*records, *write_records(tmp_path, 1)], SIZE)
    assert [(record.reason, bool(image)) for record, image in decoded] == [
        ("could not be read: No such file or directory", False),
        ("no path", False),
        (None, False),
        (None, True),
    ]
    assert "stored.jpg" not in directory.read_names
