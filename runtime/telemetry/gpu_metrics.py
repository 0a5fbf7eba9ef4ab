"""Asks the workers that have GPUs for their figures, and gives them Triton's names."""

import asyncio
from collections.abc import Iterator

import msgpack
from prometheus_client.core import Metric

from ...schemas.fleet.catalog import Readings
from ...schemas.fleet.view import FleetView
from ..nats.bus import BROKER_ERRORS, Bus

_ANSWER_SECONDS = 1.0
_METRICS = {
    "nv_gpu_utilization": ("gauge", "The share of time in which the GPU was busy, from 0 to 1"),
    "nv_gpu_memory_total_bytes": ("gauge", "The GPU's memory"),
    "nv_gpu_memory_used_bytes": ("gauge", "The GPU's memory that is in use, by any process"),
    "nv_gpu_power_usage": ("gauge", "The GPU's power, in watts"),
    "nv_gpu_power_limit": ("gauge", "The GPU's power limit, in watts"),
    # The library would add "_total" to a counter's name.
    "nv_energy_consumption": ("unknown", "Joules that the GPU has used since its driver was loaded"),
}


async def read_gpus(bus: Bus, view: FleetView) -> Readings:
    """Asks the workers for their GPUs' readings. A GPU that several workers share is listed once."""

    async def ask(worker: str) -> Readings:
        try:
            return msgpack.unpackb((await bus.request(bus.names.gpus(worker), b"", _ANSWER_SECONDS)).data)
        except BROKER_ERRORS:
            return {}

    workers = [member.id for member in view.members.values() if member.gpus and bus.is_connected]
    answers = await asyncio.gather(*map(ask, workers))
    return {uuid: values for answer in answers for uuid, values in answer.items() if values}


def gpu_families(readings: Readings) -> Iterator[Metric]:
    for name, (kind, meaning) in _METRICS.items():
        family = Metric(name, meaning, kind)
        for uuid, values in sorted(readings.items()):
            if name in values:
                family.add_sample(name, {"gpu_uuid": uuid}, values[name])
        if family.samples:
            yield family
