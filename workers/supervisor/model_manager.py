"""One worker's instances of one model: a fixed number, or as many as the fleet's load asks of it."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...runtime.logs import log
from ...runtime.nats.bus import retry
from ...runtime.process import cancel, spawn
from ...runtime.queue.arrivals import next_arrival
from ...runtime.role import Role
from ...scheduler.policy.scaling import Damper, share_of
from ...schemas.fleet.catalog import InstanceReport, ModelSpec, State
from ...schemas.wire.names import escape
from ..placement import Slot
from .instance_group import GroupTarget, InstanceGroup
from .instance_process import InstanceProcess, Owner

_SURVEY_SECONDS = 0.5
_NOTABLE_CHANGE = 1.25


@dataclass(frozen=True)
class WorkerOptions:
    model_repository: list[str]
    model: list[str]
    repository_cache: Path | None
    models: list[str]
    cpu_fallback: bool
    drain_timeout: float
    hang_timeout: float
    min_instances: int
    # None runs what `instance_group` says.
    max_instances: int | None
    scale_down_delay: float
    rate_limit: str
    rate_limit_resource: list[str]


class ModelManager:
    def __init__(
        self,
        role: Role,
        options: WorkerOptions,
        owner: Owner,
        new_group: Callable[[ModelSpec, int], InstanceGroup],
        slots_for: Callable[[ModelSpec], list[Slot]],
    ) -> None:
        self.spec = ModelSpec("")
        self._candidate: ModelSpec | None = None
        # By digest: a group for each version that serves, and for each that a candidate would change.
        self.groups: dict[str, InstanceGroup] = {}
        self.bounds: list[int] | None = None
        self._role, self._options, self._owner, self._new_group = role, options, owner, new_group
        self._slots_for = slots_for
        self._size, self._damper = 0, Damper(options.scale_down_delay)
        self._stored_capacity = 0.0
        self._scaling: asyncio.Task[None] | None = None

    @property
    def instances(self) -> list[InstanceProcess]:
        return [instance for group in self.groups.values() for instance in group.instances]

    @property
    def reports(self) -> list[InstanceReport]:
        return [report for group in self.groups.values() for report in group.reports]

    @property
    def _newest(self) -> InstanceGroup:
        return self.groups[self.spec.digests[-1]]

    def follow(self, spec: ModelSpec, candidate: ModelSpec | None = None) -> None:
        """Runs instance groups for the serving spec and its candidate. A version in both keeps its instances."""
        wanted = {s.digest_for(version): (s, version) for s in (candidate or spec, spec) for version in s.versions}
        for digest in self.groups.keys() - wanted.keys():
            self.groups.pop(digest).stop()
        is_untried = any(digest not in self.groups for digest in spec.digests)
        for digest in wanted.keys() - self.groups.keys():
            self.groups[digest] = self._new_group(*wanted[digest])
        is_changed, self.spec, self._candidate = spec.digest != self.spec.digest, spec, candidate
        if is_changed:
            self._stop_scaling()
            self._stored_capacity, least, most = 0.0, self._options.min_instances, self._options.max_instances
            if most and self._slots_for(spec):
                self.bounds, self._scaling = [least, most], spawn(self._scale(least, most))
                self._size = max(self._size, least, int(is_untried and not self._is_described()))
            else:
                # Should the model come back to this worker, the load that it once had here says nothing.
                self._size, self._damper = 0, Damper(self._options.scale_down_delay)
        self._resize()

    def stop(self) -> None:
        self._stop_scaling()
        while self.groups:
            self.groups.popitem()[1].stop()

    def _stop_scaling(self) -> None:
        if self._scaling:
            cancel(self._scaling)
        self.bounds = self._scaling = None

    def _is_described(self) -> bool:
        """Whether the model's tensors are known. If not, it loads once, since callers ask for them before they call."""
        spec, configs = self.spec, self._role.catalog.view.configs
        is_written = spec.config["input"] and spec.config["output"]
        return bool(is_written) or all((spec.name, version) in configs for version in spec.versions)

    def _resize(self) -> None:
        serving = self._target(self.spec, self._size)
        # A candidate has to prove that it loads, even while the model sleeps.
        candidate = self._candidate and self._target(self._candidate, max(1, self._size))
        changed = self._candidate.changes_from(self.spec) if self._candidate else []
        for digest, group in self.groups.items():
            if candidate and digest not in self.spec.digests:
                group.follow(candidate)
            else:
                group.follow(serving, candidate if digest in changed else None)

    def _target(self, spec: ModelSpec, scaled_size: int) -> GroupTarget:
        slots = self._slots_for(spec)
        return GroupTarget(spec, slots, scaled_size if self._options.max_instances and slots else len(slots))

    async def _scale(self, least: int, most: int) -> None:
        was_quiet = False
        while True:
            wanted = await self._wanted()
            # The survey can swallow the cancellation of a manager that is stopped.
            if self._scaling is not asyncio.current_task() or self._cannot_load():
                return
            # Until the last new instance serves, the queue says nothing about whether it is enough.
            is_loading = any(report.state in (State.LOADING, State.ABSENT) for report in self._newest.reports)
            share = self._size if is_loading or wanted is None else self._share_of(wanted)
            size = self._damper.follow(min(max(share, least), most), time.monotonic())
            if size != self._size:
                log.info("scaling", model=self.spec.name, instances=size, wanted_in_fleet=wanted)
                self._size = size
                self._resize()
                self._owner.instance_changed()
            is_quiet = wanted == 0 and size == least
            # Twice, since a request is heard before it is stored or counted.
            if is_quiet and was_quiet:
                await next_arrival(self._role.bus, self.spec.name)
                was_quiet = False
            else:
                await asyncio.sleep(_SURVEY_SECONDS)
                was_quiet = is_quiet

    def _cannot_load(self) -> bool:
        """Whether every instance failed and none ever loaded.

        Such a model is not scaled to zero, which reads as ready.
        """
        serving = [self.groups[digest] for digest in self.spec.digests]
        states = {report.state for group in serving for report in group.reports}
        return states == {State.FAILED} and not any(group.config for group in serving)

    async def _wanted(self) -> int | None:
        signals = (await self._role.survey.take([self.spec.name])).signals
        return signals[0].wanted_instances if signals else None

    def _share_of(self, wanted: int) -> int:
        catalog, name = self._role.catalog, self.spec.name
        bounds = {}
        for member in {**catalog.view.members, catalog.me.id: catalog.me}.values():
            reports = [report for report in member.instances if report.digest == self.spec.digests[-1]]
            is_able = member is catalog.me or not any(r.state in (State.FAILED, State.TRIPPED) for r in reports)
            if name not in member.bounds:
                wanted -= sum(report.state == State.READY for report in reports)
            elif is_able:
                bounds[self._rank_of(member.id)] = tuple(member.bounds[name])
        return share_of(wanted, self._rank_of(catalog.me.id), bounds)

    def _rank_of(self, worker: str) -> str:
        """Orders the workers differently for each model, so that the first instances of all do not land on one."""
        return hashlib.sha256(f"{worker}/{escape(self.spec.name)}".encode()).hexdigest()

    def note_capacity(self) -> None:
        """Stores an instance's capacity in the catalog, for autoscalers to go by when no instance runs."""
        known = [i.report.capacity for i in self._newest.instances if i.report.capacity]
        capacity = sum(known) / len(known) if known else 0.0
        if capacity and not 1 / _NOTABLE_CHANGE < self._stored_capacity / capacity < _NOTABLE_CHANGE:
            self._stored_capacity = capacity
            spawn(retry(self._store_capacity, "write the catalog"))

    async def _store_capacity(self) -> None:
        await self._role.catalog.store_capacity(self.spec, self._stored_capacity)

    async def store_again(self) -> None:
        if self._stored_capacity:
            await self._store_capacity()
        for group in list(self.groups.values()):
            await group.store_config()
