"""Everything that a gateway stores for jobs, under one name."""

from collections.abc import Callable

from ...schemas.jobs import JobLimits
from ..nats.bus import Bus
from ..nats.stream_setup import Storage
from ..tally import SharedTally
from .documents import Documents
from .groups import Groups
from .store import JobStore


class Jobs(JobStore):
    def __init__(
        self, bus: Bus, storage: Callable[[], Storage], limits: JobLimits, tally: SharedTally | None = None
    ) -> None:
        super().__init__(bus, storage, limits, tally)
        self.groups = Groups(self)
        self.documents = Documents(self, self.groups)
