from concurrent.futures import ThreadPoolExecutor

from cbir.features.neural.device import prepare_inference
from tests.two_tower_models import import_libraries


def test_overlapping_inference_keeps_its_own_thread_count():
    """A text's vector depends on the count, and a server embeds texts and images concurrently."""
    torch, _ = import_libraries()

    def get_thread_count():
        with prepare_inference("text"):
            return torch.get_num_threads()

    default_count = torch.get_num_threads()
    with prepare_inference("vision", default_count + 1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_thread_count).result() == default_count
        assert torch.get_num_threads() == default_count + 1
    assert torch.get_num_threads() == default_count
