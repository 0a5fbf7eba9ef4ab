"""What an instance of each model version takes: as it was last measured in the fleet, or else by its files."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ....runtime.catalog import Catalog
from ....runtime.nats.bus import retry
from ....runtime.process import spawn
from ....runtime.storage.stores import StoreError
from ....scheduler.policy.memory.demand import Sizes, Use
from ....schemas.fleet.catalog import from_fields
from ...placement import Slot
from ..instance_group import InstanceGroup
from .measuring import HOST

GPU = "gpu"
# Until a backend has been measured: a process, and on a GPU its CUDA context.
_FIRST_OVERHEAD = {HOST: 64 << 20, GPU: 512 << 20}
# A load often holds the file and the weights that it has made of it.
_COPIES_WHILE_LOADING = {HOST: 2, GPU: 1}
_FIRST_LOAD_SECONDS, _BYTES_PER_SECOND = 0.1, 500e6
_NOTABLE_CHANGE = 1.25
# A backend's estimates are trusted once so many in a row have been enough.
_GOOD_ESTIMATES = 4
# Measuring a load again forgets what one large request once made an instance grow to.
_LOADS_PER_MEASURE = 8


@dataclass
class Footprint:
    """One instance's bytes, of the host and of each GPU that it uses: the most while it serves, and while it loads."""

    sizes: Sizes = field(default_factory=dict)
    peaks: Sizes = field(default_factory=dict)
    load_seconds: float = 0.0
    file_bytes: int = 0
    # The worker that last fetched the files, if any had to.
    fetched_by: str = ""
    # False for a load that was ended, which takes at least this.
    is_complete: bool = True

    def resembles(self, other: "Footprint") -> bool:
        pairs = [(size, other.sizes.get(kind, 0)) for kind, size in self.sizes.items()]
        pairs += [(peak, other.peaks.get(kind, 0)) for kind, peak in self.peaks.items()]
        pairs += [(self.file_bytes + (1 << 20), other.file_bytes + (1 << 20))]
        are_close = all(max(pair) <= _NOTABLE_CHANGE * min(pair) for pair in pairs)
        is_as_quick = abs(self.load_seconds - other.load_seconds) <= max(_FIRST_LOAD_SECONDS, other.load_seconds / 2)
        return are_close and is_as_quick and self.fetched_by == other.fetched_by


class Footprints:
    def __init__(self, catalog: Catalog, budgets: Mapping[str, int]) -> None:
        """`budgets` are those of the flags, for the host and for a GPU."""
        self._catalog, self._budgets = catalog, budgets
        # By a version's digest.
        self._measured: dict[str, Footprint] = {}
        self._file_bytes: dict[str, int] = {}
        self._uses: dict[str, Use] = {}
        # By backend, what its instances have lately taken beyond their files.
        self._overheads: dict[str, Sizes] = {}
        self._reloads = Counter[str]()
        # Those that have outgrown the budget since their last measured load. Their files may be other ones by now.
        self.doubted: set[str] = set()
        self._good_estimates = Counter[str]()

    def use_of(self, digest: str) -> Use:
        return self._uses.get(digest) or self._uses.setdefault(digest, Use())

    def keep_only(self, digests: set[str]) -> None:
        for table in (self._measured, self._file_bytes, self._uses, self._reloads):
            for digest in table.keys() - digests:
                del table[digest]
        self.doubted &= digests

    def stored(self, digest: str) -> Footprint | None:
        record = self._catalog.footprint(digest)
        return from_fields(Footprint, record) if record else None

    def expected(self, group: InstanceGroup, slot: Slot) -> tuple[Footprint, bool]:
        """Returns a footprint, and whether it was measured."""
        kinds = [HOST, GPU] if GPU in self._budgets and slot.kind != "CPU" else [HOST]
        if (known := self._measured.get(group.digest)) is None and (known := self.stored(group.digest)):
            # Files can change under one digest. And a model is refused only for what this worker has seen it take.
            is_too_large = any(known.sizes.get(kind, 0) > budget for kind, budget in self._budgets.items())
            has_changed = abs(known.file_bytes - self._bytes_of(group)) > known.sizes.get(HOST, 0) * (
                _NOTABLE_CHANGE - 1
            )
            known = None if is_too_large or has_changed else known
        if known and all(kind in known.sizes for kind in kinds):
            return known, group.digest not in self.doubted
        files, overhead = self._bytes_of(group), _FIRST_OVERHEAD | self._overheads.get(group.backend, {})
        sizes = {kind: overhead[kind] + files for kind in kinds}
        peaks = {kind: overhead[kind] + files * _COPIES_WHILE_LOADING[kind] for kind in kinds}
        return Footprint(sizes, peaks, _FIRST_LOAD_SECONDS + files / _BYTES_PER_SECOND), False

    def predicts(self, group: InstanceGroup) -> bool:
        return self._good_estimates[group.backend] >= _GOOD_ESTIMATES

    def _bytes_of(self, group: InstanceGroup) -> int:
        if group.digest not in self._file_bytes:
            try:
                self._file_bytes[group.digest] = group.count_bytes()
            except StoreError:
                # Its instance says what is wrong.
                return 0
        return self._file_bytes[group.digest]

    def note_load(self, group: InstanceGroup, sizes: Sizes, peaks: Sizes, seconds: float, is_complete: bool) -> None:
        """Remembers a load, or how far one had got when it was ended."""
        files, before = self._bytes_of(group), self._measured.get(group.digest)
        self.doubted.discard(group.digest)
        overheads = self._overheads.setdefault(group.backend, {})
        self._good_estimates[group.backend] += not before
        for kind, peak in peaks.items():
            beyond = max(peak - files * _COPIES_WHILE_LOADING[kind], sizes[kind] - files, 0)
            if beyond > _NOTABLE_CHANGE * overheads.get(kind, 0) + files / 4:
                self._good_estimates[group.backend] = 0
            overheads[kind] = max(beyond, overheads.get(kind, 0) * 3 // 4)
        seconds = (seconds + before.load_seconds) / 2 if before else seconds
        fetched_by = "" if group.is_in_place else self._catalog.me.id
        self._keep(group.digest, Footprint(sizes, peaks, seconds, files, fetched_by, is_complete))

    def note_reload(self, group: InstanceGroup, seconds: float) -> Sizes | None:
        """Notes the time of a load, and returns its sizes, unless it has to be measured."""
        self._reloads[group.digest] += 1
        known = self._measured.get(group.digest)
        if known and known.is_complete and self._reloads[group.digest] % _LOADS_PER_MEASURE:
            known.load_seconds += (seconds - known.load_seconds) / 4
            return known.sizes
        return None

    def note_growth(self, group: InstanceGroup, sizes: Sizes) -> None:
        """Sets room aside at later loads for what an instance has grown to. What it needs to load stays as it was."""
        if known := self._measured.get(group.digest):
            peaks = {kind: max(peak, sizes.get(kind, 0)) for kind, peak in known.peaks.items()}
            if peaks != known.peaks:
                self._keep(group.digest, dataclasses.replace(known, peaks=peaks))

    def _keep(self, digest: str, footprint: Footprint) -> None:
        self._measured[digest] = footprint
        if not ((stored := self.stored(digest)) and footprint.resembles(stored)):
            record = dataclasses.asdict(footprint)
            spawn(retry(lambda: self._catalog.store_footprint(digest, record), "write the catalog"))
