"""The table of docs/deploy.md: what many GPUs would need, by arithmetic from the measured CPU time."""

from math import ceil

from .report import cpu_by_role
from .rows import OURS

_BUSY, _CORES_A_NODE, _FLEETS = 0.6, 8, (100, 1000)
# Only rows with many requests a second, since in the others a role's work of each second outweighs that of requests.
# The row and side that were measured, and the requests a second that one GPU is assumed to serve.
_KINDS = {
    "Small tensors over HTTP, batches of 50 ms": ("instances", "32 of them", 1000),
    "Small tensors from producers on NATS": ("nats", OURS, 1000),
    "602 KB images over HTTP": ("images", OURS, 500),
}


def table(results):
    heads = ["Work", "Assumed for a GPU", "Gateway µs", "NATS µs"]
    heads += [f"{gpus:,} GPUs: gateways, NATS nodes" for gpus in _FLEETS] + ["GPUs on one queue"]
    lines = [heads, ["---"] * len(heads)]
    for kind, (row, side_name, rate) in _KINDS.items():
        if not (side := results.get(row, {}).get(side_name, {})).get("runs"):
            continue
        roles = cpu_by_role(side)
        gateway_us, nats_us = 0 if row == "nats" else roles["gateway"], roles["NATS"]
        gateway_cores, nats_cores = (rate * us / 1e6 / _BUSY for us in (gateway_us, nats_us))
        fleets = [f"{ceil(n * gateway_cores):,} and {ceil(n * nats_cores / _CORES_A_NODE):,}" for n in _FLEETS]
        lines.append([kind, f"{rate:,}/s", f"{gateway_us:,.0f}", f"{nats_us:,.0f}", *fleets, f"{1 / nats_cores:.0f}"])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
