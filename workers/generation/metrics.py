"""What an instance that generates text reports. It travels as a Python model's own metrics do."""

from ...schemas.wire.generation import Usage
from ..backends.pb_utils.metrics import Metric, MetricFamily
from ..launch import Launch
from .generator import Load

_FIRST_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BETWEEN_TOKENS_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self, launch: Launch) -> None:
        self._labels = {"model": launch.spec.name, "version": str(launch.version)}
        gauge, counter, histogram = MetricFamily.GAUGE, MetricFamily.COUNTER, MetricFamily.HISTOGRAM
        self._running = self._make("requests_running", "Requests that are being generated for", gauge)
        self._waiting = self._make("requests_waiting", "Requests that instances hold and are not running", gauge)
        # The fleet adds gauges up, which would make nonsense of shares.
        self._replica = {"replica": launch.name}
        self._kv_use: Metric | None = None
        self._hit_rate = self._make("cache_hit_rate", "The share of prompt tokens found cached", gauge, self._replica)
        self._totals = [
            self._make("prompt_tokens_total", "Prompt tokens, computed or found in the cache", counter),
            self._make("generated_tokens_total", "Tokens generated", counter),
            self._make("preemptions_total", "Times that a request gave up its KV cache, to compute it again", counter),
        ]
        self._asked = self._make("cache_queried_tokens_total", "Prompt tokens of finished requests", counter)
        self._hits = self._make("cache_hit_tokens_total", "Those of them that were found in the cache", counter)
        self.first_token = self._make(
            "time_to_first_token_seconds", "From the queue to the first token", histogram, buckets=_FIRST_TOKEN_SECONDS
        )
        self.between_tokens = self._make(
            "time_between_tokens_seconds", "From one token to the next", histogram, buckets=_BETWEEN_TOKENS_SECONDS
        )
        self._last = Load()

    def _make(
        self, name: str, meaning: str, kind: str, labels: dict[str, str] | None = None, buckets: tuple[float, ...] = ()
    ) -> Metric:
        family = MetricFamily(f"inferfleet_llm_{name}", meaning, kind)  # pyright: ignore[reportArgumentType]
        return family.Metric(self._labels | (labels or {}), buckets or None)

    def note_load(self, load: Load) -> None:
        if load == self._last:
            return
        self._running.set(load.running)
        self._waiting.set(load.waiting)
        if load.kv_use is not None:
            meaning = "The share of the KV cache that requests hold"
            self._kv_use = self._kv_use or self._make("kv_cache_use", meaning, MetricFamily.GAUGE, self._replica)
            self._kv_use.set(load.kv_use)
        for total, now, before in zip(self._totals, load[-3:], self._last[-3:], strict=True):
            # An engine outside this process counts from 0 again when it restarts.
            total.increment(now - before if now >= before else now)
        self._last = load

    def note_usage(self, usage: Usage) -> None:
        self._asked.increment(usage.prompt_tokens)
        self._hits.increment(usage.cached_tokens)
        self._hit_rate.set(self._hits.value() / max(1, self._asked.value()))
