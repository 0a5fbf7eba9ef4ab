"""A fleet's summary for a terminal, with what is wrong at the top."""

import textwrap
import time
from collections.abc import Iterator
from typing import Any

from ..scheduler.status.problems import Problem
from ..scheduler.status.summary import Model, Request, Summary
from ..schemas.fleet.catalog import State
from ..schemas.fleet.usage import UsageEntry
from .tables import format_table, printable

_STAGES = {"queue": "queue", "compute_input": "input", "compute_infer": "model", "compute_output": "output"}
_SLOWEST, _NAMES, _USERS = 5, 5, 10


def describe(summary: Summary) -> str:
    roles = ", ".join(f"{count} {role}{'s' * (count != 1)}" for role, count in summary.roles.items())
    clock = time.strftime("%X", time.localtime(summary.at))
    lately = f"in the last {summary.seconds} s"
    troubled = dict.fromkeys(name for problem in summary.problems for name in problem.models)
    ranks = {name: rank for rank, name in enumerate(troubled)}
    models = sorted(summary.models, key=lambda model: ranks.get(model.name, len(ranks)))
    parts = [
        f"{summary.namespace} at {clock}: {roles}",
        "\n".join(line for problem in summary.problems for line in _problem(problem, lately)),
        "\n".join(_findings(summary)),
        format_table(list(map(_overview, models))) or "No model is loaded.",
        "\n".join(map(printable, _remarks(summary))),
        _section(f"p50 / p99 by stage, {lately}", [_stages(model) for model in models if model.stages]),
        _section("Usage today (UTC), most model time first", _usage_rows((summary.usage or [])[:_USERS])),
        _section(f"Slowest requests {lately}", list(map(_slow, summary.slowest[:_SLOWEST]))),
    ]
    return "\n\n".join(filter(None, parts))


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


def _overview(model: Model) -> dict[str, Any]:
    queue, whole, batch = model.queue, model.stages.get("request"), model.mean_batch_size
    return {
        "model": model.name,
        "state": model.state,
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


def _remarks(summary: Summary) -> Iterator[str]:
    for model in summary.models:
        if held := model.sequences:
            yield f"{model.name}: sequences hold {held.active} of {held.slots} slots, and {held.waiting} wait"
        if uses := [f"{one.kv_use:.0%}" for one in model.instances if one.kv_use is not None]:
            yield f"{model.name}: requests hold {', '.join(uses)} of the KV cache"


def _stages(model: Model) -> dict[str, Any]:
    found = {name: model.stages.get(stage) for stage, name in (_STAGES | {"gateway": "at the gateway"}).items()}
    cells = {name: one and f"{_duration(one.p50)} / {_duration(one.p99)}" for name, one in found.items()}
    return {"name": model.name, **cells}


def _usage_rows(entries: list[UsageEntry]) -> list[dict[str, Any]]:
    """Leaves out the columns that are empty, as those of tenants and tokens are in many fleets."""
    rows = list(map(_usage, entries))
    return [{name: cell for name, cell in row.items() if any(other[name] for other in rows)} for row in rows]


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
