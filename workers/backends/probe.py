"""Tests whether a model's rows are independent, by running made-up requests apart and joined.

A variable first dimension may be time, boxes or tokens, so it proves nothing. The test asks for all of this:

- Every output has as many rows as the inputs, in every run.
- Joined requests get what they got alone, within the rounding of another batch size.
- A request's answer stays the same when only its neighbours' values change. Both runs have the same shapes, and so
  the same kernels, which shows a leak that is smaller than that rounding.
- Every output has followed its inputs at least once. One that is constant or NaN would pass any comparison.

The inputs are seeded, so every instance of a model runs the same test.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ...schemas.config.model_config import Config, datatype_of, model_dims
from ...schemas.config.sequences import model_tensors
from ...schemas.wire.arrays import Array, dtype_of, from_array
from ...schemas.wire.messages import Request
from ..cuda.faults import exit_if_gpu_is_lost
from ..model.outcomes import MODEL_FAULTS
from .base import Backend

# By tensor. The first dimension is the rows.
Values = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]

# For the other variable dimensions, until the model takes one: tokens, small and large images, audio.
_SIZES = (12, 3, 64, 224, 4096)
_MOST_ELEMENTS, _MOST_ROWS = 1 << 21, 32
# As shares of an output's spread and of its largest value. A GPU may compute in 16 bits whatever the tensors' types.
_ROUNDING, _HALF_ROUNDING, _SAME_KERNELS = (5e-4, 1e-5), (1e-2, 1e-2), 1e-6
_ZERO_OR_ONE = re.compile("mask|type|segment", re.IGNORECASE)
_WORDS = ("the", "good", "bad", "movie", "a", "is", "not", "very", "1", "42")


class _Range(NamedTuple):
    """What one request's values are drawn from. Both ends count."""

    floats: tuple[float, float]
    integers: tuple[int, int]


_UNIT, _ZEROS, _BITS = _Range((0, 1), (1, 1)), _Range((0, 0), (0, 0)), _Range((-3, 3), (0, 1))
_PIXELS, _NEGATIVE, _WIDE = _Range((0, 255), (0, 99)), _Range((-30, 0), (0, 4)), _Range((-1000, 1000), (0, 9))
# Each trial has three requests, and then what replaces the neighbours of the second. Their ranges differ, so that a
# threshold, a maximum or a mean over the batch is not what it is over one request.
_TRIALS = (
    (_UNIT, _UNIT, _UNIT, _Range((1, 9), (1, 1))),
    (_BITS, _BITS, _BITS, _UNIT),
    (_ZEROS, _BITS, _UNIT, _BITS),
    (_PIXELS, _BITS, _NEGATIVE, _WIDE),
    (_WIDE, _NEGATIVE, _WIDE, _PIXELS),
)


class Doubt(NamedTuple):
    """Why requests must not be joined."""

    reason: str
    # The rows were seen to depend on each other. Otherwise nothing was shown either way.
    is_proven: bool = False


class _Dependent(Exception):
    """The rows are not independent."""


class _Refused(Exception):
    """The model raised."""


def probe_rows(backend: Backend, config: Config, *, is_on_gpu: bool) -> Doubt | None:
    """Runs the test, and returns why requests must not be joined, or None if they may."""
    try:
        unmoved = _Probe(backend, config, is_on_gpu).run_trials()
    except _Dependent as finding:
        return Doubt(str(finding), is_proven=True)
    except _Refused as refusal:
        return Doubt(str(refusal))
    if unmoved:
        return Doubt(f"output {unmoved[0]!r} was constant or NaN for made-up inputs, which shows nothing")
    return None


