"""What must be true after a run. Each check yields what is not."""

import contextlib
import os
from collections import Counter

import psutil
import redis

from chaos.fleet import MODELS, WITH_SEQUENCES
from support.processes import is_alive
from support.waiting import wait_until

# Requests that the callers can have in flight at once.
IN_FLIGHT = 24 + 14 + 4 + 8 + 1 + 16


def _may_cause(fault, outcome):
    """The errors of docs/reference/requests.md."""
    part, code = fault.split()[1], outcome.error.partition(":")[0]
    is_lost = "sequence lost" in outcome.error
    is_cut = outcome.model == "stream" and code == "UNAVAILABLE"
    causes = {
        "instance": (outcome.model == "own" and is_lost) or is_cut,
        "worker": (outcome.model == "own" and is_lost) or is_cut,
        "template": False,
        "gateway": fault.startswith("kill") and outcome.way == "http" and code in ("NOT_ACCEPTED", "503"),
        "scheduler": False,
        "nats": code == "NOT_ACCEPTED" or "NATS" in outcome.error or is_cut,
        "redis": outcome.model in WITH_SEQUENCES and (is_lost or "Redis" in outcome.error),
    }
    return any(causes.values()) if part == "everything" else causes[part]


def check_answers(outcomes, episodes):
    for outcome in outcomes:
        if outcome.error == "SILENCE" or "timeout expired" in outcome.error:
            yield f"unanswered: {outcome}"
        elif not outcome.error and outcome.got != outcome.expected:
            yield f"wrong: {outcome}"
        elif outcome.error and not any(e.touches(outcome) and _may_cause(e.fault, outcome) for e in episodes):
            yield f"failed without cause: {outcome} near {[e.fault for e in episodes if e.touches(outcome)]}"


def successes(cluster):
    return Counter({model: int(cluster.metric("nv_inference_request_success", model)) for model in MODELS})


def check_counters(counted, outcomes, faults):
    """Exact without faults. A fault may run what was in flight twice, or take its latest counts with it."""
    for model, count in counted.items():
        seen = sum(outcome.model == model and not outcome.error for outcome in outcomes)
        if abs(count - seen) > faults * IN_FLIGHT:
            yield f"miscounted: callers saw {seen} successes of {model}, and the fleet counted {count}"


def used(cluster):
    """The successes in the fleet's usage, by tenant and model."""
    entries = cluster.get("/v2/fleet/usage").json["usage"]
    return Counter({(entry["tenant"], entry["model"]): entry["requests"] - entry["failures"] for entry in entries})


def check_usage(counted, outcomes, faults):
    """Exact without faults. A fault may lose a role's latest counts, but never adds to a tenant more than a repeat."""
    seen = Counter((outcome.tenant, outcome.model) for outcome in outcomes if not outcome.error)
    for whose in sorted((+counted).keys() | seen.keys()):
        most, least = seen[whose] + faults * IN_FLIGHT if seen[whose] else 0, 1 if faults else seen[whose]
        if not least <= counted[whose] <= most:
            yield f"misattributed: {whose} saw {seen[whose]} successes, and its usage has {counted[whose]}"


def _tickets(processes):
    paths = []
    for process in processes:
        with contextlib.suppress(FileNotFoundError):
            paths += [os.path.realpath(entry) for entry in os.scandir(f"/proc/{process.pid}/fd")]
    return [path for path in paths if "memfd:inferfleet-" in path and "ledger" not in path]


def private_bytes(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.memory_full_info().uss
    return 0


def check_gone(kind, find, patience):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not find(), patience)
        return
    if found := find():
        yield f"leaked {kind}: {found[:5]}"


def check_leaks(fleet, patience):
    """Stops the fleet's roles."""
    cluster, roles = fleet.cluster, fleet.roles

    def family():
        return [*(psutil.Process(role.pid) for role in roles), *(p for role in roles for p in role.descendants())]

    def instances():
        return len(family()) - len(roles) - sum(len(role.templates()) for role in roles)

    with redis.Redis(port=cluster.redis_port) as store:
        leftovers = {
            "messages": lambda: [
                s for s in cluster.get("/v2/fleet/queues").json["queues"] if s["depth"] or s["in_flight"]
            ],
            "keys": lambda: list(store.scan_iter()),
            "shared memory": lambda: _tickets([psutil.Process(), *family()]),
            "instances": lambda: family() if instances() != fleet.expected_instances() else [],
        }
        for kind, find in leftovers.items():
            yield from check_gone(kind, find, patience)
    everyone = family()
    for role in roles:
        if status := role.stop():
            yield f"{role.command[3]} ended with status {status}"
        if "Traceback" in role.log:
            yield f"{role.command[3]} logged an exception: {role.log[role.log.index('Traceback') :][:2000]}"
    if leaked := [p for p in (*everyone, *_started_in(cluster.folder)) if is_alive(p)]:
        yield f"leaked processes: {leaked}"


def _started_in(folder):
    """Also finds the instances of workers that were killed."""
    for process in psutil.process_iter(["cwd", "cmdline"]):
        if process.info["cwd"] == str(folder) and "inferfleet.workers" in (process.info["cmdline"] or ()):
            yield process
