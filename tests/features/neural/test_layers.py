import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch", reason="needs the extra `neural`")
layers = pytest.importorskip("cbir.features.neural.layers")


def quantize_rows(matrix):
    scales = np.abs(matrix).max(-1, keepdims=True) / np.float32(127)
    return np.rint(matrix / np.where(scales, scales, 1)).astype(np.float64) * scales


@pytest.mark.parametrize("has_kernel", {False, layers.HAS_INT8_KERNEL})
@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 40), st.booleans())
def test_int8_layer_matches_numpy(has_kernel, token_count, input_count, output_count, has_bias):
    torch.manual_seed(token_count)
    linear = torch.nn.Linear(input_count, output_count, has_bias).requires_grad_(False)
    inputs = torch.randn(2, token_count, input_count) * 10 ** torch.randn(2, token_count, 1)
    inputs[0, 0] = 0
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(layers, "HAS_INT8_KERNEL", has_kernel)
        actual = layers.Int8Linear(linear)(inputs).numpy()
    expected = quantize_rows(inputs.numpy()) @ quantize_rows(linear.weight.numpy()).T
    expected += linear.bias.numpy() if has_bias else 0
    np.testing.assert_allclose(actual, expected, atol=1e-5 * (1 + np.abs(expected).max()))
