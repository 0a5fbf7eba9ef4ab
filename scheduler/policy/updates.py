"""Tells an update, which keeps a version's instances, from a change that has to reload them."""

import dataclasses

from ...schemas.config.model_config import Config, drop_inference_limits
from ...schemas.fleet.catalog import UPDATABLE, ModelSpec


def as_update(spec: ModelSpec, serving: ModelSpec | None) -> ModelSpec:
    """Gives a spec the digests of the versions that serve, where they differ only in `UPDATABLE` fields."""
    # An ensemble holds no model to keep. Where files are not followed, old and new instances could load different ones.
    if serving is None or spec.steps or not spec.fingerprints:
        return spec
    first = _updatable(serving.config) | serving.first_loaded_with
    differing = {name: value for name, value in first.items() if name in spec.config and value != spec.config[name]}
    if differing == spec.first_loaded_with and list(spec.config) == list(serving.config):
        return spec
    # A digest follows the order of the fields, and a default comes later in it than a field that is written.
    config = dict.fromkeys(name for name in serving.config if name in spec.config) | spec.config
    update = dataclasses.replace(spec, config=config, first_loaded_with=differing)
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
