"""What is compared with what, the targets, and the settings that `--search` tries."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import work
from .callers import from_python, in_steps, over_grpc, over_http, over_nats
from .contenders import Settings, bare, in_a_loop, in_memory, inferfleet, mosec, triton

OURS, MEMORY, TRITON, MOSEC = "inferfleet", "in memory", "Triton", "mosec"


class Side(NamedTuple):
    start: Callable
    work: Callable
    connections: int
    # Candidates, of which settings.json names the best. A side with none takes those of OURS.
    tries: list[Settings] | None = None
    load: Callable = over_http
    # After a run, for instances to stop watching themselves, which the next run would be charged for.
    rest_seconds: float = 0


class Ratio(NamedTuple):
    """Round by round, one side's figure over another's."""

    side: str
    over: str
    at_least: float | None = None
    at_most: float | None = None
    figure: str = "rate"


class Row(NamedTuple):
    title: str
    sides: dict[str, Side]
    ratios: list[Ratio]
    # Many short runs follow a drifting machine best, but slow work needs longer ones.
    seconds: float = 0.5
    rounds: int = 21


def grid(**choices):
    return [Settings(**dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values())]


def beside_rivals(title, work, connections, target, tries, **duration):
    sides = {
        OURS: Side(inferfleet, work, connections, tries),
        MEMORY: Side(in_memory, work, connections),
        TRITON: Side(triton, work, connections, tries),
        MOSEC: Side(mosec, work, connections, tries),
    }
    return Row(title, sides, [Ratio(OURS, TRITON, target), Ratio(MEMORY, TRITON), Ratio(OURS, MOSEC)], **duration)


def stepping(start, model, tries=None, live=64):
    return Side(start, partial(work.sequences, model, live), 64, tries, in_steps)


def with_more(row, sides, *ratios):
    return row._replace(sides=row.sides | sides, ratios=[*row.ratios, *ratios])


def tenfold(title, usual, larger, figure="cpu_us"):
    return Row(title, {"usual": usual, "tenfold": larger}, [Ratio("tenfold", "usual", at_most=1.2, figure=figure)])


ONE_INSTANCE = grid(batch=(16, 8, 32, 64), window_us=(0, 1000))
SMALL = [*ONE_INSTANCE, *grid(batch=(8, 16, 32), instances=(2,))]
ALONE = grid(batch=(1, 64))
IMAGES = grid(batch=(1, 4, 8, 16), instances=(1, 2))
SENTENCES = [*grid(batch=(4, 8, 16), threads=(2,)), *grid(batch=(4, 8, 16), window_us=(0, 3000), instances=(2,))]
MIXED = [Settings(batch=1, threads=2), *grid(batch=(1, 8), instances=(2,)), Settings(2, instances=2, ragged=True)]
BY_LENGTH = [settings._replace(by_length=True) for settings in reversed(SENTENCES)]
STEPS = grid(batch=(64, 32, 16), window_us=(0, 1000))
COUNTS = (1, 4, 32)

_small = beside_rivals("Small JSON requests, 64 connections", work.small, 64, 1.5, SMALL)
# Triton's Python backend keeps no implicit state, so there the model always keeps its own.
_triton_steps = stepping(triton, "own_state", STEPS)
ROWS = {
    "small": _small,
    "nats": Row(
        "The same, from producers on NATS",
        {
            OURS: Side(inferfleet, work.small, 64, SMALL, over_nats),
            MEMORY: Side(in_memory, work.small, 64, load=over_nats),
            "Python client": Side(inferfleet, work.small, 64, load=from_python),
            TRITON: _small.sides[TRITON],
        },
        [Ratio(OURS, TRITON, 1.7), Ratio(MEMORY, TRITON), Ratio("Python client", TRITON, 1.5)],
    ),
    "grpc": Row(
        "The same, over gRPC",
        {
            OURS: Side(inferfleet, work.small, 64, SMALL, over_grpc),
            MEMORY: Side(in_memory, work.small, 64, load=over_grpc),
            TRITON: Side(triton, work.small, 64, SMALL, over_grpc),
        },
        [Ratio(OURS, TRITON, 1.8), Ratio(MEMORY, TRITON)],
    ),
    "one-caller": with_more(
        beside_rivals("One caller", work.small, 1, 0.6, ALONE), {}, Ratio(OURS, "", at_most=3, figure="p99_over_p50")
    ),
    "images": beside_rivals("602 KB images, 16 connections", work.images, 16, 1.3, IMAGES),
    "minilm": with_more(
        beside_rivals("MiniLM, 32 tokens", work.minilm, 32, 1, SENTENCES, seconds=2, rounds=9),
        {"bare": Side(bare, work.minilm, 0, SENTENCES, in_a_loop)},
        Ratio(OURS, "bare", 0.95),
    ),
    "mixed": with_more(
        beside_rivals("MiniLM, mixed lengths", work.mixed_lengths, 32, 1.05, MIXED, seconds=2, rounds=7),
        {
            OURS: Side(inferfleet, work.mixed_lengths, 32, BY_LENGTH),
            "padded": Side(inferfleet, work.mixed_lengths, 32, [Settings(batch=32, threads=2, ragged=True)]),
        },
        Ratio(OURS, "padded", 2.5),
    ),
    "ensemble": beside_rivals("A three-step ensemble", work.three_steps, 64, 0.9, ONE_INSTANCE),
    "sequences": Row(
        "Sequences, state in the model's process",
        {OURS: stepping(inferfleet, "own_state", STEPS), TRITON: _triton_steps},
        [Ratio(OURS, TRITON, 0.7)],
    ),
    "saved-state": Row(
        "Sequences, state saved in Redis",
        {OURS: stepping(inferfleet, "implicit_state", STEPS), TRITON: _triton_steps},
        [Ratio(OURS, TRITON, 0.6)],
    ),
    "instances": Row(
        "Instances of a model that sleeps 50 ms, with two batches of callers for each",
        {f"{n} of them": Side(inferfleet, work.sleeper, 16 * n, [Settings(batch=8, instances=n)]) for n in COUNTS},
        [
            Ratio(f"{n} of them", "1 of them", at_least, figure=figure)
            for n in COUNTS[1:]
            for figure, at_least in (("rate_per_instance", 0.9), ("batch", 0.95))
        ],
        seconds=4,
        rounds=5,
    ),
    "backlog": tenfold(
        "640 connections against 64", *(Side(inferfleet, work.small, n, [Settings()]) for n in (64, 640))
    ),
    "models": with_more(
        tenfold(
            "100 models against 10, with 8 callers who ask 10 of them in turn",
            *(Side(inferfleet, partial(work.small, 10, more), 8, [Settings()]) for more in (0, 90)),
        ),
        {"all 100 asked": Side(inferfleet, partial(work.small, 100), 8, [Settings()], rest_seconds=3)},
        Ratio("all 100 asked", "usual", at_most=1.2, figure="cpu_us"),
    )._replace(seconds=2, rounds=7),
    "live": tenfold(
        "10,000 live sequences against 1,000",
        *(stepping(inferfleet, "implicit_state", [Settings()], live) for live in (1000, 10_000)),
    )._replace(seconds=1, rounds=7),
    "payload": tenfold(
        "6 MB images against 602 KB",
        *(Side(inferfleet, partial(work.images, height), 16, [Settings(batch=8)]) for height in (224, 2240)),
        figure="cpu_us_per_mb",
    ),
}
