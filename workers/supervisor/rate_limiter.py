"""A worker's rate limiter: hears which instances want their resources, and tells them when to run."""

from collections.abc import Callable
from functools import cache

from ...runtime.logs import log
from ...scheduler.policy.rate_limit import Claim, Counts, RateLimit, needs_of
from ...schemas.config.model_config import is_ensemble
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.wire.generation import generates_text
from ..placement import Slot
from ..resources import read_limits
from .instance_process import InstanceProcess


class RateLimiter:
    def __init__(self, mode: str, limits: list[str], callees_of: Callable[[str], set[str]]) -> None:
        """`callees_of` gives the models that a model calls directly."""
        self._policy = RateLimit(read_limits(limits))
        self._is_on, self._callees_of = mode != "off", callees_of
        if limits and not self._is_on:
            log.warning("--rate-limit-resource has no effect without --rate-limit=execution_count")
        self._claims: dict[InstanceProcess, Claim] = {}
        self._instances: dict[Claim, InstanceProcess] = {}

    def needs(self, spec: ModelSpec, slot: Slot) -> Counts:
        # An ensemble only waits for its steps, and a text generator runs no batches that could take turns.
        if not self._is_on or is_ensemble(spec.config) or generates_text(spec.config):
            return {}
        return needs_of(slot.settings.get("rate_limiter", {}), slot.device)

    def refusal(self, spec: ModelSpec, slots: list[Slot]) -> str:
        """Why a model with these instances cannot be loaded here, if it cannot."""
        return self._policy.refusal(spec.name, [self.needs(spec, slot) for slot in slots])

    def add(self, instance: InstanceProcess) -> None:
        spec, slot = instance.launch.spec, instance.launch.slot
        claim = Claim(spec.name, self.needs(spec, slot), slot.settings["rate_limiter"]["priority"] or 1)
        self._claims[instance], self._instances[claim] = claim, instance
        self._policy.add(claim)
        self.grant()

    def remove(self, instance: InstanceProcess) -> None:
        if claim := self._claims.pop(instance, None):
            del self._instances[claim]
            self._policy.remove(claim)
            self.grant()

    def follow(self, instance: InstanceProcess, wants_turn: bool) -> None:
        """Frees what an instance holds, and queues it if it wants another turn."""
        if claim := self._claims.get(instance):
            (self._policy.ask if wants_turn else self._policy.release)(claim)
            self.grant()

    def grant(self) -> None:
        @cache
        def all_callees_of(claim: Claim) -> list[str]:
            models = list(self._instances[claim].called_in_turn)
            for model in models:
                models += self._callees_of(model).difference(models)
            return models

        for claim in self._policy.grant(all_callees_of):
            self._instances[claim].grant_turn()
