import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from cbir.config import require_positive_integer
from cbir.errors import CbirError, UsageError
from cbir.features.neural.server import run_inference, serve_inference


def negate_on_thread(array):
    return -array, threading.get_ident()


def test_concurrent_requests_get_their_own_results_from_one_thread():
    arrays = [np.arange(seed, seed + 100_000 * seed) for seed in range(12)]
    with serve_inference() as address, ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(lambda array: run_inference(partial(negate_on_thread, array), address), arrays)
        )
    for (actual, _), array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(actual, -array)
    assert len({thread_id for _, thread_id in results}) == 1


def test_error_reaches_the_client():
    with serve_inference() as address, pytest.raises(UsageError, match="k is 0"):
        run_inference(partial(require_positive_integer, "k", 0), address)


def test_truncated_request_is_ignored_silently(capsys):
    with serve_inference() as address:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            connection.sendall(b"\x80\x05\x95")
        assert run_inference(os.getpid, address) == os.getpid()
    assert not capsys.readouterr().err


def test_socket_is_private_and_is_removed():
    with serve_inference() as address:
        assert Path(address).parent.stat().st_mode & 0o077 == 0
    assert not Path(address).exists()
    with pytest.raises(CbirError, match="lost its connection"):
        run_inference(os.getpid, address)
