"""Carries the metrics that a model defines from its instance to whoever serves /metrics."""

import asyncio
import secrets
import time
from collections.abc import Callable

from ....runtime.alarm import Alarm
from ....runtime.nats.bus import Bus
from ....schemas.config.model_config import runs_python
from ....schemas.wire.generation import generates_text
from ....schemas.wire.messages import pack
from ...launch import Launch

_SHORTEST_PAUSE_SECONDS = 0.1
# However many series a model has, reporting their changes takes a hundredth of the time at most.
_PAUSE_PER_SECOND_SPENT = 100
_HEADER_BYTES = 2048


class _Reporter:
    def __init__(self, bus: Bus, launch: Launch) -> None:
        from ...backends.pb_utils.metrics import registry

        self._bus, self._registry = bus, registry
        self._header = {"process": secrets.token_hex(8), "instance": launch.name, "started_at": time.time()}
        self._alarm, self._not_before = Alarm(self.report), 0.0
        loop = asyncio.get_running_loop()
        registry.on_change = lambda: loop.call_soon_threadsafe(lambda: self._alarm.set(self._not_before))

    def report(self, question: str = "") -> None:
        started = time.thread_time()
        data, size = pack(self._registry.read()), self._bus.max_payload - _HEADER_BYTES
        parts = [data[start : start + size] for start in range(0, len(data), size)]
        for index, part in enumerate(parts):
            report = {**self._header, "question": question, "part": index, "parts": len(parts), "data": part}
            self._bus.send(self._bus.names.internal("model-metrics"), pack(report))
        pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_PER_SECOND_SPENT * (time.thread_time() - started))
        self._not_before = time.monotonic() + pause


async def serve_custom_metrics(bus: Bus, launch: Launch) -> Callable[[], None]:
    """Called once on the instance's event loop, after the model has loaded. Returns what sends a last report."""
    if not (runs_python(launch.spec.config) or generates_text(launch.spec.config)):
        return lambda: None
    reporter = _Reporter(bus, launch)
    await bus.subscribe(bus.names.internal("ask-model-metrics"), lambda ask: reporter.report(ask.data.decode()))
    bus.on_reconnect.append(reporter.report)
    # Even an empty one, which ends the gauges of the process that this one replaces.
    reporter.report()
    return reporter.report
