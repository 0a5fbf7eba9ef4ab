"""Finds the streams whose instance has died, so that their callers need not wait for another instance to say so."""

from collections.abc import Mapping

from ...runtime.queue import stream_marks
from ...runtime.role import Role
from ...schemas.config.model_config import is_decoupled
from ...schemas.fleet.catalog import ModelSpec, State

_RUNNING = (State.READY, State.DRAINING, State.TRIPPED)


class CutStreams:
    def __init__(self, role: Role, spec: ModelSpec) -> None:
        self._role, self._spec = role, spec
        self._live: set[str] | None = None
        # Numbers in the queue: what was stored when an instance last went, and how far that has been looked at.
        self._last_suspect = self._last_checked = 0

    def is_due(self, last_stored: int) -> bool:
        catalog, spec = self._role.catalog, self._spec
        configs = [catalog.view.config_of(spec, version) for version in spec.versions]
        if not catalog.has_heard_everyone or not any(map(is_decoupled, configs)):
            return False
        live = self._live_instances()
        # At the first look, one may have gone unseen.
        if self._live - live if self._live is not None else not live:
            self._last_suspect, self._last_checked = last_stored, 0
        self._live = live
        return self._last_checked < self._last_suspect

    async def among(self, stored_at: Mapping[int, float]) -> list[int]:
        """Takes the requests that have been read so far, by their numbers."""
        cut = []
        for number, when in stored_at.items():
            if self._last_checked < number <= self._last_suspect:
                instance = await stream_marks.find(self._role.bus, self._spec.name, number, when)
                cut += [number] if instance and instance not in self._live_instances() else []
        self._last_checked = max([self._last_checked, *stored_at])
        return cut

    def _live_instances(self) -> set[str]:
        # A large fleet's view waits for more news, and so may lack an instance that has begun to stream.
        members = self._role.catalog.membership.members.values()
        reports = (report for member in members for report in member.instances)
        return {report.name for report in reports if report.model == self._spec.name and report.state in _RUNNING}
