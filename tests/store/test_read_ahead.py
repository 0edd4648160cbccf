import numpy as np
import pytest

from cbir.store.cache import Cache
from cbir.store.read_ahead import read_ahead


def test_reservation_evicts_entries_and_is_limited_to_half():
    cache = Cache(10_000)
    for key in "abc":
        cache.put(key, np.zeros(2500, np.uint8))
    assert not cache.reserve_bytes(5001)
    assert "a" in cache
    assert cache.reserve_bytes(4000)
    assert [key in cache for key in "abc"] == [False, True, True]
    assert not cache.reserve_bytes(1001)


@pytest.mark.parametrize("key_bytes", [1, 100, 10_000])
def test_results_are_in_order_and_the_window_fits_the_cache(key_bytes):
    cache, keys, started_keys = Cache(1000), [*range(300), 299, 0, 0], []

    def negate_key(key):
        started_keys.append(key)
        return -key

    results = []
    for result in read_ahead(
        negate_key, keys, lambda key: key % 7 == 0, lambda _: key_bytes, cache
    ):
        results.append(result)
        assert (len(started_keys) - len(results)) * key_bytes <= 500
    assert results == [-key for key in keys]
    assert cache.reserve_bytes(500)


def test_error_is_raised_in_order_and_releases_the_reservations():
    cache = Cache(1000)
    results = read_ahead(lambda key: 6 // key, [1, 2, 0, 3], lambda _: False, lambda _: 10, cache)
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert cache.reserve_bytes(500)
