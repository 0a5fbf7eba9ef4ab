"""Linear layers, with their weights in the form that the device multiplies fastest.

Decoding is bound by reading the weights, so on a CPU the aim is to read fewer bytes of them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from ...huggingface.libraries import torch

# From [rows, inputs] to a new tensor of [rows, outputs]. No row's result depends on another row's values.
Linear = Callable[[Any], Any]

_FP16_TOP_EXPONENT = 15
_INT8_TOP = 127
# PyTorch's int8 kernel reads whole vectors, even at the end of a row.
_INT8_INPUT_MULTIPLE = 16
# From here on a product is bound by arithmetic, which is quicker in integers.
_MANY_ROWS = 24
# The bits of an input's second digit.
_FRACTION_BITS = 7


def make_linear(weight: Any, bias: Any | None, as_int8: bool) -> Linear:
    """Chooses the form for weights of [outputs, inputs]. Only `as_int8` changes any of them."""
    if weight.is_cpu and weight.dtype == torch.float32:
        if as_int8 and weight.shape[1] % _INT8_INPUT_MULTIPLE == 0:
            return Int8Linear(weight, bias)
        if _has_fp16_kernels() and (scale := _exact_fp16_scale(weight)):
            return Fp16Linear(weight, bias, scale)
    return functools.partial(torch.nn.functional.linear, weight=weight, bias=bias)


class Fp16Linear:
    """Keeps weights in FP16 for FBGEMM, which multiplies and sums in FP32.

    Most checkpoints have 16 bits for each weight, so in FP32 half of what is read would be zeros.
    """

    def __init__(self, weight: Any, bias: Any | None, scale: float) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight * scale, None if bias is None else bias * scale)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default
        self._unscale = torch.tensor(1 / scale)

    def __call__(self, rows: Any) -> Any:
        return self._multiply(rows, self._packed).mul_(self._unscale)


class Int8Linear:
    """Keeps weights rounded to int8, with a scale for each output.

    Inputs keep more than 8 bits. A few of their features are far larger than the rest, which would round to nothing.
    """

    def __init__(self, weight: Any, bias: Any | None) -> None:
        # Rounded first, so that the weights make up for it.
        self._scales = _int8_steps(weight)[:, 0].bfloat16()
        self._weight = (weight / self._scales[:, None]).round_().clamp_(-_INT8_TOP, _INT8_TOP).char().contiguous()
        self._bias = bias
        # Without these instructions, PyTorch multiplies integers in a plain loop.
        self._has_integer_kernel = torch.cpu._is_vnni_supported()

    def __call__(self, rows: Any) -> Any:
        if self._has_integer_kernel and rows.shape[0] >= _MANY_ROWS:
            product = self._in_integers(rows)
        else:
            product = torch._weight_int8pack_mm(rows.bfloat16(), self._weight, self._scales).float()
        return product if self._bias is None else product.add_(self._bias)

    def _in_integers(self, rows: Any) -> Any:
        """Multiplies each input as two int8 digits: 3.25 steps are 3 steps and 32/128 of one."""
        scaled = rows / (steps := _int8_steps(rows))
        whole = scaled.round()
        fraction = scaled.sub_(whole).mul_(1 << _FRACTION_BITS).round_()
        sums = torch._int_mm(fraction.char(), self._weight.T).bitwise_right_shift_(_FRACTION_BITS)
        return sums.add_(torch._int_mm(whole.char(), self._weight.T)).float().mul_(steps).mul_(self._scales.float())


def _int8_steps(rows: Any) -> Any:
    """For each row, the step that brings its largest value to the end of int8's range."""
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(_INT8_TOP)


@functools.cache
def _has_fp16_kernels() -> bool:
    """Whether FBGEMM's kernels are here. They need AVX2, and PyTorch means to move them to another package."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    try:
        Fp16Linear(torch.ones(1, 1), None, 1.0)(torch.ones(1, 1))
    except (AttributeError, RuntimeError):
        return False
    return True


def _exact_fp16_scale(weight: Any) -> float | None:
    """A factor with which FP16 holds every weight exactly, if there is one."""
    least, most = map(float, weight.aminmax())
    if not 2**-20 < (largest := max(-least, most)) < 2**20:
        return None
    # A power of two changes no digit, and lifts BF16's smallest weights into FP16's range.
    scale = 2.0 ** (_FP16_TOP_EXPONENT - math.frexp(largest)[1])
    parts = (part * scale for part in weight.split(256))
    return scale if all(torch.equal(part.half().float(), part) for part in parts) else None
