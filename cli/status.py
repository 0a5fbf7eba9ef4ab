"""`inferfleet status`: reads the fleet over NATS, so it needs no gateway."""

import argparse
import asyncio
import shutil
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import orjson

from ..runtime.catalog import Catalog, new_member
from ..runtime.jobs.service import Jobs
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.nats.stream_setup import Storage
from ..runtime.process import StartError
from ..runtime.telemetry.history_reading import look_at_fleet
from ..runtime.telemetry.survey import Survey
from ..scheduler.status.reading import read_summary
from ..scheduler.status.summary import Summary
from ..schemas.jobs import JobLimits
from .status_text import describe, fit_to_screen

_PAUSE_SECONDS, _CATALOG_SECONDS = 2.0, 20.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


async def run(bus: Bus, options: argparse.Namespace) -> None:
    catalog = Catalog(bus, new_member("reader"), only_watches=True)
    # It only reads, so the limits of storage do not matter.
    read = partial(read_summary, Jobs(bus, Storage, JobLimits()), Survey(bus, catalog))
    try:
        # It would keep trying for as long as JetStream is stuck.
        await asyncio.wait_for(catalog.start(), _CATALOG_SECONDS)
        # Once that returns, this catalog too has heard every member.
        if not (await look_at_fleet(bus)).members and catalog.view.specs is None:
            raise StartError(f"no fleet answers at {bus.address} in the namespace '{bus.names.namespace}'")
        if options.watch:
            await _watch(bus, lambda: read(catalog.view), options.json, options.all)
        summary = await read(catalog.view)
        print(
            orjson.dumps(summary, option=orjson.OPT_INDENT_2).decode()
            if options.json
            else describe(summary, options.all)
        )
    finally:
        await catalog.stop_watching()


async def _watch(bus: Bus, read: Callable[[], Awaitable[Summary]], as_json: bool, shows_all: bool) -> None:
    """Shows the status again and again until Ctrl-C. It outlasts a restart of the broker."""

    async def look() -> Summary | None:
        try:
            return await read() if bus.is_connected else None
        except BROKER_ERRORS:
            return None

    is_screen = sys.stdout.isatty() and not as_json
    while True:
        summary = await look()
        if is_screen:
            print(_CLEAR_SCREEN, end="", flush=True)
        if summary is None:
            print(f"{time.strftime('%X')}  NATS does not answer; trying again", file=sys.stderr)
        elif is_screen:
            columns, lines = shutil.get_terminal_size()
            # The cursor takes the last line.
            print(fit_to_screen(describe(summary, shows_all), columns, lines - 1), flush=True)
        else:
            print(orjson.dumps(summary).decode() if as_json else f"{describe(summary, shows_all)}\n", flush=True)
        await asyncio.sleep(_PAUSE_SECONDS)