class _Probe:
    def __init__(self, backend: Backend, config: Config, is_on_gpu: bool) -> None:
        self._backend, self._is_on_gpu, self._random = backend, is_on_gpu, np.random.default_rng(0)
        inputs, outputs = (model_tensors(config, side) for side in ("input", "output"))
        self._dims = {name: model_dims(config, entry)[1:] for name, entry in inputs.items()}
        self._datatypes = {name: datatype_of(entry["data_type"]) for name, entry in inputs.items()}
        is_half = {entry["data_type"] for entry in (*inputs.values(), *outputs.values())} & {"TYPE_FP16", "TYPE_BF16"}
        self._is_close = partial(_is_within, *(_HALF_ROUNDING if is_half or is_on_gpu else _ROUNDING))
        self._most_rows = min(config["max_batch_size"], _MOST_ROWS)
        self._rows = (1, 2, 1) if self._most_rows >= 4 else (1, 1)
        # By output, a hash of each different row that it has had.
        self._seen: dict[str, set[int]] = {name: set() for name in outputs}

    def run_trials(self) -> list[str]:
        """Runs every trial, and returns the outputs that never followed the inputs."""
        shapes, refusals = self._find_shapes(), []
        for number, (*ranges, other) in enumerate(_TRIALS):
            requests = [self._draw(shapes, rows, drawn) for rows, drawn in zip(self._rows, ranges, strict=False)]
            try:
                alone = [self._run([request])[0] for request in requests]
            except _Refused as refusal:
                # These values are not for this model, as with an index that is out of range.
                refusals.append(str(refusal))
                continue
            changed = [r if at == 1 else self._draw(shapes, 1, other) for at, r in enumerate(requests)]
            # One trial fills the batch, for a model that looks further back than a few rows.
            copies = 1 if number != 1 else max(1, self._most_rows // sum(self._rows))
            try:
                joined = self._run(requests * copies)
            except _Refused as refusal:
                raise _Refused(f"it fails on joined requests that it takes one by one: {refusal}") from None
            _compare(alone * copies, joined, self._is_close, "differs between a joined run and separate ones")
            try:
                beside_others = self._run(changed * copies)[1]
            except _Refused:
                continue
            is_same = partial(_is_within, 0, _SAME_KERNELS)
            _compare([joined[1]], [beside_others], is_same, "changes with its batch's other requests, or by chance")
            self._note(alone)
        if len(refusals) == len(_TRIALS):
            raise _Refused(f"it fails on made-up requests: {refusals[0]}")
        return [name for name, rows in self._seen.items() if len(rows) < 2]

    def _find_shapes(self) -> Shapes:
        refusal = None
        for shapes in _shapes_to_try(self._dims):
            try:
                self._run([self._draw(shapes, 1, _UNIT)])
            except _Refused as error:
                refusal = refusal or str(error)
            else:
                return shapes
        raise _Refused(f"it takes none of the made-up inputs: {refusal or 'they would be too large'}")

    def _draw(self, shapes: Shapes, rows: int, drawn: _Range) -> Values:
        return {name: self._array(name, (rows, *shape), drawn) for name, shape in shapes.items()}

    def _array(self, name: str, shape: tuple[int, ...], drawn: _Range) -> Array:
        datatype, (least, most) = self._datatypes[name], drawn.integers
        if "FP" in datatype or datatype == "BF16":
            return self._random.uniform(*drawn.floats, shape).astype(dtype_of(datatype))
        # On a GPU, an index that is out of range ends the process. Small integers are pixels or sound, not indices.
        may_be_index = self._is_on_gpu and datatype.endswith(("32", "64"))
        if datatype == "BOOL" or may_be_index or _ZERO_OR_ONE.search(name):
            most = min(most, 1)
        numbers = self._random.integers(least, most, shape, endpoint=True)
        if datatype != "BYTES":
            return numbers.astype(dtype_of(datatype))
        texts = [str(n) if n < 2 else " ".join(self._random.choice(_WORDS, 1 + n % 5)) for n in numbers.ravel()]
        return np.array([text.encode() for text in texts], object).reshape(shape)

    def _run(self, batch: list[Values]) -> list[Values]:
        """Runs the requests as one batch, and returns each one's outputs."""
        backend, names = self._backend, tuple(self._seen)
        requests = [Request([from_array(*item) for item in values.items()], outputs=names) for values in batch]
        try:
            produced = backend.wait(backend.run(backend.gather(requests)))
            # Copies, since the next run may write into the same memory.
            outputs = {name: np.array(produced[name]) for name in names}
        except MODEL_FAULTS as error:
            exit_if_gpu_is_lost()
            raise _Refused(" ".join(f"{type(error).__name__}: {error}".split())[:200]) from None
        ends = np.cumsum([request.inputs[0].shape[0] for request in requests])
        for name, array in outputs.items():
            if array.shape[:1] != (ends[-1],):
                raise _Dependent(f"output {name!r} has shape {list(array.shape)} for a batch of {ends[-1]}")
        parts = {name: np.split(array, ends[:-1]) for name, array in outputs.items()}
        return [{name: parts[name][index] for name in names} for index in range(len(batch))]

    def _note(self, answers: list[Values]) -> None:
        for answer in answers:
            for name, array in answer.items():
                rows = array.reshape(len(array), -1)
                self._seen[name] |= {
                    hash(tuple(r) if r.dtype == object else r.tobytes()) for r in rows if np.all(r == r)
                }


def _shapes_to_try(dims: dict[str, list[int]]) -> Iterator[Shapes]:
    """Yields shapes with each size in all variable dimensions. An image's variable channels, first or last, get 3."""
    tried: list[Shapes] = []
    for size in _SIZES:
        for channels in (None, 0, 2):
            shapes = {
                name: tuple(
                    fixed if fixed != -1 else 3 if own == [-1, -1, -1] and axis == channels else size
                    for axis, fixed in enumerate(own)
                )
                for name, own in dims.items()
            }
            is_small = all(-1 not in dims[name] or prod(shape) <= _MOST_ELEMENTS for name, shape in shapes.items())
            if is_small and shapes not in tried:
                tried.append(shapes)
                yield shapes


def _compare(
    expected: list[Values], found: list[Values], is_close: Callable[[Array, Array], bool], problem: str
) -> None:
    for name in expected[0]:
        ones, others = ([answer[name] for answer in answers] for answers in (expected, found))
        if [a.shape for a in ones] != [a.shape for a in others]:
            raise _Dependent(f"output {name!r} {problem}")
        one, other = (np.concatenate([array.ravel() for array in arrays]) for arrays in (ones, others))
        if not (is_close if "float" in one.dtype.name else np.array_equal)(one, other):
            raise _Dependent(f"output {name!r} {problem}")


def _is_within(of_spread: float, of_largest: float, one: Array, other: Array) -> bool:
    """Whether they differ by no more than these shares of the values' spread and of their largest size."""
    one, other = one.astype(np.float64), other.astype(np.float64)
    # A huge value is a mask's, and would hide every difference.
    ordinary = one[np.abs(one) < 1e9]
    allowed = of_spread * np.ptp(ordinary) + of_largest * np.abs(ordinary).max() if ordinary.size else 0
    return np.allclose(other, one, rtol=_SAME_KERNELS, atol=allowed, equal_nan=True)
