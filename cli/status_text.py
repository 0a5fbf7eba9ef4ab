"""A fleet's summary for a terminal, with what is wrong at the top."""

import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ..scheduler.diagnosis.finding import several
from ..scheduler.status.jobs import JobSummary
from ..scheduler.status.problems import Problem
from ..scheduler.status.summary import Model, Request, Summary, Worker
from ..schemas.fleet.catalog import State
from ..schemas.fleet.usage import UsageEntry
from .tables import format_table, printable

_STAGES = {"queue": "queue", "compute_input": "input", "compute_infer": "model", "compute_output": "output"}
_SLOWEST, _NAMES, _USERS = 5, 5, 10
_MOST_MODELS = 30


def describe(summary: Summary, shows_all: bool = False) -> str:
    roles = ", ".join(f"{count} {role}{'s' * (count != 1)}" for role, count in summary.roles.items())
    clock = time.strftime("%X", time.localtime(summary.at))
    lately = f"in the last {summary.seconds} s"
    models, others = _choose_models(summary, shows_all)
    parts = [
        f"{summary.namespace} at {clock}: {roles}",
        "\n".join(line for problem in summary.problems for line in _problem(problem, lately)),
        "\n".join(_findings(summary)),
        format_table(_overviews(models)) if summary.models else "No model is loaded.",
        "\n".join(map(printable, [*_others(others), *_remarks(models)])),
        _section(_memory_title(summary, lately), [row for worker in summary.workers for row in _memory(worker)]),
        *_jobs(summary.jobs, summary.at, shows_all),
        _section(
            f"p50 / p99 by stage, {lately}",
            [_stages(model) for model in models[: _USERS if others else None] if model.stages],
        ),
        _section(
            "Usage today (UTC), most model time first", _filled(list(map(_usage, (summary.usage or [])[:_USERS])))
        ),
        _section(f"Slowest requests {lately}", list(map(_slow, summary.slowest[:_SLOWEST]))),
    ]
    return "\n\n".join(filter(None, parts))


def _choose_models(summary: Summary, shows_all: bool) -> tuple[list[Model], list[Model]]:
    """The models to list, and the others. Among many, the troubled ones come first, then the busy and the loaded."""
    troubled = dict.fromkeys(name for problem in summary.problems for name in problem.models)
    ranks = {name: rank for rank, name in enumerate(troubled)}
    if len(summary.models) <= _MOST_MODELS:
        return sorted(summary.models, key=lambda model: ranks.get(model.name, len(ranks))), []

    def urgency(model: Model) -> tuple[int, int, bool]:
        queue = model.queue
        queued = queue.depth + queue.in_flight + queue.background_depth if queue else 0
        return ranks.get(model.name, len(ranks)), -model.successes - queued, model.is_asleep

    models = sorted(summary.models, key=urgency)
    count = len(models) if shows_all else min(_MOST_MODELS, sum(urgency(m) != (len(ranks), 0, True) for m in models))
    return models[:count], models[count:]


def _others(models: list[Model]) -> Iterator[str]:
    if states := Counter(_state_of(model).lower() for model in models):
        counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
        yield f"Not listed: {counts}. --all lists them."


def _state_of(model: Model) -> str:
    return State.ASLEEP if model.is_asleep else model.state


def fit_to_screen(text: str, columns: int, lines: int) -> str:
    """Cuts text down to the screen, so that its end does not scroll the problems out of sight."""
    rows = [line[at : at + columns] for line in text.split("\n") for at in range(0, len(line) or 1, columns)]
    if len(rows) <= lines:
        return text
    return "\n".join([*rows[: lines - 1], f"({len(rows) - lines + 1} more lines without --watch)"])


def _problem(problem: Problem, lately: str) -> Iterator[str]:
    names, more = ", ".join(problem.models[:_NAMES]), len(problem.models) - _NAMES
    whose = f"{names} and {more} more" if more > 0 else names or "the whole fleet"
    failed = f" ({problem.failures:,} failed {lately})" if problem.failures else ""
    yield printable(f"{problem.severity.upper()}  {whose}: {problem.title}{failed}")
    yield from map(_paragraph, problem.reason.splitlines())


