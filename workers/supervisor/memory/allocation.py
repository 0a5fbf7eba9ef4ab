"""One instance's stay in memory, as the residency policy sees it."""

import time

from ....runtime.nats.jetstream import consumer_of
from ....runtime.telemetry import stats
from ....scheduler.policy.memory.demand import Need, Phase, Resident, Sizes, Use, Waiter
from ....schemas.config.model_config import is_decoupled
from ...ledger import BUSY_SINCE, OWN_SEQUENCES
from ..instance_group import InstanceGroup
from ..instance_process import InstanceProcess

_ENDINGS = (stats.SUCCESSES, *stats.FAILURES.values())


class Allocation:
    def __init__(
        self, instance: InstanceProcess, group: InstanceGroup, waiter: Waiter, sizes: Sizes, use: Use, is_cold: bool
    ) -> None:
        """`sizes` are set aside for its load. `is_cold` says that a request waits for it."""
        self.instance, self.group, self.reserved = instance, group, sizes
        self.resident = Resident(group.model, sizes, waiter.load_seconds, use, time.monotonic(), calls=instance.callees)
        self.resident.is_unknown, self.resident.owes_answer = waiter.is_unknown, is_cold
        self.is_closed, self.is_measured = False, waiter.is_measured
        # As last measured, and whether it has worked since; and when it may be measured again.
        self.sizes, self.peak, self.has_worked, self.measurable_at = Sizes(), 0, True, 0.0
        # What was free when its load began, for a GPU whose processes cannot be told apart.
        self.free_before = Sizes()
        self._ended, self._is_background = 0, waiter.need is Need.BACKGROUND
        if is_cold and not self._is_background:
            use.note(waiter.since)

    def enter(self, phase: Phase) -> None:
        self.resident.phase, self.resident.since = phase, time.monotonic()

    def observe(self, now: float) -> None:
        """Reads from the instance's ledger what it has done since the last look, and what it holds."""
        resident, ledger = self.resident, self.instance.ledger
        # A candidate is pinned once it serves.
        resident.is_pinned = bool(self.group.demand and self.group.demand.need is Need.PINNED)
        if self.instance.lacks_files:
            # The change that it waits for needs the room.
            resident.sizes, self.sizes = {}, {}
        if resident.phase is Phase.LOADING:
            if self.instance.pid or not self.instance.report.error:
                return
            # It waits to be tried again, which must not keep its memory from other models.
            self.enter(Phase.SERVING)
            resident.owes_answer = False
        row, held = ledger.stats.row, ledger.read().everything
        ended, was_working = sum([row[slot] for slot in _ENDINGS]), resident.is_working
        resident.is_working = bool(held or ledger.vitals[BUSY_SINCE])
        is_streaming = bool(held) and bool(self.group.config and is_decoupled(self.group.config))
        resident.is_held = is_streaming or bool(ledger.vitals[OWN_SEQUENCES])
        if held:
            self._is_background = all("background" in consumer_of(subject) for subject in held)
        calls, self._ended = ended - self._ended, ended
        if not (calls or resident.is_working):
            return
        self.has_worked = True
        if not self._is_background:
            at = now if resident.is_working else now - max(0.0, time.time() - row[stats.LAST_INFERENCE_MS] / 1000)
            at = at if at > resident.use.last_at - 0.001 else now
            # The request that woke it, or that the last look found running, has been counted.
            if (new := calls + resident.is_working - (resident.owes_answer or was_working)) > 0:
                resident.use.note(at, new)
            resident.use.last_at = max(resident.use.last_at, at)
        resident.owes_answer &= not calls
