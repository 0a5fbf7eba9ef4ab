"""Asks a fleet for what its summary needs."""

import asyncio

from ...runtime.nats.bus import Bus
from ...runtime.telemetry.history_reading import read_history
from ...runtime.telemetry.survey import Survey
from ...schemas.fleet.catalog import State
from ...schemas.fleet.view import FleetView
from ...schemas.wire.generation import generates_text
from .summary import Summary, summarise

_SECONDS = 60


async def read_summary(bus: Bus, survey: Survey, view: FleetView) -> Summary:
    history, now, kv_use = await asyncio.gather(
        read_history(bus, _SECONDS, view), survey.take(), _read_kv_use(bus, view)
    )
    # A broker that hangs still counts as connected for a while, and the summary would be zeros that look current.
    if view.members and not now.answered and view.members.keys() <= set(history.silent):
        raise TimeoutError("no member of the fleet was heard")
    # In a thread, so that a gateway's requests do not wait for the diagnosis of a large fleet.
    return await asyncio.to_thread(summarise, bus.settings.namespace, history, now, kv_use)


async def _read_kv_use(bus: Bus, view: FleetView) -> dict[str, float]:
    models = {name for name, spec in (view.specs or {}).items() if generates_text(spec.config)}
    instances = {report.name for report in view.reports() if report.model in models and report.state == State.READY}
    if not instances:
        return {}
    from ...runtime.telemetry.model_metrics import (
        ModelMetrics,  # It imports Prometheus's client, which most gateways never need.
    )

    series = await ModelMetrics(bus).take_once(view, instances)
    return {dict(one.labels)["replica"]: one.values[0] for one in series if one.name == "inferfleet_llm_kv_cache_use"}
