"""Checks an ensemble, alone and against its steps' models, and completes its configuration from theirs."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import ConfigError
from ..fleet.catalog import ModelSpec
from .model_config import Config, dims_agree, is_decoupled, is_ensemble, takes_any_rows
from .sequences import has_sequences
from .steps import Step, ordered_steps, split_by_stream, steps_for, written_steps

# An ensemble holds no state for a sequence, so one instance can pass on the steps of many.
_SEQUENCE_SLOTS = 1024


def check_ensemble(config: Config) -> None:
    """Checks an ensemble's own configuration, without its steps' models. Raises ConfigError."""
    if config["platform"] not in ("", "ensemble") or config["backend"] not in ("", "ensemble"):
        field = "backend" if config["backend"] else "platform"
        raise ConfigError(field, f"is {config[field]!r}, but a model with ensemble_scheduling has platform 'ensemble'")
    if config["model_warmup"]:
        raise ConfigError("model_warmup", "belongs in the steps' own configurations, not in an ensemble's")
    if not (steps := written_steps(config)):
        raise ConfigError("ensemble_scheduling", "needs at least one step")
    sources = {tensor["name"]: "an input" for tensor in config["input"]}
    for step in steps:
        for field, value in (("model_name", step.model), ("input_map", step.inputs), ("output_map", step.outputs)):
            if not value:
                raise ConfigError(f"{step.field}.{field}", "is missing")
        for name in step.outputs.values():
            if name in sources:
                raise ConfigError(f"{step.field}.output_map", f"{name!r} is already {sources[name]}")
            sources[name] = f"an output of {step.model!r}"
    for index, tensor in enumerate(config["output"]):
        if tensor["name"] not in sources:
            raise ConfigError(f"output[{index}]", f"no step makes {tensor['name']!r}")
    needed = {step.number for step in steps_for(ordered_steps(config), [t["name"] for t in config["output"]])}
    if unused := [step for step in steps if step.number not in needed]:
        raise ConfigError(unused[0].field, f"no output of the ensemble depends on {unused[0].model!r}")


def is_described(config: Config) -> bool:
    """Whether a model's tensors are known without loading it."""
    sides = (config["input"], config["output"])
    return all(sides) and all(t["data_type"] != "TYPE_INVALID" and t["dims"] for side in sides for t in side)


class _Use(NamedTuple):
    """A tensor, as one of the ensemble's models declares it."""

    model: str
    data_type: str
    dims: list[int]
    batches: bool

    @classmethod
    def of(cls, config: Config, tensor: Config, *, from_inside: bool = False) -> "_Use":
        dims = tensor["reshape"]["shape"] if from_inside and "reshape" in tensor else tensor["dims"]
        return cls(config["name"], tensor["data_type"], dims, bool(config["max_batch_size"]))

    @property
    def shape(self) -> list[int]:
        return [-1] * self.batches + self.dims


def check_steps(config: Config, configs: Mapping[int, Config]) -> None:
    """Checks an ensemble against the known configurations of its steps, by step number. Raises ConfigError."""
    uses = {t["name"]: [_Use.of(config, t, from_inside=True)] for t in (*config["input"], *config["output"])}
    for step in ordered_steps(config):
        if (theirs := configs.get(step.number)) is None:
            continue
        if theirs["max_batch_size"] < config["max_batch_size"] and not takes_any_rows(theirs):
            sizes = f"{theirs['max_batch_size']}, and the ensemble's is {config['max_batch_size']}"
            raise ConfigError(step.field, f"the max_batch_size of {step.model!r} is {sizes}")
        for side, mapping in (("input", step.inputs), ("output", step.outputs)):
            tensors, field = {tensor["name"]: tensor for tensor in theirs[side]}, f"{step.field}.{side}_map"
            for own, name in mapping.items():
                if own not in tensors:
                    raise ConfigError(field, f"{step.model!r} has no {side} {own!r}, only {list(tensors)}")
                _note_use(uses.setdefault(name, []), _Use.of(theirs, tensors[own]), field, name)
        if unmapped := [t["name"] for t in theirs["input"] if not t.get("optional") and t["name"] not in step.inputs]:
            raise ConfigError(f"{step.field}.input_map", f"{step.model!r} also needs {unmapped}")


