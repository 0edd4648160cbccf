"""A remote stream reads as `BytesIO` does, and fetches each byte of its span once."""

import io
import random

import pytest

from cbir.filesystem import remote_stream
from cbir.filesystem.remote_stream import RemoteStream

DATA = random.Random(0).randbytes(1000)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(remote_stream, "BLOCK_BYTES", 64)


def open_stream(span, requests):
    def fetch_range(start, stop):
        requests.append((start, stop))
        return memoryview(DATA[start:stop])

    return io.BufferedReader(RemoteStream(span, lambda: len(DATA), fetch_range), 16)


@pytest.mark.parametrize("span", [(0, 0), (0, 1000), (130, 555), (900, 2000)])
def test_random_reads(span):
    rng, expected = random.Random(1), io.BytesIO(DATA)
    with open_stream(span, []) as stream:
        for _ in range(200):
            position = rng.choice(
                [(rng.randrange(1100), 0), (rng.randrange(9), 1), (-rng.randrange(999), 2)]
            )
            size = rng.choice([-1, rng.randrange(200)])
            assert stream.seek(*position) == expected.seek(*position)
            assert stream.read(size) == expected.read(size)


def test_span_is_fetched_once():
    with open_stream((100, 250), requests := []) as stream:
        stream.seek(100)
        assert b"".join(stream.read(10) for _ in range(15)) == DATA[100:250]
    assert sorted(requests) == [(100, 164), (164, 228), (228, 250)]