def _paragraph(text: str) -> str:
    # Paths and names stay whole, so that they can be copied.
    return textwrap.fill(
        printable(text),
        110,
        initial_indent="    ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _section(title: str, rows: list[dict[str, Any]]) -> str:
    return f"{title}\n{textwrap.indent(format_table(rows), '  ')}" if rows else ""


def _duration(seconds: float) -> str:
    value, unit = (max(0.0, seconds) * 1000, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:.{2 if value < 1 else 1 if value < 10 else 0}f}{unit}"


def _size(size: int) -> str:
    return f"{size / (1 << 30):.1f}GiB" if size >= 1 << 30 else f"{size / (1 << 20):.0f}MiB"


def _overviews(models: list[Model]) -> list[dict[str, Any]]:
    return [_overview(model) | more for model, more in zip(models, _filled(list(map(_residency, models))), strict=True)]


def _residency(model: Model) -> dict[str, Any]:
    """What its instances take, or in brackets what one took when it was last loaded."""
    taken = Counter[str]()
    for instance in model.instances:
        for pool, size in instance.memory.items():
            taken["host" if pool == "host" else "gpu"] += size
    sizes = {kind: _size(size) for kind, size in taken.items()} or {
        kind: f"({_size(size)})" for kind, size in model.footprint.items()
    }
    counts = {"cold starts": model.cold_starts or None, "evictions": model.evictions or None}
    return {"memory": sizes.get("host"), "on gpus": sizes.get("gpu"), **counts}


def _memory_title(summary: Summary, lately: str) -> str:
    starts, evictions = sum(m.cold_starts for m in summary.models), sum(m.evictions for m in summary.models)
    counts = f", with {several(starts, 'cold start')} and {several(evictions, 'eviction')} {lately}"
    return f"Memory of instances{counts if starts or evictions else ''}"


def _memory(worker: Worker) -> Iterator[dict[str, Any]]:
    for pool, use in worker.memory.items():
        yield {
            "worker": worker.name,
            "of": pool,
            "used": _size(use.used),
            "budget": _size(use.budget),
            "models": worker.loaded,
        }


def _jobs(jobs: JobSummary | None, now: float, shows_all: bool) -> list[str]:
    if jobs is None:
        return ["The jobs cannot be read."]

    def age(since: float | None) -> str | None:
        return None if since is None else str(timedelta(seconds=max(0, round(now - since))))

    counts = [
        {"name": one.model, "tenant": one.tenant or None, "waiting": f"{one.waiting:,}", "running": f"{one.running:,}"}
        for one in jobs.counts[: None if shows_all else _USERS]
    ]
    oldest = [
        {"job": job.id, "name": job.model, "tenant": job.tenant or None, "status": job.status}
        | {"age": age(job.created_at), "has run": age(job.started_at)}
        for job in jobs.oldest
    ]
    batches = [
        {"batch": one.id, "name": one.model, "tenant": one.tenant or None, "status": one.status}
        | {"age": age(one.created_at), "ended": f"{one.completed + one.failed:,}/{one.total:,}", "failed": one.failed}
        for one in jobs.batches
    ]
    waiting, running = sum(one.waiting for one in jobs.counts), sum(one.running for one in jobs.counts)
    return [
        _section(f"Jobs, with the lines of batches: {waiting:,} waiting, {running:,} running", _filled(counts)),
        _section("Oldest jobs, which `inferfleet cancel` stops", _filled(oldest)),
        _section("Batches, which `inferfleet cancel` stops", _filled(batches)),
    ]


def _overview(model: Model) -> dict[str, Any]:
    queue, whole, batch = model.queue, model.stages.get("request"), model.mean_batch_size
    return {
        "model": model.name,
        "state": _state_of(model),
        "ready": sum(instance.state == State.READY for instance in model.instances),
        "wanted": queue and queue.wanted_instances,
        "waiting": queue and queue.depth,
        "running": queue and queue.in_flight,
        "ok/s": f"{model.successes_per_second:.1f}",
        "failed/s": f"{model.failures_per_second:.1f}",
        "batch": f"{batch:.1f}/{model.max_batch_size}" if batch and model.max_batch_size else None,
        "p50": whole and _duration(whole.p50),
        "p99": whole and _duration(whole.p99),
    }


def _remarks(models: list[Model]) -> Iterator[str]:
    for model in models:
        if held := model.sequences:
            yield f"{model.name}: sequences hold {held.active} of {held.slots} slots, and {held.waiting} wait"
        if uses := [f"{one.kv_use:.0%}" for one in model.instances if one.kv_use is not None]:
            yield f"{model.name}: requests hold {', '.join(uses)} of the KV cache"


def _stages(model: Model) -> dict[str, Any]:
    found = {name: model.stages.get(stage) for stage, name in (_STAGES | {"gateway": "at the gateway"}).items()}
    cells = {name: one and f"{_duration(one.p50)} / {_duration(one.p99)}" for name, one in found.items()}
    return {"name": model.name, **cells}


def _filled(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leaves out the columns that are empty, as those of tenants and tokens are in many fleets."""
    used = {name for row in rows for name, cell in row.items() if cell}
    return [{name: cell for name, cell in row.items() if name in used} for row in rows]


def _usage(entry: UsageEntry) -> dict[str, Any]:
    return {
        "tenant": entry.tenant or None,
        "model": entry.model,
        "requests": f"{entry.requests:,}",
        "failed": f"{entry.failures:,}",
        "model time": _duration(entry.model_seconds),
        "tokens in": f"{entry.prompt_tokens:,}" if entry.prompt_tokens else None,
        "tokens out": f"{entry.completion_tokens:,}" if entry.completion_tokens else None,
    }


def _slow(request: Request) -> dict[str, Any]:
    stages = {_STAGES[stage]: _duration(seconds) for stage, seconds in request.stages.items()}
    rest = {"batch": request.batch_size, "result": request.error or "OK", "id": request.id}
    return {"name": request.model, "took": _duration(request.seconds), **stages, **rest}


def _findings(summary: Summary) -> Iterator[str]:
    yield "The doctor finds" if summary.findings else "The doctor finds nothing that slows requests down."
    for finding in summary.findings:
        yield printable(f"  {finding.model or 'the whole fleet'}: {finding.cause}")
        yield from map(_paragraph, (finding.evidence, f"Try: {finding.remedy}"))
