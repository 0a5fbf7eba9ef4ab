"""Checks the flags, runs one load, a sweep or a tuning, and reports it."""

import argparse
import asyncio
import dataclasses
import json
import signal
from pathlib import Path
from typing import Any

from ...runtime.process import StartError, raise_descriptor_limit
from ...runtime.settings import Settings
from ...schemas.config.model_config import Config
from ...schemas.errors import quoted
from ...schemas.wire.names import escape
from . import terminal
from .connecting import connected, read_config
from .driver import Driver, Plan
from .figures import Load, Run
from .knee import find_knee, next_load
from .link import Failure, Link
from .plot import draw
from .search import Trial, keeps
from .target import check_address, target_of
from .terminal import Progress
from .workload import Workload

_CONFIG_SECONDS = 10.0


async def run(options: argparse.Namespace, settings: Settings) -> None:
    _check(options)
    # As for Ctrl-C: requests are cancelled, and a tuning's fleet and copy are removed.
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    raise_descriptor_limit()
    bench = _Bench(options)
    try:
        await (bench.tune() if options.tune else bench.measure(settings))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        bench.progress.clear()


def _is_sweep(options: argparse.Namespace) -> bool:
    return options.sweep or len(options.concurrency or options.rate or ()) > 1


def _check(options: argparse.Namespace) -> None:
    if not options.tune:
        check_address(options)
    mistakes = {
        "give --concurrency or --rate, not both": options.concurrency and options.rate,
        "--plot needs a sweep: --sweep, or a list of loads": options.plot and not _is_sweep(options),
        "--tune needs --p99, such as --p99 50ms": options.tune and not options.p99,
        "--p99 is for --tune; --deadline is the limit for goodput": options.p99 and not options.tune,
        "--tune takes one --rate or none, and no --concurrency or --sweep": options.tune
        and (options.concurrency or _is_sweep(options)),
        "--tune starts a fleet of its own, so it takes no --url or --config": options.tune
        and (options.url or options.config),
        "--plot: its folder does not exist": options.plot and not options.plot.parent.is_dir(),
    }
    if mistake := next((text for text, is_made in mistakes.items() if is_made), None):
        raise StartError(mistake)


class _Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self.progress = options, Progress()
        seconds = options.seconds or (3.0 if options.tune or _is_sweep(options) else 10.0)
        self._plan = Plan(
            seconds, options.deadline or options.p99, options.timeout, options.max_in_flight, options.seed
        )

    async def measure(self, settings: Settings) -> None:
        options, target = self._options, target_of(self._options)
        loads = [Load(rate=rate) for rate in options.rate or ()] or list(map(Load, options.concurrency or [1]))
        async with connected(target, settings, options) as link:
            workload = Workload.of(link, await self._config(link), options)
            driver = Driver(link, workload, self._plan, self.progress.show)
            await driver.try_once()
            title = f"{quoted(options.model)} at {link.address}"
            if _is_sweep(options):
                runs, findings = await self._sweep(driver, loads, title)
            else:
                self._say(f"{title}, {loads[0]}\n")
                runs, findings = [await driver.run(loads[0])], {}
                self._say(terminal.describe_run(runs[0], options.deadline))
        self._print_json(protocol=target.protocol, runs=list(map(dataclasses.asdict, runs)), **findings)
        if any(run.requests for run in runs) and not any(run.answered for run in runs):
            raise StartError("every request failed")

    async def tune(self) -> None:
        from .tuning import tune

        is_first = True

        def tell(trial: Trial) -> None:
            nonlocal is_first
            self._say(*([terminal.TUNING_HEAD] if is_first else []), terminal.tuning_row(trial))
            is_first = False

        tuning, target = await tune(self._options, self._plan, self.progress, tell), f"{self._options.p99 * 1e3:g} ms"
        self._print_json(
            trials=list(map(_as_fields, tuning.trials)),
            best=_as_fields(tuning.best) if tuning.best.rate else None,
            confirmation=tuning.confirmation and dataclasses.asdict(tuning.confirmation),
            config_lines=tuning.config_lines,
        )
        if not (again := tuning.confirmation):
            raise StartError(f"no setting kept p99 within {target}")
        doubt = "warning: that misses the target, so plan for a lower rate, or tune again with more --seconds"
        self._say(
            f"\nThe best kept p99 within {target} at {again.load}. "
            f"Run again, its p99 was {terminal.number(again.latency_ms.get('p99'))} ms.",
            *([] if keeps(again, self._options.p99) else [doubt]),
            *terminal.remarks_on([again]),
            "In config.pbtxt, in place of the fields of the same names:\n",
            *tuning.config_lines,
        )

    async def _sweep(self, driver: Driver, loads: list[Load], title: str) -> tuple[list[Run], dict[str, Any]]:
        options = self._options
        self._say(f"{title}\n", terminal.SWEEP_HEAD)
        runs: list[Run] = []
        while loads:
            runs.append(await driver.run(loads.pop(0)))
            self._say(terminal.sweep_row(runs[-1]))
            if not loads and options.sweep and (load := next_load(runs, options.max_in_flight)):
                loads.append(load)
        knee, file = find_knee(runs), options.plot or Path(f"{escape(options.model)}-sweep.svg")
        self._say("", *terminal.remarks_on(runs), terminal.describe_knee(knee))
        try:
            file.write_text(draw(title, runs, knee, options.deadline), "utf-8")
        except OSError as error:
            raise StartError(f"--plot: cannot write {file}: {error.strerror}") from None
        self._say(f"The plot is in {file}")
        return runs, {"knee": knee and dataclasses.asdict(knee), "plot": str(file)}

    async def _config(self, link: Link) -> Config:
        if file := self._options.config:
            return read_config(file)
        try:
            async with asyncio.timeout(_CONFIG_SECONDS):
                return await link.config()
        except TimeoutError:
            raise Failure("timeout", f"no answer in {_CONFIG_SECONDS:g} s") from None

    def _say(self, *lines: str) -> None:
        if not self._options.json:
            self.progress.clear()
            print(*lines, sep="\n", flush=True)

    def _print_json(self, **fields: Any) -> None:
        if self._options.json:
            self.progress.clear()
            deadline_ms = self._plan.deadline and self._plan.deadline * 1e3
            print(json.dumps({"model": self._options.model, "deadline_ms": deadline_ms, **fields}, indent=2))


def _as_fields(trial: Trial) -> dict[str, Any]:
    fields = dataclasses.asdict(trial)
    return fields.pop("setting")._asdict() | fields
