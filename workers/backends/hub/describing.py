"""Completes the configuration of a model whose tensors this backend chooses."""

from ....schemas.config.model_config import (
    Config,
    blank_batching,
    blank_tensor,
    drop_inference_limits,
    fill_batching_defaults,
)
from ....schemas.errors import ConfigError
from ..settings import whole_number

_USUAL_BATCH_SIZE = 32


def batch_size_of(config: Config) -> int:
    """The field, or the parameter that --model can set in its place."""
    return config["max_batch_size"] or whole_number(config, "max_batch_size") or _USUAL_BATCH_SIZE


def describe(config: Config, inputs: list[str], outputs: dict[str, tuple[str, int]], batch_size: int) -> None:
    """Every input is one string a row. Each output has a type, and a number of values a row."""
    for side in ("input", "output"):
        if config[side]:
            raise ConfigError(side, "must be left out, since the model's kind decides its tensors")
    drop_inference_limits(config)
    config["input"] = [blank_tensor("input", name) | {"data_type": "TYPE_STRING", "dims": [1]} for name in inputs]
    config["output"] = [
        blank_tensor("output", name) | {"data_type": data_type, "dims": [size]}
        for name, (data_type, size) in outputs.items()
    ]
    config["max_batch_size"] = batch_size
    if batch_size > 1:
        config.setdefault("dynamic_batching", blank_batching())
        fill_batching_defaults(config)
