"""Reads the use, memory and power of a worker's GPUs from NVML, when a scrape asks or the worker has work."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import Callable
from typing import Any

from ...runtime.logs import log
from ...runtime.nats.bus import Bus
from ...runtime.nats.wire import Message
from ...runtime.process import spawn
from ...runtime.storage.stores import in_thread
from ...schemas.fleet.catalog import Readings
from ...schemas.wire.messages import pack

# A reading that has taken this long is stuck in the driver, and later scrapes do not wait for it.
_STUCK_SECONDS = 2.0
_USE = "nv_gpu_utilization"


class GpuMeter:
    def __init__(self, bus: Bus, uuids: list[str]) -> None:
        self._bus, self._uuids = bus, uuids
        self._nvml: Any = None
        # One at a time, so that a hung driver holds one thread however often Prometheus asks.
        self._reading: asyncio.Task[Readings] | None = None
        self._began_at = 0.0
        self._use: dict[str, float] = {}
        self._complaints: set[str] = set()

    async def listen(self, worker: str) -> None:
        await self._bus.subscribe(self._bus.names.gpus(worker), self._answer)

    def latest_use(self) -> dict[str, float]:
        """Each GPU's use by UUID, from the reading that the last call began. It never waits for the driver."""
        is_fresh = time.monotonic() - self._began_at < _STUCK_SECONDS
        self._start_reading()
        return self._use if is_fresh else {}

    def _start_reading(self) -> asyncio.Task[Readings]:
        if self._reading is None or self._reading.done():
            self._reading = spawn(in_thread(lambda _: self._read()), is_vital=False)
            self._began_at = time.monotonic()
        return self._reading

    def _answer(self, message: Message) -> None:
        if not self._bus.may_answer(message.reply):
            return
        reading = self._start_reading()
        if time.monotonic() - self._began_at > _STUCK_SECONDS:
            self._complain("the driver does not answer")
            self._bus.send(message.reply, pack({}))
        else:
            reading.add_done_callback(
                lambda done: done.cancelled() or self._bus.send(message.reply, pack(done.result()))
            )

    def _read(self) -> Readings:
        readings: Readings = {}
        for uuid in self._uuids:
            try:
                if self._nvml is None:
                    nvml = importlib.import_module("pynvml")
                    nvml.nvmlInit()
                    self._nvml = nvml
                readings[uuid] = _read_gpu(self._nvml, self._nvml.nvmlDeviceGetHandleByUUID(uuid))
            except Exception as error:
                self._complain(str(error))
        self._use = {uuid: values[_USE] for uuid, values in readings.items() if _USE in values}
        return readings

    def _complain(self, reason: str) -> None:
        if reason not in self._complaints:
            self._complaints.add(reason)
            log.warning("cannot read a GPU's metrics from NVML", reason=reason)


def _read_gpu(nvml: Any, gpu: Any) -> dict[str, float]:
    def memory() -> Any:
        try:
            # As in nvidia-smi, what the driver reserves for itself does not count as used.
            return nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)
        except nvml.NVMLError:
            return nvml.nvmlDeviceGetMemoryInfo(gpu)

    # NVML counts in percent, milliwatts and millijoules.
    readers: dict[str, Callable[[], float]] = {
        _USE: lambda: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
        "nv_gpu_memory_total_bytes": lambda: memory().total,
        "nv_gpu_memory_used_bytes": lambda: memory().used,
        "nv_gpu_power_usage": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "nv_gpu_power_limit": lambda: nvml.nvmlDeviceGetPowerManagementLimit(gpu) / 1000,
        "nv_energy_consumption": lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    }
    values = {}
    for name, read in readers.items():
        # Not every device has every figure: a MIG slice has only its memory.
        with contextlib.suppress(nvml.NVMLError):
            values[name] = read()
    return values
