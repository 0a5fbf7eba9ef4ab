"""Asks a fleet for what its summary needs."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from ...runtime.jobs.service import Jobs
from ...runtime.nats.bus import BROKER_ERRORS, Bus
from ...runtime.telemetry.history import History
from ...runtime.telemetry.history_reading import read_history
from ...runtime.telemetry.survey import Snapshot, Survey
from ...runtime.telemetry.usage_reading import read_usage
from ...runtime.telemetry.usage_store import today
from ...schemas.fleet.catalog import State
from ...schemas.fleet.usage import UsageEntry
from ...schemas.fleet.view import FleetView
from ...schemas.wire.generation import generates_text
from .jobs import JobLanes, read_jobs, read_lanes
from .summary import Summary, summarise

_SECONDS, _USAGE_PATIENCE_SECONDS = 60, 2.0


class FleetFigures(NamedTuple):
    history: History
    now: Snapshot
    # By instance.
    kv_use: dict[str, float]
    # Today's. None where it cannot be read.
    usage: list[UsageEntry] | None
    lanes: JobLanes | None

    async def summarise(self, namespace: str) -> Summary:
        # In a thread, so that a gateway's requests do not wait for the diagnosis of a large fleet.
        with_jobs = {one.model for one in self.lanes.jobs} if self.lanes else set[str]()
        return await asyncio.to_thread(summarise, namespace, self.history, self.now, self.kv_use, self.usage, with_jobs)


async def read_summary(store: Jobs, survey: Survey, view: FleetView) -> Summary:
    figures = await read_figures(store.bus, survey, view)
    jobs = await read_jobs(store, figures.lanes)
    return replace(await figures.summarise(store.bus.settings.namespace), jobs=jobs)


async def read_figures(bus: Bus, survey: Survey, view: FleetView) -> FleetFigures:
    history, now, kv_use, usage, lanes = await asyncio.gather(
        read_history(bus, _SECONDS, view),
        survey.take(),
        _read_kv_use(bus, view),
        _read_usage(bus, view),
        read_lanes(bus),
    )
    # A broker that hangs still counts as connected for a while, and the summary would be zeros that look current.
    if view.members and not now.answered and view.members.keys() <= set(history.silent):
        raise TimeoutError("no member of the fleet was heard")
    return FleetFigures(history, now, kv_use, usage, lanes)


async def _read_usage(bus: Bus, view: FleetView) -> list[UsageEntry] | None:
    try:
        return (await asyncio.wait_for(read_usage(bus, view, day := today(), day), _USAGE_PATIENCE_SECONDS)).usage
    except BROKER_ERRORS:
        # The rest of the summary matters most while JetStream is stuck.
        return None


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
