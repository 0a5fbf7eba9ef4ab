"""Tells an update, which keeps a version's instances, from a change that has to reload them."""

import dataclasses

from ...schemas.config.model_config import Config, drop_inference_limits
from ...schemas.fleet.catalog import UPDATABLE, ModelSpec


def as_update(spec: ModelSpec, serving: ModelSpec | None) -> ModelSpec:
    """Gives a spec the digests of the versions that serve, where they differ only in `UPDATABLE` fields."""
    # An ensemble has nothing to keep: it holds no model.
    if serving is None or spec.steps:
        return spec
    first = _updatable(serving.config) | serving.first_loaded_with
    differing = {name: value for name, value in first.items() if name in spec.config and value != spec.config[name]}
    if differing == spec.first_loaded_with:
        return spec
    update = dataclasses.replace(spec, first_loaded_with=differing)
    return update if set(update.digests) & set(serving.digests) else spec


def without_completion(spec: ModelSpec, serving: ModelSpec, completed: Config | None) -> ModelSpec:
    """Restores the written configuration where an override only repeats what the model had completed it to.

    That is how a client changes a count: it reads the configuration, edits that, and sends it back.
    """
    if spec.override and not (spec.error or spec.steps) and completed and _rest(spec.config) == _rest(completed):
        return dataclasses.replace(spec, config=serving.config | _updatable(spec.config))
    return spec


def _updatable(config: Config) -> Config:
    return {name: config[name] for name in UPDATABLE if name in config}


def _rest(config: Config) -> Config:
    rest = config | dict.fromkeys(UPDATABLE) | {"parameters": dict(config["parameters"])}
    drop_inference_limits(rest)
    return rest
