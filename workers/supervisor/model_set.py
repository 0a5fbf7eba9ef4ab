"""The models that a worker may run. Those that are awake have a manager, and the others only an entry."""

from collections.abc import Callable

from ...runtime.logs import log
from ...runtime.role import Role
from ...scheduler.policy.memory.demand import Need
from ...scheduler.policy.memory.homes import rank_of
from ...schemas.config.model_config import is_pinned
from ...schemas.fleet.catalog import DesiredState, ModelSpec, State
from ..placement import Placement, Slot, place
from .instance_group import Demand, InstanceGroup
from .memory.footprints import Footprints
from .memory.waking import Waker
from .model_manager import ModelManager, WorkerOptions

# At a start without a budget, only so many models are announced as loading at a time. The rest sleep until their turn.
_MOST_STARTING = 256


class ModelSet:
    def __init__(
        self,
        role: Role,
        options: WorkerOptions,
        footprints: Footprints,
        new_group: Callable[[ModelSpec, int], InstanceGroup],
        running: Callable[[str, int], int],
        on_change: Callable[[], None],
    ) -> None:
        """`running` counts a version's requests that instances which are leaving still run."""
        self.managers: dict[str, ModelManager] = {}
        # The serving specs of those that it has a device for.
        self.specs: dict[str, ModelSpec] = {}
        # Of every version that serves or is a candidate. None until the catalog has said.
        self.digests: set[str] | None = None
        self.waker = Waker(role, self, footprints, running)
        self.is_stopping = False
        self._role, self._me, self._options = role, role.catalog.me, options
        self._new_group, self._on_change = new_group, on_change
        self._me.only_models = options.models
        has_budget = bool(options.memory_budget or options.gpu_memory_budget)
        self._is_on_demand = not options.min_instances and (has_budget or bool(options.max_instances))
        self._followed: dict[str, tuple[ModelSpec, ModelSpec | None]] = {}
        self._to_start: dict[str, None] = {}
        self._placements: dict[str, Placement] = {}
        self._warned: set[tuple[str, str]] = set()
        self._unknown: list[str] = []

    def place(self, spec: ModelSpec) -> Placement:
        if spec.digest not in self._placements:
            self._placements[spec.digest] = place(spec.config, len(self._me.gpus), self._options.cpu_fallback)
        return self._placements[spec.digest]

    def follow(self, desired: DesiredState) -> None:
        only, is_first, before, known = (
            self._options.models,
            self.digests is None,
            self._followed,
            self.digests or set(),
        )
        unknown = [name for name in only if name not in desired.serving and name not in desired.available]
        if unknown and unknown != self._unknown:
            log.warning("--models names models that the fleet does not have", models=unknown)
        self._unknown = unknown
        serving = (
            [desired.serving[name] for name in only if name in desired.serving] if only else desired.serving.values()
        )
        self._followed = {spec.name: (spec, desired.candidates.get(spec.name)) for spec in serving if not spec.error}
        specs = [spec for pair in self._followed.values() for spec in pair if spec]
        self._placements = {spec.digest: self.place(spec) for spec in specs}
        self.digests = {digest for spec in specs for digest in spec.digests}
        self.specs = {name: spec for name, (spec, _) in self._followed.items() if self.place(spec).slots}
        self._note_missing_gpus(specs)
        for name in before.keys() - self._followed.keys():
            self.remove(name)
        for name, (spec, candidate) in self._followed.items():
            old, old_candidate = before.get(name, (None, None))
            if not old or (old.digest, old_candidate and old_candidate.digest) != (
                spec.digest,
                candidate and candidate.digest,
            ):
                # Someone waits to hear whether it loads.
                is_asked_for = desired.mode == "explicit" and not is_first
                self._follow_model(spec, candidate, known, is_asked_for)
                if name in desired.rejections and name in self.specs:
                    self._wake_overwritten(spec, desired.wanted[name])
        self._me.loads_on_demand |= self._is_on_demand or bool(self._to_start)

    def _follow_model(self, spec: ModelSpec, candidate: ModelSpec | None, known: set[str], is_asked_for: bool) -> None:
        name, was_awake = spec.name, spec.name in self.managers
        if was_awake or candidate:
            self._manager(name).follow(spec, candidate)
        new = [version for version in spec.versions if spec.digest_for(version) not in known]
        if name not in self.specs:
            pass
        elif is_pinned(spec.config):
            self._wake_all(spec, spec.versions, Need.PINNED)
        elif not self._is_on_demand and (was_awake or len(self.managers) < _MOST_STARTING):
            self._wake_all(spec, spec.versions, Need.SPARE)
        elif not self._is_on_demand:
            self._to_start[name] = None
        elif is_asked_for or was_awake:
            self._wake_all(spec, new if was_awake or self.waker.is_first_for(spec) else [], Need.LIVE)
        self.settle(name)

    def _wake_overwritten(self, spec: ModelSpec, rejected: ModelSpec) -> None:
        """Wakes the versions whose files a rejected change has replaced, or they would go on reading as ready."""
        for version in set(spec.versions) & set(rejected.versions):
            group = self.group(spec, version)
            if rejected.fingerprint_for(version) != spec.fingerprint_for(version) and not (group and group.demand):
                self.wake(spec, version, Demand.now(Need.LIVE, is_quiet=True))

    def _wake_all(self, spec: ModelSpec, versions: list[int], need: Need) -> None:
        for version in versions:
            group = self.group(spec, version)
            if not (group and group.demand) or need is Need.PINNED:
                self.wake(spec, version, Demand.now(need))

    def start_more(self, waiting: int) -> None:
        """Goes on loading a repository, given how many groups wait for memory."""
        for _ in range(min(len(self._to_start), _MOST_STARTING // 4 - waiting)):
            del self._to_start[name := next(iter(self._to_start))]
            if spec := self.specs.get(name):
                self._wake_all(spec, spec.versions, Need.SPARE)

    def _note_missing_gpus(self, specs: list[ModelSpec]) -> None:
        """Warns of models that lack a GPU: once each, however many versions and changes it has while loaded."""
        placed = [(spec, self.place(spec)) for spec in specs]
        warnings = {(spec.name, placement.warning) for spec, placement in placed if placement.warning}
        for model, warning in sorted(warnings - self._warned):
            log.warning(warning, model=model)
        self._warned = warnings
        self._me.unplaced = {digest: p.reason for spec, p in placed if p.reason for digest in spec.digests}

    def _manager(self, name: str) -> ModelManager:
        if name not in self.managers:
            manager = ModelManager(self._role, self._options, self._new_group, self._slots_for, self.settle)
            self.managers[name] = manager
            manager.follow(*self._followed[name])
        return self.managers[name]

    def _slots_for(self, spec: ModelSpec) -> list[Slot]:
        # A stopping worker starts a model only for the last calls of another.
        return self.place(spec).slots[: 1 if self.is_stopping else None]

    def group(self, spec: ModelSpec, version: int) -> InstanceGroup | None:
        manager = self.managers.get(spec.name)
        return manager.groups.get(spec.digest_for(version)) if manager else None

    def wake(self, spec: ModelSpec, version: int, demand: Demand, *, is_helper: bool = False) -> None:
        manager = self._manager(spec.name)
        if is_helper:
            manager.become_helper()
        manager.wake(version, demand)
        self._on_change()

    def resume(self, name: str) -> None:
        if manager := self.managers.get(name):
            manager.resume()

    def sleeping(self, name: str) -> list[int]:
        """A model's serving versions that have no instance here, and could have one."""
        spec = self.specs.get(name)
        groups = {version: self.group(spec, version) for version in spec.versions} if spec else {}
        return [version for version, group in groups.items() if not (group and (group.has_instance or group.refusal))]

    def settle(self, name: str) -> None:
        """Drops the manager of a model that has fallen asleep, and listens for the requests that would wake it."""
        manager = self.managers.get(name)
        if manager and manager.is_asleep:
            self.managers.pop(name).stop()
            self._me.loads_on_demand |= name in self.specs and not self.is_stopping
        if self.sleeping(name) or (manager and manager.is_resting):
            self.waker.attend(name)
        else:
            self.waker.forget(name)
        self._on_change()

    def remove(self, name: str) -> None:
        self.waker.forget(name)
        if manager := self.managers.pop(name, None):
            manager.stop()

    def yield_to_others(self) -> None:
        """Where two workers have loaded a model on demand, has the later in its order keep it only under load."""
        for member in self._role.catalog.view.members.values() if self._is_on_demand else ():
            for report in member.instances if member.id != self._me.id else ():
                name, manager = report.model, self.managers.get(report.model)
                if manager and report.state == State.READY and report.digest == manager.spec.digests[-1]:
                    is_later = not member.loads_on_demand or rank_of(member.id, name) < rank_of(self._me.id, name)
                    if is_later and not (manager.bounds or name in member.bounds or is_pinned(manager.spec.config)):
                        manager.become_helper()
                        self._on_change()