def _note_use(earlier: list[_Use], use: _Use, field: str, name: str) -> None:
    for other in earlier:
        if use.data_type != other.data_type:
            found = f"{use.data_type} in {use.model!r}, but {other.data_type} in {other.model!r}"
            raise ConfigError(field, f"inconsistent data type: {name!r} is {found}")
        if not dims_agree(use.dims, other.dims) and not dims_agree(use.shape, other.shape):
            found = f"{use.shape} in {use.model!r}, but {other.shape} in {other.model!r}"
            raise ConfigError(field, f"inconsistent shape: {name!r} is {found}")
    earlier.append(use)


def note_streams(config: Config, configs: Mapping[int, Config]) -> None:
    """Marks an ensemble with a decoupled step as decoupled. Changes `config`, and raises ConfigError."""
    decoupled = {number for number, theirs in configs.items() if is_decoupled(theirs)}
    split_by_stream(ordered_steps(config), decoupled)
    config["model_transaction_policy"] = {"decoupled": bool(decoupled)}


def as_written(config: Config) -> Config:
    """An ensemble's configuration without what only the fleet needs, or Triton's schema forbids beside one."""
    return {k: v for k, v in config.items() if k != "sequence_batching"} if is_ensemble(config) else config


def link_ensembles(specs: list[ModelSpec]) -> list[ModelSpec]:
    """The same models, with each ensemble checked against its steps. The given specs are not changed."""
    given, linked = {spec.name: spec for spec in specs}, dict[str, ModelSpec]()

    def link(spec: ModelSpec, above: tuple[str, ...]) -> ModelSpec:
        if spec.error or not is_ensemble(spec.config):
            return spec
        if spec.name not in linked:
            try:
                steps = {step.number: find(step, (*above, spec.name)) for step in written_steps(spec.config)}
                _check_version_zero(spec, steps)
                config = _completed(spec.config, {number: theirs.config for number, theirs in steps.items()})
                inferred = [theirs.digest for theirs in steps.values() if not is_described(theirs.config)]
                linked[spec.name] = dataclasses.replace(spec, config=config, inferred_steps=inferred)
            except ConfigError as error:
                linked[spec.name] = dataclasses.replace(spec, error=spec.locate(error))
        return linked[spec.name]

    def find(step: Step, above: tuple[str, ...]) -> ModelSpec:
        if step.model in above:
            ring = " > ".join([*above[above.index(step.model) :], step.model])
            raise ConfigError(f"{step.field}.model_name", f"the ensembles contain each other in a cycle: {ring}")
        if step.model not in given:
            raise ConfigError(f"{step.field}.model_name", f"there is no model {step.model!r}")
        theirs = link(given[step.model], above)
        if theirs.error:
            raise ConfigError(step.field, f"model {step.model!r} failed to load: {theirs.error}")
        if step.version not in (None, *theirs.versions):
            problem = f"{step.model!r} has no version {step.version} that is served, only {theirs.versions}"
            raise ConfigError(f"{step.field}.model_version", problem)
        return theirs

    return [link(spec, ()) for spec in specs]


def _check_version_zero(spec: ModelSpec, steps: dict[int, ModelSpec]) -> None:
    """Refuses a written `model_version: 0`, which would run the newest version as if it were left out."""
    for number, step in enumerate(spec.config["ensemble_scheduling"]["step"]):
        field, versions = f"ensemble_scheduling.step[{number}].model_version", steps[number].versions
        if step["model_version"] == 0 and field in spec.lines and versions != [0]:
            raise ConfigError(field, f"cannot be 0, since {step['model_name']!r} serves {versions}; -1 is the newest")


def _completed(written: Config, steps: dict[int, Config]) -> Config:
    config = dict(as_written(written))
    check_steps(config, {number: theirs for number, theirs in steps.items() if is_described(theirs)})
    note_streams(config, steps)
    if idle := [s["sequence_batching"]["max_sequence_idle_microseconds"] for s in steps.values() if has_sequences(s)]:
        # Routed as a sequence model is, so that a sequence's requests pass through it once each, and in order.
        oldest = {"max_candidate_sequences": _SEQUENCE_SLOTS, "preferred_batch_size": []}
        config["sequence_batching"] = {
            "oldest": {**oldest, "max_queue_delay_microseconds": 0, "preserve_ordering": False},
            "max_sequence_idle_microseconds": max(idle),
            "control_input": [],
            "state": [],
            "iterative_sequence": False,
        }
    return config
