"""Moves a batch's tensors to a GPU and back, on streams of their own, so that uploads run beside computing.

No call here waits for the GPU, except `Flight.land`. Memory that the GPU may still use is kept by the batch's Flight.
"""

import contextlib
from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...schemas.wire.arrays import Array
from .pool import Block, Pool

if TYPE_CHECKING:
    from .driver import Event, Gpu


class DeviceArray(NamedTuple):
    """A row-major tensor in the GPU's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Whatever keeps that memory alive.
    owner: object

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class _Pinned:
    """An array made of this keeps the block from being reused, and so does each view of that array."""

    def __init__(self, block: Block, size: int) -> None:
        self._block = block
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (block.address, False)}


class Feeder:
    def __init__(self, gpu: "Gpu") -> None:
        self.gpu = gpu
        self._pinned, self._device = Pool(gpu.allocate_pinned, gpu.free_pinned), Pool(gpu.allocate, gpu.free)

    def pinned_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = prod(shape) * dtype.itemsize
        return np.asarray(_Pinned(self._pinned.take(size), size)).view(dtype).reshape(shape)

    def device_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """Its address is never 0, even where it has no elements."""
        block = self._device.take(prod(shape) * dtype.itemsize)
        return DeviceArray(block.address, tuple(shape), dtype, block)

    def trim(self) -> None:
        self.gpu.enter()
        self._device.trim()
        self._pinned.trim()


class Flight:
    """One batch's way through the GPU: `send`, then `computing` with `fetch` in it, then `land`."""

    def __init__(self, feeder: Feeder, inputs: dict[str, Array], output_names: list[str]) -> None:
        self.inputs, self.output_names = inputs, output_names
        # Every input but strings.
        self.on_device: dict[str, DeviceArray] = {}
        self._feeder, self._gpu = feeder, feeder.gpu
        self._outputs: dict[str, Array] = {}
        self._in_use: list[object] = []
        self._last: Event | None = None

    def send(self) -> None:
        with self._settling_on_failure():
            for name, array in self.inputs.items():
                if array.dtype != object:
                    self.on_device[name] = target = self._feeder.device_array(array.shape, array.dtype)
                    if array.size:
                        self._gpu.upload(target.address, array.ctypes.data, array.nbytes)
            self._last = self._gpu.uploads.mark()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """What is queued on the compute stream in here runs once the inputs have arrived."""
        self._gpu.enter()
        with self._settling_on_failure():
            if self._last:
                self._gpu.compute.follow(self._last)
            yield

    def keep(self, memory: object) -> None:
        """Until the batch has landed."""
        self._in_use.append(memory)

    def fetch(self, outputs: dict[str, DeviceArray | Array]) -> None:
        """Copies them to the host, after what is on the compute stream now."""
        self.keep(outputs)
        self._gpu.downloads.follow(self._gpu.compute.mark())
        for name, output in outputs.items():
            if isinstance(output, DeviceArray):
                self._outputs[name] = target = self._feeder.pinned_array(output.shape, output.dtype)
                if target.size:
                    self._gpu.download(target.ctypes.data, output.address, target.nbytes)
            else:
                self._outputs[name] = output
        self._last = self._gpu.downloads.mark()
        # An output may be the model's own buffer, which the next batch writes to.
        self._gpu.compute.follow(self._last)

    def land(self) -> dict[str, Array]:
        self._gpu.enter()
        if self._last:
            self._last.wait()
        self.inputs, self.on_device, self._in_use = {}, {}, []
        return self._outputs

    @contextlib.contextmanager
    def _settling_on_failure(self) -> Iterator[None]:
        """The batch's blocks are about to be reused, so what has been queued on them must be over first."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                for stream in (self._gpu.uploads, self._gpu.compute, self._gpu.downloads):
                    stream.wait()
            raise
