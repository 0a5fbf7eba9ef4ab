"""Divides a worker's cores among the instances that are using them now."""

from ...runtime.telemetry.kernel import count_cores
from ...runtime.telemetry.vitals import Vitals
from ..ledger import MOST_THREADS, NEIGHBOURS, Ledger
from ..placement import threads_beside


class CoreShares:
    """Follows the samples that instances send while they have work, so an idle worker does nothing here."""

    def __init__(self) -> None:
        self._cores = count_cores()
        # For what share of the last second each wanted a core.
        self._loads: dict[Ledger, float] = {}

    def note(self, ledger: Ledger, vitals: Vitals) -> None:
        self._loads[ledger] = min(1.0, (vitals.cpu + vitals.main_wait) / vitals.span)
        ledger.vitals[NEIGHBOURS] = len(self._loads)
        self._divide()

    def forget(self, ledger: Ledger) -> None:
        self._loads.pop(ledger, None)
        ledger.vitals[MOST_THREADS] = 0
        self._divide()

    def _divide(self) -> None:
        total = sum(self._loads.values())
        for ledger, load in self._loads.items():
            ledger.vitals[MOST_THREADS] = threads_beside(self._cores, total - load)
