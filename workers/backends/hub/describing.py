"""Completes the configuration of a model whose tensors this backend chooses."""

from ....schemas.config.model_config import (
    ANY_ROWS,
    Config,
    blank_batching,
    blank_tensor,
    fill_batching_defaults,
    set_parameter,
)
from ....schemas.errors import ConfigError
from ..base import Context
from ..settings import whole_number

# Larger batches sort better, but a second one starts early only when it is full, and until then cores go idle.
_ROWS_A_THREAD, _FEWEST_ROWS, _MOST_ROWS = 8, 16, 128


def choose_batch_size(config: Config, context: Context) -> int:
    """The field, the parameter that --model can set in its place, or what suits the instance's device."""
    if written := config["max_batch_size"] or whole_number(config, "max_batch_size"):
        return written
    # Callers size their requests by one instance's choice, and another's may be smaller.
    set_parameter(config, ANY_ROWS, "true")
    for_cpu = min(max(_ROWS_A_THREAD * context.threads, _FEWEST_ROWS), _MOST_ROWS)
    return _MOST_ROWS if context.slot.kind == "GPU" else for_cpu


def describe(config: Config, inputs: list[str], outputs: dict[str, tuple[str, int]], batch_size: int) -> None:
    """Every input is one string a row. Each output has a type, and a number of values a row."""
    for side in ("input", "output"):
        if config[side]:
            raise ConfigError(side, "must be left out, since the model's kind decides its tensors")
    config["input"] = [blank_tensor("input", name) | {"data_type": "TYPE_STRING", "dims": [1]} for name in inputs]
    config["output"] = [
        blank_tensor("output", name) | {"data_type": data_type, "dims": [size]}
        for name, (data_type, size) in outputs.items()
    ]
    config["max_batch_size"] = batch_size
    if batch_size > 1:
        config.setdefault("dynamic_batching", blank_batching())
        fill_batching_defaults(config)
