"""Whether a gateway calls itself ready. It keeps up with the models that change, so a probe visits none of the rest."""

from collections.abc import Collection

from ..schemas.fleet.catalog import State, StorageFault
from ..schemas.fleet.view import FleetView, Status


class Readiness:
    """Ready once the first loading is over, and then while any model serves; or, if strict, while all do."""

    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self.has_settled = self._callers_load_models = False
        # The models that have a version which serves; and by model, the statuses of the versions that do not.
        self._serving: set[str] = set()
        self._unready: dict[str, list[Status]] = {}

    def follow(self, view: FleetView, changed: set[str] | None) -> None:
        specs, self._callers_load_models = view.specs or {}, view.desired.mode == "explicit"
        if changed is None:
            self._serving, self._unready = set(), {}
        for model in specs if changed is None else changed & specs.keys():
            self._serving.discard(model)
            self._unready.pop(model, None)
            for version in specs[model].versions or [None]:
                if (status := view.status(specs[model], version)).state is State.READY:
                    self._serving.add(model)
                else:
                    self._unready.setdefault(model, []).append(status)
        if not self.has_settled and not self._is_any(State.LOADING):
            self.has_settled = bool(self._serving) or (self._callers_load_models and not self._is_any(State.ABSENT))

    def _is_any(self, state: State) -> bool:
        return any(status.state is state for statuses in self._unready.values() for status in statuses)

    def objections(self, faults: Collection[StorageFault]) -> list[str]:
        """Why the gateway is not ready: a line for each version that does not serve. Empty if it is ready."""
        by_model = {
            fault.model: fault for fault in faults if fault.model in self._serving or fault.model in self._unready
        }
        # A load balancer must not hide the gateway through which a model would be loaded.
        is_useless = self._serving <= by_model.keys() and not self._callers_load_models
        if self.has_settled and not (self._is_strict or is_useless):
            return []
        lines = [f"{model}: {fault}" for model, fault in by_model.items() if model in self._serving]
        for model, statuses in self._unready.items():
            lines += [f"{model}: {status.reason or by_model.get(model) or 'loading'}" for status in statuses]
        return sorted(lines)
