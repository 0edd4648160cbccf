"""Faster replacements for a network's linear layers on a CPU. Importing this imports torch."""

from collections.abc import Callable
from typing import Any

import torch

_MAX_INT8 = 127
_CAPABILITIES = torch.cpu.get_capabilities()
# torch's default is MKL, which leaves half of the vector width of an AMD processor unused.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and _CAPABILITIES["architecture"] == "x86_64"
# Without it, `torch._int_mm` is a scalar loop.
HAS_INT8_KERNEL = HAS_ONEDNN and _CAPABILITIES.get("avx512_vnni", False)


class OneDnnLinear(torch.nn.Module):  # type: ignore[misc]
    """`linear` in float32, computed by oneDNN."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Any) -> Any:
        return torch.nn.functional.linear(inputs.to_mkldnn(), self.weight, self.bias).to_dense()


class Int8Linear(torch.nn.Module):  # type: ignore[misc]
    """`linear` with int8 operands: a scale for each output's weights, and for each input token."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        codes, scales = _quantize_rows(linear.weight.detach())
        self.codes = codes.T.to(torch.int8 if HAS_INT8_KERNEL else torch.float32)
        self.scales = scales.T
        self.bias = torch.zeros(()) if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Any) -> Any:
        codes, scales = _quantize_rows(inputs.flatten(0, -2))
        multiply = torch._int_mm if HAS_INT8_KERNEL else torch.mm
        products = multiply(codes.to(self.codes.dtype), self.codes).float().mul_(scales)
        outputs = torch.addcmul(self.bias, products, self.scales, out=products)
        return outputs.unflatten(0, inputs.shape[:-1])


def replace_linear_layers(network: Any, create_layer: Callable[[Any], Any]) -> None:
    """Replace each `torch.nn.Linear` of `network`, except those inside torch's own attention."""
    for name, module in list(network.named_modules()):
        if type(module) is torch.nn.Linear:
            network.set_submodule(name, create_layer(module))


def _quantize_rows(matrix: Any) -> tuple[Any, Any]:
    """Return whole numbers up to ±`_MAX_INT8`, as floats, and the column of their scales."""
    scales = matrix.abs().amax(1, keepdim=True).clamp_(1e-30).div_(_MAX_INT8)
    return (matrix / scales).round_(), scales
