"""Compares the residency policy with LRU in a seeded simulation: python benchmarks/residency.py"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from inferfleet.scheduler.policy.memory.residency import plan
from support.residency import Worker, bursty, cyclic, lru, mixed_models, skewed

MODELS, BUDGET, SECONDS, SEEDS = 90, 800, 300, range(3)


def main() -> None:
    print("trace    policy  loads a request  mean ms  p99 ms")
    for trace in (skewed, bursty, cyclic):
        for name, policy in (("LRU", lru), ("ours", plan)):
            loads, latencies = 0, []
            for seed in SEEDS:
                worker = Worker(mixed_models(seed, MODELS), BUDGET, policy)
                assert worker.run(trace(seed, MODELS, SECONDS))
                loads, latencies = loads + worker.loads, latencies + worker.latencies
            mean, p99 = statistics.fmean(latencies) * 1e3, statistics.quantiles(latencies, n=100)[-1] * 1e3
            print(f"{trace.__name__:8} {name:7} {loads / len(latencies):15.3f} {mean:8.0f} {p99:7.0f}")


if __name__ == "__main__":
    main()
