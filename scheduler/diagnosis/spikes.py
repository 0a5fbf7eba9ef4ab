"""Rules for a model whose requests are mostly quick, and sometimes slow."""

from statistics import median

from ...runtime.telemetry import stats
from ...runtime.telemetry.history import SlowBatch
from ...runtime.telemetry.recorder import BATCH_AGE
from ...schemas.errors import quoted
from .case import LASTING, Case, Periods, Spell
from .finding import Cause, Suspicion, Tier, duration, several
from .pauses import is_blockage, is_notable
from .rhythm import Rhythm, rhythm_of

_TIMES_THE_USUAL = 4


def _usual_time(case: Case, rows: int) -> float:
    """The most that a batch usually takes. It goes by the quicker quarter, since one slow input slows many requests."""
    counts = case.busy.counts
    seen, usual_rows = 0, 1
    for cost in counts.batches():
        if seen <= counts[stats.BATCH_SIZE.total] / 4:
            seen, usual_rows = seen + cost.rows * cost.times, cost.rows
    stages = ("compute_input", "compute_infer", "compute_output")
    return sum(counts.percentile(stage, 0.25) for stage in stages) * max(1, rows / usual_rows)


def outliers(case: Case) -> list[SlowBatch]:
    """Batches that took far longer than usual, for no reason outside the model. Slowest first."""
    if case.streams or case.busy.counts.successes < 3:
        return []
    samples = [one for process in case.instances for one in process.samples]
    blockages = [one for one in samples if is_blockage(one, case.slow, runs_a_model=True)]
    blocked = Periods((one.stall_at - one.stall, one.stall_at) for one in blockages)
    candidates = [one for one in case.model.slowest_batches if one.seconds - one.cpu_wait - one.gc >= case.slow]
    # Beside background work, only a slow request shows that a batch kept a live caller waiting.
    if case.model.totals[stats.BACKGROUND_SUCCESSES] or case.background_only:
        waits = Periods((one.at - one.seconds, one.at) for one in case.model.slowest if one.seconds >= case.slow)
        candidates = [batch for batch in candidates if waits.overlap(batch.at - batch.seconds, batch.at)]
    usual = {rows: _usual_time(case, rows) for rows in {batch.rows for batch in candidates}}
    return [
        batch
        for batch in candidates
        if batch.seconds - batch.cpu_wait - batch.gc >= _TIMES_THE_USUAL * usual[batch.rows]
        and not blocked.overlap(batch.at - batch.seconds, batch.at)
    ]


def slow_inputs(case: Case) -> Suspicion | None:
    batches = [batch for batch in outliers(case) if batch.number]
    if not is_notable([batch.seconds for batch in batches], case.slow):
        return None
    worst = batches[0]
    said = (
        f"At least {several(len(batches), 'batch', 'batches')} took far longer than the usual "
        f"{duration(_usual_time(case, worst.rows))}. The worst took {duration(worst.seconds)} for "
        f"{several(worst.rows, 'row')}"
    )
    small = min(batch.least_bytes for batch in case.model.slowest_batches)
    is_by_size = sum(batch.input_bytes > 4 * small for batch in batches) > len(batches) / 2
    if is_by_size:
        named = f", {quoted(worst.id)}," if worst.id else ""
        said += f"; its largest request{named} had {worst.input_bytes:,} bytes, and small ones {small:,}"
    elif worst.id:
        said += f", among them the request {quoted(worst.id)}"
    remedy = (
        "Bound the inputs' size in dims, or send such requests to a model of their own. A lower max_batch_size and a "
        "higher count in instance_group make them hold up fewer others."
    )
    # Without a sign in the inputs, a fixed period points to a timer rather than to a caller.
    tier = Tier.SIDE if not is_by_size and period_of(case) else Tier.ROOT
    return Suspicion(Cause.SLOW_INPUT, f"{said}{case.busy.said_losses}.", remedy, worst.seconds, tier)


