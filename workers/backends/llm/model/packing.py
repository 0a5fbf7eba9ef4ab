"""Makes FP32 linear layers quicker on a CPU, without changing a weight.

Decoding is bound by reading the weights. Most checkpoints have 16 bits for each, so in FP32 half of what is read is
zeros. FBGEMM reads FP16 weights, laid out for few rows, and multiplies and sums in FP32. A layer is handed to it only
if every weight comes back exactly; the others stay as they are.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..libraries import torch

_FP16_TOP_EXPONENT = 15


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: Any, scaled_weight: Any, scale: float) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias * scale
        self._packed = torch.ops.quantized.linear_prepack_fp16(scaled_weight, bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default
        self._unscale = torch.tensor(1 / scale)
        # Only its shape, for those who count the model's parameters.
        self.weight = torch.nn.Parameter(linear.weight.to("meta"), requires_grad=False)

    def forward(self, rows: Any) -> Any:
        return self._multiply(rows, self._packed).mul_(self._unscale)


def pack_linear_layers(model: Any) -> None:
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not _has_kernels():
        return
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]

    def pack(name: str) -> None:
        if packed := _packed(model.get_submodule(name)):
            # One that is tied to the embedding stays, and is still counted once.
            if model.get_submodule(name).weight is model.get_input_embeddings().weight:
                del packed.weight
            model.set_submodule(name, packed)

    # The last is the largest.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(pack, reversed(names)))


def _has_kernels() -> bool:
    """Whether the packed kernels are here. They need AVX2, and PyTorch means to move them to another package."""
    try:
        PackedLinear(torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1), 1.0)(torch.ones(1, 1))
    except (AttributeError, RuntimeError):
        return False
    return True


def _packed(linear: Any) -> PackedLinear | None:
    least, most = map(float, linear.weight.aminmax())
    if not 2**-20 < (largest := max(-least, most)) < 2**20:
        return None
    # A power of two changes no digit, and lifts BF16's smallest weights into FP16's range.
    scale = 2.0 ** (_FP16_TOP_EXPONENT - math.frexp(largest)[1])
    scaled = linear.weight * scale
    if not all(torch.equal(part.half().float(), part) for part in scaled.split(256)):
        return None
    return PackedLinear(linear, scaled, scale)
