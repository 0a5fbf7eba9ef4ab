"""`inferfleet status`: reads the fleet over NATS, so it needs no gateway."""

import argparse
import asyncio
import shutil
import sys
import time

import orjson

from ..runtime.catalog import Catalog, new_member
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.process import StartError
from ..runtime.telemetry.history_reading import look_at_fleet
from ..runtime.telemetry.survey import Survey
from ..scheduler.status.reading import read_summary
from ..scheduler.status.summary import Summary
from .status_text import describe, fit_to_screen

_PAUSE_SECONDS, _CATALOG_SECONDS = 2.0, 20.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


async def run(bus: Bus, options: argparse.Namespace) -> None:
    catalog = Catalog(bus, new_member("reader"), only_watches=True)
    survey = Survey(bus, catalog)
    try:
        # It would keep trying for as long as JetStream is stuck.
        await asyncio.wait_for(catalog.start(), _CATALOG_SECONDS)
        # Once that returns, this catalog too has heard every member.
        if not (await look_at_fleet(bus)).members and catalog.view.specs is None:
            raise StartError(f"no fleet answers at {bus.address} in the namespace '{bus.names.namespace}'")
        if options.watch:
            await _watch(bus, survey, catalog, options.json)
        summary = await read_summary(bus, survey, catalog.view)
        print(orjson.dumps(summary, option=orjson.OPT_INDENT_2).decode() if options.json else describe(summary))
    finally:
        await catalog.stop_watching()


async def _watch(bus: Bus, survey: Survey, catalog: Catalog, as_json: bool) -> None:
    """Shows the status again and again until Ctrl-C. It outlasts a restart of the broker."""

    async def look() -> Summary | None:
        try:
            return await read_summary(bus, survey, catalog.view) if bus.is_connected else None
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
            print(fit_to_screen(describe(summary), columns, lines - 1), flush=True)
        else:
            print(orjson.dumps(summary).decode() if as_json else f"{describe(summary)}\n", flush=True)
        await asyncio.sleep(_PAUSE_SECONDS)
