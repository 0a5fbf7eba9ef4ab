"""What the routes for models that take one string a row have in common."""

from collections.abc import Sequence

from ...schemas.config.model_config import Config, caller_dims
from ...schemas.errors import invalid, quoted
from ...schemas.wire.messages import Body, Parameters
from ...schemas.wire.tensor import Tensor, join_strings
from .fields import flag


def required_inputs(config: Config) -> list[Config]:
    return [entry for entry in config["input"] if not entry.get("optional")] or config["input"]


def takes_strings(config: Config, *names: str) -> bool:
    """Whether these are the model's required inputs, and each takes one string a row."""
    inputs = required_inputs(config)
    are_strings = all(entry["data_type"] == "TYPE_STRING" and set(entry["dims"]) <= {1, -1} for entry in inputs)
    return are_strings and {entry["name"] for entry in inputs} == set(names)


def string_rows(config: Config, name: str, values: Sequence[str | bytes]) -> Tensor:
    rank = len(caller_dims(config, next(entry for entry in config["input"] if entry["name"] == name)))
    return Tensor(name, "BYTES", (len(values), *[1] * (rank - 1)), join_strings(values))


def text_options(body: Body) -> Parameters:
    """The fields `truncate` and `prompt_name`, which go to the model as its request's parameters."""
    if (prompt := body.get("prompt_name")) is not None and not (type(prompt) is str and len(prompt) <= 256):
        raise invalid(f"'prompt_name' must be a short string, not {quoted(prompt)}")
    given = {"truncate": flag(body, "truncate"), "prompt_name": prompt}
    return {name: value for name, value in given.items() if value}
