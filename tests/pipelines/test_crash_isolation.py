"""A file that crashes its decoder, or whose codec is missing, is skipped with that reason."""

import resource
import signal
from functools import partial

from PIL import WebPImagePlugin

import cbir
from cbir.filesystem import open_directory
from cbir.filesystem.local import LocalDirectory
from cbir.pipelines import inputs
from cbir.pipelines.decoding import decode_records
from cbir.sources.records import ImageRecord
from tests.messy import encode_image, generate_scene
from tests.photos import write_photos


def test_crashing_file_is_skipped_by_index_and_batch(tmp_path, monkeypatch):
    class CrashingDirectory(LocalDirectory):
        """Makes the worker's decoder crash on one file. No known file crashes the real one."""

        def read(self, name, limit=None):
            from cbir.images import formats

            def detect_format(file, length, detect_format=formats.detect_format):
                file.seek(0)
                if file.read(8) == b"segfault":
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
                    signal.raise_signal(signal.SIGSEGV)
                return detect_format(file, length)

            if formats.detect_format.__module__ == formats.__name__:
                formats.detect_format = detect_format
            return super().read(name, limit)

    source, index = tmp_path / "photos", tmp_path / "index"
    write_photos(source, 6)
    (source / "crash.jpg").write_bytes(b"segfault")
    monkeypatch.setattr(inputs, "open_directory", partial(CrashingDirectory, open_parent=None))
    assert cbir.build(source, index).images == 6
    expected = [{"path": "crash.jpg", "reason": "crashed the decoder (SIGSEGV)"}]
    assert cbir.Index(index).skipped().to_pylist() == expected
    summary = cbir.batch(index, source, tmp_path / "hits")
    assert (summary.queries, summary.skipped.to_pylist()) == (6, expected)


def test_missing_codec_is_marked_for_retry(monkeypatch):
    records = [
        ImageRecord(content=data) for data in (encode_image(generate_scene(1), "WEBP"), b"text")
    ]
    monkeypatch.setattr(WebPImagePlugin, "SUPPORTED", False)
    decoded = decode_records(open_directory("."), records, (64, 64))
    assert [(record.reason[:22], record.is_retryable) for record, _ in decoded] == [
        ("missing codec for WEBP", True),
        ("not an image", False),
    ]
