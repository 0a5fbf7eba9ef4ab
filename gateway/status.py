"""The fleet's summary, read at most once a second however many pages are open."""

import asyncio
import time
from dataclasses import replace

import orjson

from ..runtime.jobs.service import Jobs
from ..runtime.nats.bus import BROKER_ERRORS
from ..runtime.process import spawn
from ..runtime.role import Role
from ..scheduler.status.jobs import JobSummary, read_jobs
from ..scheduler.status.reading import FleetFigures, read_figures
from ..scheduler.status.summary import Summary
from ..scheduler.status.views import only_models, summarise_for
from ..schemas.errors import Code, InferenceError
from .grants import Grant, Right

_FRESH_SECONDS = 1.0


class Status:
    def __init__(self, role: Role, store: Jobs) -> None:
        self._role, self._store, self._reading = role, store, asyncio.Lock()
        self._figures: FleetFigures | None = None
        # Made from those figures once a key that may see them asks. Jobs are by tenant and models.
        self._summary: Summary | None = None
        self._jobs: dict[tuple[str | None, frozenset[str] | None], asyncio.Task[JobSummary | None]] = {}
        self._content, self._fresh_until = b"", 0.0

    async def read(self, grant: Grant) -> bytes:
        """What this key may see, as JSON."""
        role, tenant = self._role, grant.tenant if grant.right < Right.MANAGE else None
        async with self._reading:
            if self._figures is None or time.monotonic() >= self._fresh_until:
                try:
                    self._figures = await read_figures(role.bus, role.survey, role.catalog.view)
                except BROKER_ERRORS:
                    raise InferenceError(Code.UNAVAILABLE, "NATS does not answer") from None
                self._summary, self._jobs, self._fresh_until = None, {}, time.monotonic() + _FRESH_SECONDS
            figures, scope = self._figures, (tenant, grant.models)
            if scope not in self._jobs:
                self._jobs[scope] = spawn(read_jobs(self._store, figures.lanes, *scope), is_vital=False)
            jobs = asyncio.shield(self._jobs[scope])
            if tenant is None and self._summary is None:
                self._summary, self._content = await figures.summarise(role.settings.namespace), b""
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
            if scope == (None, None) and self._summary:
                self._content = self._content or orjson.dumps(replace(self._summary, jobs=await jobs))
                return self._content
            whole = self._summary
        # One tenant's jobs are waited for without holding up the others.
        if tenant is None and whole:
            return orjson.dumps(replace(only_models(whole, grant.allows), jobs=await jobs))
        own = summarise_for(grant.tenant, grant.allows, figures.history, figures.usage)
        return orjson.dumps(replace(own, jobs=await jobs))
