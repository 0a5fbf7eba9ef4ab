"""The fleet's summary, read at most once a second however many pages are open."""

import asyncio
import time

import orjson

from ..runtime.nats.bus import BROKER_ERRORS
from ..runtime.role import Role
from ..scheduler.status.reading import FleetFigures, read_figures
from ..scheduler.status.summary import Summary
from ..scheduler.status.views import only_models, summarise_for
from ..schemas.errors import Code, InferenceError
from .grants import Grant, Right

_FRESH_SECONDS = 1.0


class Status:
    def __init__(self, role: Role) -> None:
        self._role, self._reading = role, asyncio.Lock()
        self._figures: FleetFigures | None = None
        # Made from those figures once a key that may see it asks.
        self._summary: Summary | None = None
        self._content, self._fresh_until = b"", 0.0

    async def read(self, grant: Grant) -> bytes:
        """What this key may see, as JSON."""
        role = self._role
        async with self._reading:
            if self._figures is None or time.monotonic() >= self._fresh_until:
                try:
                    self._figures = await read_figures(role.bus, role.survey, role.catalog.view)
                except BROKER_ERRORS:
                    raise InferenceError(Code.UNAVAILABLE, "NATS does not answer") from None
                self._summary, self._fresh_until = None, time.monotonic() + _FRESH_SECONDS
            if grant.right < Right.MANAGE:
                history, usage = self._figures.history, self._figures.usage
                return orjson.dumps(summarise_for(grant.tenant, grant.allows, history, usage))
            if self._summary is None:
                self._summary = await self._figures.summarise(role.settings.namespace)
                self._content, self._fresh_until = orjson.dumps(self._summary), time.monotonic() + _FRESH_SECONDS
            return self._content if grant.models is None else orjson.dumps(only_models(self._summary, grant.allows))
