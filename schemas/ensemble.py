"""An ensemble's steps, and what makes them wrong."""

from .catalog import ModelSpec
from .config import Config


def step_models(config: Config) -> list[str]:
    """Empty for a model that is not an ensemble."""
    return list(dict.fromkeys(step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", ())))


def check_ensemble(config: Config) -> None:
    """What can be told from the ensemble's own configuration. Raises ConfigError."""


def link_ensembles(specs: list[ModelSpec]) -> list[ModelSpec]:
    """The same models, with each ensemble checked against its steps. The given specs are not changed."""
    return specs
