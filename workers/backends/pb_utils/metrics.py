"""The metrics that a model defines. They are kept here, and their instance reports them to the fleet."""

import re
import threading
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from itertools import accumulate, pairwise
from math import inf
from typing import Any

from .errors import TritonModelException

_METRIC_NAME = re.compile(r"(?!__)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")

_Labels = tuple[tuple[str, str], ...]


class _Kind(StrEnum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class _Series:
    """Shared by every Metric with the same name and labels."""

    def __init__(self, bounds: list[float]) -> None:
        self.bounds = bounds
        # A histogram's sum.
        self.value = 0.0
        self.counts = [0] * (len(bounds) + 1)


class _Family:
    def __init__(self, kind: _Kind, description: str) -> None:
        self.kind, self.description = kind, description
        # A gauge ends with its last Metric. Counts stay, so that they never go down.
        self.series: Any = weakref.WeakValueDictionary() if kind is _Kind.GAUGE else {}


class Registry:
    def __init__(self) -> None:
        # Reentrant, because the collector can end a gauge at any point.
        self.lock = threading.RLock()
        self.families: dict[str, _Family] = {}
        # Called on any thread, at the first change after a `read`.
        self.on_change: Callable[[], object] = lambda: None
        self._has_changed = False

    def note_change(self) -> None:
        if not self._has_changed:
            self._has_changed = True
            self.on_change()

    def read(self) -> list[Any]:
        """A row for each series, as `runtime.model_metrics.Series` has it."""
        with self.lock:
            self._has_changed = False
            return [
                (name, family.kind.value, family.description, labels, s.bounds, [s.value, *accumulate(s.counts)])
                for name, family in self.families.items()
                for labels, s in list(family.series.items())
            ]


registry = Registry()


class Metric:
    def __init__(self, kind: _Kind, series: _Series) -> None:
        self._kind, self._series = kind, series

    def increment(self, value: float) -> None:
        self._require("increment", _Kind.COUNTER, _Kind.GAUGE)
        if self._kind is _Kind.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter can only go up, so it cannot be incremented by {value}")
        with registry.lock:
            self._series.value += float(value)
            registry.note_change()

    def set(self, value: float) -> None:
        self._require("set", _Kind.GAUGE)
        with registry.lock:
            self._series.value = float(value)
            registry.note_change()

    def observe(self, value: float) -> None:
        self._require("observe", _Kind.HISTOGRAM)
        with registry.lock:
            self._series.value += float(value)
            self._series.counts[bisect_left(self._series.bounds, value)] += 1
            registry.note_change()

    def value(self) -> float:
        """This instance's share."""
        self._require("value", _Kind.COUNTER, _Kind.GAUGE)
        return self._series.value

    def _require(self, method: str, *kinds: _Kind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} does not support {method}()")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = _Kind

    def __init__(self, name: str, description: str, kind: _Kind) -> None:
        if not _METRIC_NAME.fullmatch(name):
            raise TritonModelException(f"metric name {name!r} must be letters, digits, '_' and ':', as in jobs_total")
        with registry.lock:
            self._family = registry.families.setdefault(name, _Family(_Kind(kind), _as_text(description)))
        if self._family.kind != kind:
            raise TritonModelException(f"metric {name!r} is a {self._family.kind} already")

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None) -> "Metric":
        kind = self._family.kind
        key, bounds = _check_labels(kind, labels or {}), _check_buckets(kind, buckets)
        with registry.lock:
            if (series := self._family.series.get(key)) is None:
                series = self._family.series[key] = _Series(bounds)
                registry.note_change()
        return Metric(kind, series)


def _check_labels(kind: _Kind, labels: Mapping[str, str]) -> _Labels:
    for name in labels:
        if not isinstance(name, str) or not _LABEL_NAME.fullmatch(name):
            raise TritonModelException(f"label name {name!r} must be letters, digits and '_', as in model_name")
        if name == "le" and kind is _Kind.HISTOGRAM:
            raise TritonModelException("a histogram keeps the label 'le' for its buckets")
    # To Prometheus an empty label is an absent one.
    return tuple(sorted((name, text) for name, value in labels.items() if (text := _as_text(value))))


def _check_buckets(kind: _Kind, buckets: Iterable[float] | None) -> list[float]:
    if (buckets is None) == (kind is _Kind.HISTOGRAM):
        raise TritonModelException(f"a {kind} {'needs' if buckets is None else 'takes no'} buckets")
    bounds = [] if buckets is None else [float(bound) for bound in buckets if bound != inf]
    if not all(low < high for low, high in pairwise([*bounds, inf])):
        raise TritonModelException(f"buckets must be in rising order, not {bounds}")
    return bounds


def _as_text(value: object) -> str:
    return str(value).encode(errors="replace").decode()
