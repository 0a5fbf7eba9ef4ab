"""`inferfleet status`: reads the fleet over NATS, so it needs no gateway, or else asks the one at --url."""

import argparse
import asyncio
import shutil
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import orjson

from ..runtime.catalog import Catalog, new_member
from ..runtime.jobs.service import Jobs
from ..runtime.nats.bus import BROKER_ERRORS, Bus
from ..runtime.nats.stream_setup import Storage
from ..runtime.process import StartError
from ..runtime.settings import Settings
from ..runtime.telemetry.history_reading import look_at_fleet
from ..runtime.telemetry.survey import Survey
from ..scheduler.status.reading import read_summary
from ..scheduler.status.summary import Summary
from ..schemas.jobs import JobLimits
from .bench.connecting import gateway_link
from .bench.link import Failure
from .status_text import describe, fit_to_screen

_PAUSE_SECONDS, _ANSWER_SECONDS = 2.0, 20.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


async def run(bus: Bus, options: argparse.Namespace) -> None:
    catalog = Catalog(bus, new_member("reader"), only_watches=True)
    # It only reads, so the limits of storage do not matter.
    read = partial(read_summary, Jobs(bus, Storage, JobLimits()), Survey(bus, catalog))
    try:
        # It would keep trying for as long as JetStream is stuck.
        await asyncio.wait_for(catalog.start(), _ANSWER_SECONDS)
        # Once that returns, this catalog too has heard every member.
        if not (await look_at_fleet(bus)).members and catalog.view.specs is None:
            raise StartError(f"no fleet answers at {bus.address} in the namespace '{bus.names.namespace}'")

        async def look() -> Summary:
            if not bus.is_connected:
                raise TimeoutError
            return await read(catalog.view)

        await _show(look, options, "NATS", BROKER_ERRORS)
    finally:
        await catalog.stop_watching()


async def ask_gateway(options: argparse.Namespace, settings: Settings) -> None:
    async with gateway_link(settings, options) as link:

        async def look() -> Summary:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    answer = await link.ask("GET", "/v2/fleet/status", "models")
                if "tenant" in answer:
                    raise StartError("it needs a key with the right 'manage'; a tenant's own view is on the page /ui")
                return msgspec.convert(answer, Summary)
            except TimeoutError:
                raise Failure("timeout", f"no answer in {_ANSWER_SECONDS:g} s") from None
            except msgspec.ValidationError as error:
                raise StartError(f"{link.address} gives a status that this release cannot read: {error}") from None

        await _show(look, options, link.address, (Failure,))


async def _show(
    look: Callable[[], Awaitable[Summary]],
    options: argparse.Namespace,
    source: str,
    faults: tuple[type[Exception], ...],
) -> None:
    """With --watch it goes on until Ctrl-C, and outlasts the `faults` of a source that has answered once."""
    summary, as_json, shows_all = await look(), options.json, options.all
    if not options.watch:
        print(orjson.dumps(summary, option=orjson.OPT_INDENT_2).decode() if as_json else describe(summary, shows_all))
        return
    is_screen = sys.stdout.isatty() and not as_json
    while True:
        if is_screen:
            print(_CLEAR_SCREEN, end="", flush=True)
        if summary is None:
            print(f"{time.strftime('%X')}  {source} does not answer; trying again", file=sys.stderr)
        elif is_screen:
            columns, lines = shutil.get_terminal_size()
            # The cursor takes the last line.
            print(fit_to_screen(describe(summary, shows_all), columns, lines - 1), flush=True)
        else:
            print(orjson.dumps(summary).decode() if as_json else f"{describe(summary, shows_all)}\n", flush=True)
        await asyncio.sleep(_PAUSE_SECONDS)
        try:
            summary = await look()
        except faults:
            summary = None
