"""An engine's load, from its Prometheus metrics where it has them, and otherwise from our own counts."""

import math
import re

from ...generation.generator import Load

# For each field of Load, its name in vLLM, SGLang, TensorRT-LLM and llama.cpp. The first that is there counts.
_NAMES = {
    "running": "vllm:num_requests_running sglang:num_running_reqs trtllm_num_requests_running "
    "llamacpp:requests_processing",
    "waiting": "vllm:num_requests_waiting sglang:num_queue_reqs trtllm_num_requests_waiting llamacpp:requests_deferred",
    "kv_use": "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc sglang:token_usage trtllm_kv_cache_utilization "
    "llamacpp:kv_cache_usage_ratio",
    "prompt_tokens": "vllm:prompt_tokens_total sglang:prompt_tokens_total trtllm_prompt_tokens_total "
    "llamacpp:prompt_tokens_total",
    "generated_tokens": "vllm:generation_tokens_total sglang:generation_tokens_total trtllm_generation_tokens_total "
    "llamacpp:tokens_predicted_total",
    "preemptions": "vllm:num_preemptions_total sglang:num_retracted_requests_total",
}
_COUNTERS = ("prompt_tokens", "generated_tokens", "preemptions")
_SAMPLE = re.compile(rf"^({'|'.join(' '.join(_NAMES.values()).split())})(\{{.*\}})?[ \t]+(\S+)", re.MULTILINE)
# SGLang repeats a figure for each shard of the model, and gives its parts by priority beside it.
_REPEAT = re.compile(r'[{,](?:(?:tp|pp)_rank="[1-9]|priority="[^"])')

Figures = dict[str, float]


def parse_figures(text: str) -> Figures:
    """Reads an engine's metrics into the fields of Load. Data-parallel engines add up, but KV use is their mean."""
    samples: dict[str, list[float]] = {}
    for name, labels, written in _SAMPLE.findall(text):
        try:
            value = float(written)
        except ValueError:
            continue
        if 0 <= value < math.inf and not (name.startswith("sglang") and _REPEAT.search(labels)):
            samples.setdefault(name, []).append(value)
    figures: Figures = {}
    for field, names in _NAMES.items():
        if values := next((samples[name] for name in names.split() if name in samples), None):
            figures[field] = min(1.0, sum(values) / len(values)) if field == "kv_use" else sum(values)
    return figures


class Tally:
    """An engine's counters, from zero. They never fall, though the engine restarts or its metrics come and go."""

    def __init__(self) -> None:
        self._latest: Figures = {}
        self._totals: dict[str, int] = dict.fromkeys(_COUNTERS, 0)

    @property
    def is_engine_busy(self) -> bool:
        return bool(self._latest.get("running") or self._latest.get("waiting"))

    def hear(self, figures: Figures) -> None:
        """Takes in a reading, which is empty where the metrics could not be read."""
        for name in self._totals.keys() & figures.keys() & self._latest.keys():
            growth = figures[name] - self._latest[name]
            self._totals[name] += int(growth if growth >= 0 else figures[name])
        self._latest = figures

    def count_own(self, prompt_tokens: int, generated_tokens: int) -> None:
        for name, count in (("prompt_tokens", prompt_tokens), ("generated_tokens", generated_tokens)):
            if name not in self._latest:
                self._totals[name] += max(0, count)

    def load(self, open_runs: int) -> Load:
        latest = self._latest
        running, waiting = int(latest.get("running", open_runs)), int(latest.get("waiting", 0))
        return Load(running, waiting, latest.get("kv_use"), **self._totals)
