"""An ensemble's steps: their order, and which of them a request needs."""

from collections.abc import Collection
from typing import NamedTuple

from ..errors import ConfigError
from .model_config import Config


class Step(NamedTuple):
    number: int
    model: str
    version: int | None
    # From the model's names to the ensemble's.
    inputs: dict[str, str]
    outputs: dict[str, str]

    @property
    def field(self) -> str:
        return f"ensemble_scheduling.step[{self.number}]"


def written_steps(config: Config) -> list[Step]:
    """An ensemble's steps as they are written. Empty for any other model."""
    return [
        Step(
            n, s["model_name"], s["model_version"] if s["model_version"] > 0 else None, s["input_map"], s["output_map"]
        )
        for n, s in enumerate(config.get("ensemble_scheduling", {}).get("step", ()))
    ]


def ordered_steps(config: Config) -> list[Step]:
    """The steps, each after those that make its inputs. Raises ConfigError where there is no such order."""
    known, left = {tensor["name"] for tensor in config["input"]}, written_steps(config)
    made = {name for step in left for name in step.outputs.values()}
    for step in left:
        if missing := sorted(set(step.inputs.values()) - known - made):
            raise ConfigError(f"{step.field}.input_map", f"{missing[0]!r} is neither an input nor any step's output")
    order: list[Step] = []
    while left:
        ready = [step for step in left if known.issuperset(step.inputs.values())]
        if not ready:
            raise ConfigError(left[0].field, f"the steps {[step.model for step in left]} wait on a cycle")
        order, left = order + ready, [step for step in left if step not in ready]
        known.update(name for step in ready for name in step.outputs.values())
    return order


def steps_for(steps: list[Step], outputs: Collection[str]) -> list[Step]:
    """The steps that these outputs need, each asking only for the tensors that are read."""
    wanted, needed = set(outputs), list[Step]()
    for step in reversed(steps):
        if used := {own: name for own, name in step.outputs.items() if name in wanted}:
            needed.append(step._replace(outputs=used))
            wanted.update(step.inputs.values())
    return needed[::-1]


def split_by_stream(steps: list[Step], decoupled: Collection[int]) -> list[list[Step]]:
    """Splits steps into stages.

    The first runs once; each later one starts with a decoupled step, and its rest runs for each response.
    """
    stages: list[list[Step]] = [[]]
    stage_of: dict[str, int] = {}
    for step in steps:
        stage = max((stage_of.get(name, 0) for name in step.inputs.values()), default=0)
        if step.number in decoupled:
            if (stage := stage + 1) < len(stages):
                other = stages[stage][0].model
                raise ConfigError(step.field, f"the streams of {step.model!r} and {other!r} cannot be joined")
            stages.append([])
        stages[stage].append(step)
        stage_of.update(dict.fromkeys(step.outputs.values(), stage))
    return stages
