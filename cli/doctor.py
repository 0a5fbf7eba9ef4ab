"""`inferfleet doctor`: names the causes of slow requests, from what the fleet has recorded."""

import argparse
import asyncio
import dataclasses
import heapq
import json
import sys
import textwrap
import time
from collections.abc import Iterator

from ..runtime.catalog import HEARTBEAT_SECONDS
from ..runtime.nats.bus import Bus
from ..runtime.nats.storage_probe import probe_from_outside
from ..runtime.process import StartError
from ..runtime.telemetry import stats
from ..runtime.telemetry.history import KEPT_SECONDS, History, ModelHistory
from ..runtime.telemetry.history_reading import look_at_fleet, read_history
from ..scheduler.diagnosis import Finding, diagnose
from ..scheduler.diagnosis.finding import duration, several
from ..schemas.fleet.catalog import State
from ..schemas.fleet.view import FleetView
from .tables import printable

_WIDTH, _MOST_MODELS = 100, 20


async def run(bus: Bus, options: argparse.Namespace) -> None:
    seconds = options.seconds
    if seconds and seconds > KEPT_SECONDS:
        raise StartError(f"--seconds can be {KEPT_SECONDS} at most, which is as much as a fleet keeps")
    fault = await probe_from_outside(bus)
    # The catalog cannot be read from a JetStream that does not answer.
    history = History(FleetView(), 0, time.time()) if fault and fault.is_silent else await _watch(bus, seconds)
    history.faults += [fault] if fault else []
    findings = diagnose(history, options.slow_ms / 1000)
    if history.silent:
        print(f"inferfleet doctor: warning: no answer from {', '.join(history.silent)}", file=sys.stderr)
    if options.json:
        print(json.dumps({"findings": [dataclasses.asdict(finding) for finding in findings]}, indent=2))
    else:
        print(report(history, findings))


async def _watch(bus: Bus, seconds: float | None) -> History:
    if not (await look_at_fleet(bus)).members:
        raise StartError(f"no fleet answers at {bus.address} in the namespace '{bus.names.namespace}'")
    if seconds and sys.stderr.isatty():
        print(f"Watching for {seconds:g} s...", file=sys.stderr)
    # Members record once a second, and the last one counts too.
    await asyncio.sleep(seconds or HEARTBEAT_SECONDS)
    if not bus.is_connected:
        raise StartError(f"NATS at {bus.address} went away meanwhile")
    return await read_history(bus, seconds or KEPT_SECONDS)


def _traffic_of(model: ModelHistory) -> str:
    totals, longest = model.totals, model.longest
    median = totals.count("request") and min(totals.percentile("request", 0.5), longest)
    return (
        f"  {printable(model.name)}: {several(totals.successes, 'answer')}, {totals.failures:,} failed"
        + (f", p50 {duration(median)}" if median else "")
        + (f", {aside:,} in the background" if (aside := totals[stats.BACKGROUND_SUCCESSES]) else "")
        + (f", slowest {duration(longest)}" if model.slowest else "")
    )


def report(history: History, findings: list[Finding]) -> str:
    called = [model for model in history.models.values() if model.totals.successes or model.totals.failures]
    busiest = heapq.nlargest(_MOST_MODELS, called, key=lambda model: model.totals.successes + model.totals.failures)
    traffic = [_traffic_of(model) for model in sorted(busiest, key=lambda model: model.name)]
    if others := len(called) - len(busiest):
        traffic.append(f"  and {several(others, 'model')} with fewer requests")
    window = f"the last {history.seconds} s"
    broken = list(_broken_models(history))
    if not traffic and not findings and not broken:
        return f"No request ended in {window}, so there is nothing to diagnose."
    parts = ["\n".join([f"In {window}:", *traffic])] if traffic else []
    parts += broken
    for number, finding in enumerate(findings, 1):
        title = f"{number}. {finding.cause}{f' in {printable(finding.model)}' if finding.model else ''}"
        parts.append("\n".join([title, _wrapped(finding.evidence), _wrapped(f"Remedy: {finding.remedy}")]))
    if not findings:
        failed = sum(model.totals.failures for model in history.models.values())
        verdict = "Found no cause of slowness." if failed or broken or history.silent else "All is well."
        parts.append(f"{verdict} The logs may say why requests failed." if failed else verdict)
    return "\n\n".join(parts)


def _broken_models(history: History) -> Iterator[str]:
    """Describes the models that cannot serve, whose requests are refused before anything counts them."""
    for spec, version, (state, reason) in history.view.statuses():
        if state in (State.FAILED, State.TRIPPED):
            yield printable(f"{spec.name}{f' v{version}' if version else ''} does not serve: {reason}")


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, initial_indent="   ", subsequent_indent="   ", break_on_hyphens=False)
