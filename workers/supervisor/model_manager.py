"""One worker's instances of one model that is awake: a fixed number, or as many as the fleet's load asks of it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...runtime.logs import log
from ...runtime.nats.bus import retry
from ...runtime.process import cancel, spawn
from ...runtime.role import Role
from ...scheduler.policy.memory.demand import Need
from ...scheduler.policy.memory.homes import rank_of
from ...scheduler.policy.scaling import Damper, share_of
from ...schemas.config.model_config import is_pinned
from ...schemas.fleet.catalog import InstanceReport, ModelSpec, State
from ..ledger import CAPACITY
from ..placement import Slot
from .instance_group import Demand, GroupTarget, InstanceGroup
from .instance_process import InstanceProcess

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
    memory_budget: int | None
    gpu_memory_budget: int | None


def _differs(stored: float, capacity: float) -> bool:
    return not 1 / _NOTABLE_CHANGE < stored / capacity < _NOTABLE_CHANGE


class ModelManager:
    def __init__(
        self,
        role: Role,
        options: WorkerOptions,
        new_group: Callable[[ModelSpec, int], InstanceGroup],
        slots_for: Callable[[ModelSpec], list[Slot]],
        on_change: Callable[[str], None],
    ) -> None:
        """`on_change` is told the model's name when it has been scaled, or waits for its next request."""
        self.spec = ModelSpec("")
        self._candidate: ModelSpec | None = None
        # By digest: a group for each version that serves, and for each that a candidate would change.
        self.groups: dict[str, InstanceGroup] = {}
        # The fewest and most instances, if it scales.
        self.bounds: list[int] | None = None
        self._role, self._options, self._new_group, self._slots_for = role, options, new_group, slots_for
        self._on_change, self._is_helper = on_change, False
        self._size, self._damper = 0, Damper(options.scale_down_delay)
        self._stored_capacity = 0.0
        self._scaling: asyncio.Task[None] | None = None

    @property
    def is_asleep(self) -> bool:
        return not (self._candidate or any(group.demand for group in self.groups.values()))

    @property
    def is_resting(self) -> bool:
        """Whether it scales, and has stopped looking until the next request."""
        return bool(self.bounds) and not self._scaling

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
        """Keeps instance groups for the serving spec and its candidate. A version in both keeps its instances."""
        wanted = {s.digest_for(version): (s, version) for s in (candidate or spec, spec) for version in s.versions}
        for digest in self.groups.keys() - wanted.keys():
            self.groups.pop(digest).stop()
        for digest in wanted.keys() - self.groups.keys():
            self.groups[digest] = self._new_group(*wanted[digest])
        is_changed, is_on_trial = spec.digest != self.spec.digest, candidate and candidate is not self._candidate
        self.spec, self._candidate = spec, candidate
        if is_changed:
            self._stored_capacity = self._role.catalog.view.capacities.get(spec.name, 0.0)
            self._set_bounds()
        self._resize()
        # A candidate has to prove that it loads, even while the model sleeps.
        for digest in candidate.changes_from(spec) if candidate and is_on_trial else ():
            if not (group := self.groups[digest]).demand:
                need = Need.PINNED if is_pinned(spec.config) and digest in spec.digests else Need.LIVE
                group.wake(Demand.now(need, is_quiet=digest in spec.digests))

    def wake(self, version: int, demand: Demand) -> None:
        self.groups[self.spec.digest_for(version)].wake(demand)
        if self.bounds and not self._size:
            self._scale_to(self._damper.follow(1, time.monotonic()), 1)
        self.resume()

    def become_helper(self) -> None:
        """From now on, runs only the instances that the load needs beyond those of other workers."""
        if not self.bounds:
            self._is_helper, self._size = True, max(len(group.instances) for group in self.groups.values())
            self._damper.follow(self._size, time.monotonic())
            self._set_bounds()
            self._resize()

    def resume(self) -> None:
        if self.bounds and not self._scaling:
            self._scaling = spawn(self._scale(*self.bounds))

    def stop(self) -> None:
        self._stop_scaling()
        while self.groups:
            self.groups.popitem()[1].stop()

    def _set_bounds(self) -> None:
        self._stop_scaling()
        slots, least = self._slots_for(self.spec), max(self._options.min_instances, is_pinned(self.spec.config))
        if slots and (most := self._options.max_instances or (self._is_helper and len(slots))):
            self.bounds, self._size = [least, most], max(self._size, least)
            self.resume()
        else:
            # Should the model come back to this worker, the load that it once had here says nothing.
            self._size, self._damper = 0, Damper(self._options.scale_down_delay)

    def _stop_scaling(self) -> None:
        if self._scaling:
            cancel(self._scaling)
        self.bounds = self._scaling = None

    def _resize(self) -> None:
        serving = self._target(self.spec, self._size)
        candidate = self._candidate and self._target(self._candidate, max(1, self._size))
        changed = self._candidate.changes_from(self.spec) if self._candidate else []
        for digest, group in self.groups.items():
            if candidate and digest not in self.spec.digests:
                group.follow(candidate)
            else:
                group.follow(serving, candidate if digest in changed else None)
                if self.bounds and not self._size and digest not in changed:
                    group.wake(None)

    def _target(self, spec: ModelSpec, scaled_size: int) -> GroupTarget:
        slots = self._slots_for(spec)
        return GroupTarget(
            spec, slots, scaled_size if (self.bounds or self._options.max_instances) and slots else len(slots)
        )

    async def _scale(self, least: int, most: int) -> None:
        was_quiet = False
        while True:
            wanted = await self._role.wanted.instances_of(self.spec.name)
            # The survey can swallow the cancellation of a manager that is stopped.
            if self._scaling is not asyncio.current_task() or self._cannot_load():
                return
            # Until the last new instance serves, the queue says nothing about whether it is enough.
            share = self._size if self._is_loading() or wanted is None else self._share_of(wanted, least, most)
            size = self._damper.follow(min(max(share, least), most), time.monotonic())
            if size != self._size:
                self._scale_to(size, wanted)
                self._on_change(self.spec.name)
            is_quiet = wanted == 0 and size == least
            # Twice, since a request is heard before it is stored or counted.
            if is_quiet and was_quiet and self._scaling:
                self._scaling = None
                self._on_change(self.spec.name)
            if self._scaling is not asyncio.current_task():
                return
            await asyncio.sleep(_SURVEY_SECONDS)
            was_quiet = is_quiet

    def _is_loading(self) -> bool:
        serving = [self.groups[digest] for digest in self.spec.digests]
        states = {report.state for group in serving for report in group.reports}
        return bool(states & {State.LOADING, State.ABSENT}) or any(group.missing for group in serving)

    def _scale_to(self, size: int, wanted: int | None) -> None:
        log.info("scaling", model=self.spec.name, instances=size, wanted_in_fleet=wanted)
        self.note_capacity()
        self._size = size
        self._resize()

    def _cannot_load(self) -> bool:
        """Whether every instance failed and none ever loaded.

        Such a model is not scaled to zero, which reads as ready.
        """
        serving = [self.groups[digest] for digest in self.spec.digests]
        states = {report.state for group in serving if group.demand for report in group.reports}
        return states == {State.FAILED} and not any(group.config for group in serving)

    def _share_of(self, wanted: int, least: int, most: int) -> int:
        catalog, name = self._role.catalog, self.spec.name
        bounds = {rank_of(catalog.me.id, name): (least, most)}
        for member in [member for member in catalog.view.members.values() if member.id != catalog.me.id]:
            reports = [report for report in member.instances if report.digest == self.spec.digests[-1]]
            if name not in member.bounds:
                wanted -= sum(report.state == State.READY for report in reports)
            elif not any(report.state in (State.FAILED, State.TRIPPED) for report in reports):
                bounds[rank_of(member.id, name)] = (member.bounds[name][0], member.bounds[name][1])
        return share_of(wanted, rank_of(catalog.me.id, name), bounds)

    def note_capacity(self) -> None:
        """Stores an instance's capacity in the catalog, for autoscalers to go by when no instance runs."""
        known = [capacity for i in self._newest.instances if (capacity := i.ledger.vitals[CAPACITY])]
        capacity = sum(known) / len(known) if known else 0.0
        if capacity and _differs(self._stored_capacity, capacity):
            self._stored_capacity = capacity
            # Another worker may have stored much the same.
            if _differs(self._role.catalog.view.capacities.get(self.spec.name, 0.0), capacity):
                spawn(retry(self._store_capacity, "write the catalog"))

    async def _store_capacity(self) -> None:
        await self._role.catalog.store_capacity(self.spec, self._stored_capacity)

    async def store_again(self) -> None:
        if self._stored_capacity:
            await self._role.catalog.store_capacity(self.spec, self._stored_capacity, if_missing=True)
        for group in list(self.groups.values()):
            await group.store_config(if_missing=True)
