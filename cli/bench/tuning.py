"""`--tune`: loads one setting after another into a fleet of its own, and measures each."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from ...runtime.process import StartError
from ...runtime.settings import Settings
from ...scheduler.repository.choices import Choices
from ...scheduler.repository.model_folder import read_model
from ...schemas.config.model_config import Config, is_decoupled, is_ensemble
from ...schemas.fleet.catalog import from_fields
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import DEFAULT_TIMEOUT_SECONDS
from .config_lines import config_lines, setting_in, whole_config
from .connecting import connected
from .driver import Driver, Plan
from .figures import Load, Run
from .link import Failure
from .over_http import HttpLink
from .search import Setting, Space, Trial, best_of, keeps, next_setting, rates_to_try, usual_windows_us
from .target import Target
from .terminal import Progress
from .trial_fleet import TrialFleet, find_model, trial_fleet
from .workload import Workload

# Of the closed loop that finds a setting's capacity.
_FEWEST_CALLERS, _MOST_CALLERS = 8, 512


@dataclass
class Tuning:
    trials: list[Trial]
    best: Trial
    # The best once more, with other arrival times, since the best of many noisy trials is partly luck.
    confirmation: Run | None
    config_lines: list[str]


async def tune(options: argparse.Namespace, plan: Plan, progress: Progress, tell: Callable[[Trial], None]) -> Tuning:
    folder = find_model(options.model_repository, options.model)
    helpers = [find_model(options.model_repository, name) for name in options.load_model if name != options.model]
    choices = from_fields(Choices, vars(options))
    choices.check()
    spec = read_model(folder, DEFAULT_TIMEOUT_SECONDS, choices=choices)
    if reason := spec.error or _why_not(spec.config):
        raise StartError(reason)
    protocol = options.protocol or ("grpc" if is_decoupled(spec.config) else "http")
    progress.show("starting a fleet on a copy of the model")
    async with trial_fleet(folder, helpers, choices) as fleet, contextlib.AsyncExitStack() as links:
        control = HttpLink(Target("http", options.model, port=fleet.ports["http"]))
        links.push_async_callback(control.close)
        try:
            await control.load_model()
        except Failure as failure:
            raise StartError(f"the model does not load: {failure}") from None
        target = Target(protocol, options.model, options.model_version, options.timeout, port=fleet.ports[protocol])
        settings = Settings(f"nats://127.0.0.1:{fleet.ports['nats']}")
        link = await links.enter_async_context(connected(target, settings, options))
        config = await link.config()
        workload = Workload.of(link, config, options)
        # The fleet has no cache.
        workload.repeats_matter = False
        tuner = _Tuner(options, fleet, control, setting_in(config), progress)
        return await tuner.search(lambda seed: Driver(link, workload, _seeded(plan, seed), progress.show), tell)


def _seeded(plan: Plan, offset: int) -> Plan:
    return dataclasses.replace(plan, seed=plan.seed + offset)


def _why_not(config: Config) -> str:
    if is_ensemble(config):
        return "an ensemble has no batches or instances of its own to tune; tune its steps"
    if generates_text(config):
        return "a language model forms its own batches, so there is nothing to tune; --sweep finds its knee"
    if "sequence_batching" in config:
        return "batch size and instances set how many sequences this model can hold, so they are not tuned for speed"
    return ""


class _Tuner:
    def __init__(
        self, options: argparse.Namespace, fleet: TrialFleet, control: HttpLink, written: Setting, progress: Progress
    ) -> None:
        self._options, self._file, self._control, self._progress = options, fleet.config_file, control, progress
        self._text = self._file.read_bytes() if self._file.exists() else b""
        self._loaded = written
        windows = [round(seconds * 1e6) for seconds in options.windows or ()] or usual_windows_us(options.p99)
        sizes = [size for size in options.batch_sizes if size >= options.rows]
        self._space = Space(sizes, options.instance_counts, windows)

    async def search(self, new_driver: Callable[[int], Driver], tell: Callable[[Trial], None]) -> Tuning:
        driver = new_driver(0)
        await driver.try_once()
        trials: list[Trial] = []
        setting: Setting | None = self._loaded
        while setting:
            trials.append(await self._try(setting, driver, best_of(trials).rate if trials else 0.0))
            tell(trials[-1])
            setting = next_setting(self._space, trials)
        best, confirmation = best_of(trials), None
        if best.rate:
            await self._load(best.setting)
            await (driver := new_driver(1)).try_once()
            confirmation = await driver.run(Load(rate=best.rate))
        return Tuning(trials, best, confirmation, config_lines(self._text, best.setting) if best.rate else [])

    async def _try(self, setting: Setting, driver: Driver, rate_to_beat: float) -> Trial:
        trial, rates = Trial(setting), self._options.rate
        try:
            await self._load(setting)
            await driver.try_once()
        except (Failure, StartError) as error:
            return Trial(setting, note=str(error))
        if not rates:
            # Two batches for each instance, so that one is always waiting.
            callers = 2 * setting.instances * max(1, setting.max_batch_size // self._options.rows)
            run = await driver.run(Load(min(_MOST_CALLERS, max(_FEWEST_CALLERS, callers))))
            trial.capacity, rates = run.throughput, rates_to_try(run.throughput, rate_to_beat)
            trial.note = run.errors[0]["cause"] if run.errors else "too slow to be the best"
        for rate in rates:
            run = await driver.run(Load(rate=rate))
            trial.p99_ms = None if run.failed else run.latency_ms.get("p99")
            remarks = [*(error["cause"] for error in run.errors), *run.warnings][:1]
            if keeps(run, self._options.p99):
                trial.rate, trial.note = rate, "".join(remarks)
                break
            trial.note = "; ".join([f"missed at {run.load}", *remarks])
        return trial

    async def _load(self, setting: Setting) -> None:
        if setting != self._loaded:
            self._progress.show("loading the next setting")
            # The copy may be read-only, as its original was.
            self._file.unlink(missing_ok=True)
            self._file.write_text(whole_config(self._text, setting), "utf-8")
            await self._control.load_model()
            self._loaded = setting
