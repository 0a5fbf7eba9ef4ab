"""The fleet's counters, as Triton's statistics extension reports them."""

from typing import Any

from ...runtime.telemetry import stats
from ...runtime.telemetry.stats import ModelStats
from ...schemas.fleet.usage import TenantCounts

_COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")


def _duration(count: int, microseconds: int) -> dict[str, int]:
    # Clock offsets are estimates, and the protocol's fields are unsigned.
    return {"count": count, "ns": max(0, microseconds) * 1000}


def model_statistics(model: str, version: int, totals: ModelStats) -> dict[str, Any]:
    row = totals.row

    return {
        "name": model,
        "version": str(version),
        "last_inference": row[stats.LAST_INFERENCE_MS],
        "inference_count": row[stats.ROWS],
        "execution_count": row[stats.EXECUTIONS],
        "inference_stats": {
            "success": _duration(row[stats.SUCCESSES], totals.time_in("request")[1]),
            "fail": _duration(sum(row[slot] for slot in stats.FAILURES.values()), 0),
            **{name: _duration(*totals.time_in(name)) for name in ("queue", *_COMPUTE_STAGES)},
            "cache_hit": _duration(row[stats.CACHE_HITS], row[stats.CACHE_HIT_US]),
            "cache_miss": _duration(row[stats.CACHE_MISSES], row[stats.CACHE_MISS_US]),
        },
        "response_stats": {},
        "batch_stats": [
            {
                "batch_size": size,
                **{name: _duration(count, us) for name, us in zip(_COMPUTE_STAGES, times, strict=True)},
            }
            for size, count, times in totals.batches()
        ],
        "memory_usage": [],
    }


def tenant_statistics(model: str, version: int, answered_ms: int, own: TenantCounts) -> dict[str, Any]:
    """The same fields for one tenant's requests. It has no `batch_stats`, since a batch's size counts others' rows."""
    successes, stages = own.computed + own.cache_hits, {name: getattr(own, f"{name}_us") for name in _COMPUTE_STAGES}
    return model_statistics(model, version, ModelStats()) | {
        "last_inference": answered_ms,
        "inference_count": own.rows,
        "execution_count": own.executions,
        "inference_stats": {
            "success": _duration(successes, own.queue_us + sum(stages.values()) + own.cache_hit_us),
            "fail": _duration(own.failures, 0),
            "queue": _duration(successes, own.queue_us),
            **{name: _duration(own.computed, microseconds) for name, microseconds in stages.items()},
            "cache_hit": _duration(own.cache_hits, own.cache_hit_us),
            "cache_miss": _duration(own.cache_misses, own.cache_miss_us),
        },
    }