def unfinished_batch(case: Case) -> Suspicion | None:
    """Finds a long batch that no counter has, because it still runs or was killed."""
    age, second, gauge = max(
        (
            (age, second, gauge)
            for second in case.busy.seconds
            for own in [case.model.gauges[second]]
            if own.get("running", 0) > own.get("in_background", -1) or second in case.troubled.seconds
            for gauge, age in own.items()
            if gauge.startswith(BATCH_AGE)
        ),
        default=(0, 0, ""),
    )
    longest_finished = max((batch.seconds for batch in case.model.slowest_batches), default=0)
    usual = case.busy.batch_time
    if case.streams or age <= longest_finished or age < max(LASTING, 30 * case.slow, _TIMES_THE_USUAL * usual):
        return None
    is_running = second >= case.history.seconds - 2
    how_long = f"has run for {age:.0f} s so far" if is_running else f"ran for {age:.0f} s and never finished"
    others = f"Others took {duration(usual)}" if usual else "No other finished"
    said = f"A batch on {gauge.removeprefix(BATCH_AGE)} {how_long}. {others}{case.busy.said_losses}."
    remedy = (
        "See where the model is, with `py-spy dump` on the pid in the worker's log. To have such an instance replaced "
        "sooner, lower --hang-timeout or the parameter inferfleet_hang_microseconds."
    )
    return Suspicion(Cause.SLOW_INPUT if usual else Cause.SLOW_MODEL, said, remedy, age, Tier.ROOT)


def cold_starts(case: Case) -> Suspicion | None:
    gauges = case.model.gauges
    loading = Spell(case, (n for n, own in enumerate(gauges) if own.get("loading") and not own.get("ready")))
    # Where others served meanwhile, a new instance only took over requests that were waiting anyway.
    serving = Periods((one.at - one.span, one.at) for process in case.instances for one in process.samples)
    held = [
        request
        for request in case.model.slowest
        if request.loading >= 2 * case.slow
        and not serving.overlap(halfway := request.at - request.seconds + request.loading / 2, halfway)
    ]
    if held or loading.counts[stats.TIMEOUTS]:
        longest = max([request.loading for request in held], default=len(loading))
        said = f"Requests waited up to {duration(longest)} for an instance to load{loading.said_losses}."
        if restarts := case.model.totals[stats.RESTARTS]:
            said += f" Instances died {several(restarts, 'time')}."
            remedy = "See the worker's log for why they die. With a higher count in instance_group, another serves."
        else:
            remedy = "Keep an instance loaded with --min-instances 1, or longer with --scale-down-delay."
            if not any(case.name in member.bounds for member in case.history.view.members.values()):
                remedy = f"Send requests only once /v2/models/{case.name}/ready answers, and keep a worker running."
        return Suspicion(Cause.COLD_START, said, remedy, longest)
    first = [
        batch for batch in outliers(case) if not batch.number and batch.seconds - batch.cpu_wait >= 2.5 * case.slow
    ]
    if not first:
        return None
    said = (
        f"The first batch of {several(len(first), 'new instance')} took up to {duration(first[0].seconds)}, and later "
        f"ones {duration(_usual_time(case, first[0].rows))}."
    )
    remedy = "Add model_warmup, so that an instance runs a batch before it takes requests."
    return Suspicion(Cause.COLD_START, said, remedy, first[0].seconds, Tier.SIDE)


def period_of(case: Case) -> Rhythm | None:
    """The period of a model's spikes. Chance spikes would hide it, so it is looked for among the clearer ones too."""
    usual = case.busy.counts.percentile("request", 0.25)
    if case.streams or not usual:
        return None
    floor = max(case.slow, _TIMES_THE_USUAL * usual)
    spikes = [(one.at, one.seconds) for one in case.model.slowest if one.seconds >= floor]
    tallest = [spike for spike in spikes if spike[1] >= spikes[2][1] / 2] if len(spikes) > 2 else []
    in_the_model = [(batch.at, batch.seconds) for batch in outliers(case)]
    return rhythm_of(in_the_model) or rhythm_of(tallest) or rhythm_of(spikes)


def periodic_spikes(case: Case) -> Suspicion | None:
    if not (found := period_of(case)):
        return None
    period, lengths = found
    said = (
        f"{len(lengths)} spikes of about {duration(median(lengths))} came one every {duration(period)}. Between them, "
        f"requests took {duration(case.busy.counts.percentile('request', 0.25))}{case.busy.said_losses}."
    )
    remedy = (
        f"Find what runs every {duration(period)}: a timer or cache refresh in the model, a job on the host, "
        "a caller's bursts, or --repository-poll-secs. Move it off the requests' way, or spread it out."
    )
    return Suspicion(Cause.PERIODIC_SPIKES, said, remedy, median(lengths))
