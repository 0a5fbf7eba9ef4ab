"""Rules for requests that are slow in every batch: in its window, in its preparation or in the model."""

from ...runtime.telemetry import stats
from ...runtime.telemetry.history import BatchCost, Counts
from ..policy.batching import BatchRule
from .case import LASTING, Case
from .finding import Cause, Suspicion, duration, several

# A handful of callers fill smaller batches than this, and would wait as long with any limit.
_MANY_REQUESTS = 10


def needless_window(case: Case) -> Suspicion | None:
    window = BatchRule.of(case.config).window

    def waited(counts: Counts) -> float:
        return min(window, counts[stats.WINDOW_US] / 1e6 / max(1, counts.successes))

    spell = case.spell(lambda counts: waited(counts) >= max(case.slow / 5, counts.mean("request") / 2))
    if spell.batches < 3 or spell.use > 0.5:
        return None
    # Without the window, batches still form from what arrives while one runs.
    counts, delay = spell.counts, waited(spell.counts)
    said = (
        f"Requests took {duration(counts.mean('request'))}, of which {duration(delay)} in a delay window of "
        f"{duration(window)} while an instance stood idle. It gathered {counts.mean_batch_size:.1f} rows a batch, "
        f"which ran in {duration(spell.batch_time)}; instances were {spell.use:.0%} busy."
    )
    shorter = max(0, int(round(spell.batch_time * 1e6 / 2, -2)))
    remedy = f"Lower max_queue_delay_microseconds from {window * 1e6:.0f} to {shorter} or less."
    return Suspicion(Cause.DELAY_WINDOW, said, remedy, delay)


def slow_preparation(case: Case) -> Suspicion | None:
    spell = case.troubled
    preparing, running = spell.counts.mean("compute_input"), spell.counts.mean("compute_infer")
    if len(spell) < LASTING or preparing * (1 - spell.contention) < max(2 * running, case.slow / 5):
        return None
    said = (
        f"Requests took {duration(spell.latency)}. Preparing a batch's inputs took {duration(preparing)}, and the "
        f"model then ran for only {duration(running)}{spell.said_losses}."
    )
    remedy = (
        "Send smaller inputs, in the model's own datatype, or raise the count in instance_group to prepare several."
    )
    return Suspicion(Cause.STARVED_BY_PREPROCESSING, said, remedy, spell.latency)


def warm_costs(case: Case) -> list[BatchCost]:
    """The cost of each batch size, without each instance's first batch."""
    costs = {cost.rows: cost for cost in case.model.totals.batches()}
    for first in case.model.slowest_batches:
        if not first.number and (cost := costs.pop(first.rows, None)) and cost.times > 1:
            rest = max(0.0, cost.times * cost.seconds - first.seconds) / (cost.times - 1)
            costs[first.rows] = BatchCost(first.rows, cost.times - 1, rest)
    return sorted(costs.values())


def slow_batches(case: Case) -> Suspicion | None:
    spell = case.troubled
    counts, own_share = spell.counts, 1 - spell.contention
    # A model that answers after its batch has ended shows its time only in its requests.
    taken = max(spell.batch_time, counts.mean("compute_infer"))
    is_usual = not counts.successes or counts.percentile("compute_infer", 0.25) >= counts.mean("compute_infer") / 4
    if case.streams or spell.batches < 2 or taken * own_share < 1.5 * case.slow or not is_usual:
        return None
    requests = counts.successes / spell.batches
    rows = sum(cost.rows**2 * cost.times for cost in counts.batches()) / max(1, counts[stats.BATCH_SIZE.total])
    smaller = [cost for cost in warm_costs(case) if cost.rows <= rows / 2][-1:]
    said = f"Batches of {several(rows, 'row')} took {duration(taken)}"
    if requests < 1.5 or taken > 2 * spell.batch_time:
        alone = taken
    elif smaller:
        ((small_rows, _, seconds),) = smaller
        said += f", and those of {small_rows} took {duration(seconds)}"
        alone = max(seconds / small_rows, seconds - max(0, taken - seconds) / (rows - small_rows) * (small_rows - 1))
    else:
        alone = taken / requests
    said += f"; requests took {duration(spell.latency or taken)} in all{spell.said_losses}."
    if alone * own_share >= 1.5 * case.slow:
        remedy = (
            "The time is the model's own, and more instances will not shorten it. Profile it, or use a smaller model, "
            "a faster backend or a GPU (instance_group's kind). If this is its normal time, raise --slow-ms."
        )
        return Suspicion(Cause.SLOW_MODEL, said, remedy, taken)
    if alone <= taken / 4 and (requests >= _MANY_REQUESTS or spell.losses > counts.successes / 20):
        fitting = max(1, int(rows * case.slow / taken))
        remedy = (
            f"Lower max_batch_size from {case.config['max_batch_size']} to about {fitting}, with any "
            "preferred_batch_size, and raise the count in instance_group for the rest of the load."
        )
        return Suspicion(Cause.BATCH_TOO_LARGE, f"{said} Each waits for all the rows of its batch.", remedy, taken)
    return None
