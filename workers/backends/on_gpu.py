"""The base of backends that can be given their inputs in a GPU's memory."""

from abc import abstractmethod
from typing import Any

import numpy as np

from ...schemas.config.model_config import Config
from ...schemas.wire.arrays import Array, dtype_of
from ...schemas.wire.messages import Request
from ...schemas.wire.tensor import Tensor
from ..cuda.feeder import DeviceArray, Feeder, Flight
from .base import Context
from .joined import JoinedBackend


class GpuBackend(JoinedBackend):
    """Assembles a batch in pinned memory, and copies it while the one before computes."""

    overlaps = True

    def __init__(self, config: Config, context: Context) -> None:
        from ..cuda.driver import Gpu  # A subclass's module is also imported where there is no GPU.

        super().__init__(config, context)
        self.gpu = Gpu(context.slot.device)
        self.feeder = Feeder(self.gpu)

    @abstractmethod
    def launch(self, flight: Flight) -> dict[str, DeviceArray | Array]:
        """Queue the work on `self.gpu.compute`, without waiting for it, and say where each output will be."""

    def gather(self, requests: list[Request]) -> Any:
        self.gpu.enter()
        flight = Flight(self.feeder, *super().gather(requests))
        flight.send()
        return flight

    def assemble(self, parts: list[Tensor], shape: tuple[int, ...]) -> Array:
        if parts[0].datatype == "BYTES":
            return super().assemble(parts, shape)
        array = self.feeder.pinned_array(shape, dtype_of(parts[0].datatype))
        target, start = array.reshape(-1).view(np.uint8), 0
        for part in parts:
            # Unlike a memoryview, numpy lets other threads run while it copies.
            target[start : start + len(part.data)] = np.frombuffer(part.data, np.uint8)
            start += len(part.data)
        return array

    def run(self, batch: Any) -> Any:
        with batch.computing():
            batch.fetch(self.launch(batch))
        return batch

    def wait(self, produced: Flight) -> dict[str, Array]:
        return produced.land()

    def free_memory(self) -> None:
        self.feeder.trim()
