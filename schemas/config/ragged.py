"""`allow_ragged_batch`, `batch_input` and `batch_output`."""

from collections.abc import Callable
from itertools import accumulate
from math import prod

from ..errors import ConfigError
from .model_config import Config, model_dims

Shape = tuple[int, ...]


def _counts(shapes: list[Shape]) -> list[int]:
    return [prod(shape) for shape in shapes]


def _item_shapes(shapes: list[Shape]) -> list[list[int]]:
    return [list(shape[1:]) for shape in shapes for _ in range(shape[0])]


# From the source input's shape in each request. Shapes (2, 3) and (1, 4) give what the comments show.
_VALUES: dict[str, Callable[[list[Shape]], list[int] | list[list[int]]]] = {
    "BATCH_ELEMENT_COUNT": _counts,  # [6, 4]
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda shapes: list(accumulate(_counts(shapes))),  # [6, 10]
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda shapes: [0, *accumulate(_counts(shapes))],  # [0, 6, 10]
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda shapes: [0] * max(_counts(shapes)),  # six zeros
    "BATCH_ITEM_SHAPE": _item_shapes,  # [[3], [3], [4]]
    "BATCH_ITEM_SHAPE_FLATTEN": lambda shapes: [size for item in _item_shapes(shapes) for size in item],  # [3, 3, 4]
}


def batch_input_values(kind: str, shapes: list[Shape]) -> list[int] | list[list[int]]:
    return _VALUES[kind](shapes)


def batch_input_rank(kind: str) -> int:
    return 2 if kind == "BATCH_ITEM_SHAPE" else 1


def ragged_inputs(config: Config) -> frozenset[str]:
    return frozenset(tensor["name"] for tensor in config["input"] if tensor.get("allow_ragged_batch"))


def targets(config: Config, field: str) -> dict[str, Config]:
    """The entries of `batch_input` or `batch_output`, by the name of each tensor that they make."""
    return {name: entry for entry in config.get(field, ()) for name in entry["target_name"]}


def scattered_shape(dims: list[int], source: Shape) -> Shape:
    """Fills in variable sizes from the source's shape: [-1, -1, 8] with source (1, 5) is (1, 5, 8)."""
    return tuple(source[index] if dim == -1 else dim for index, dim in enumerate(dims))


def check_ragged(config: Config) -> None:
    """Checks ragged batching, and raises ConfigError. Tensors that a backend has yet to infer are checked later."""
    inputs = {tensor["name"]: tensor for tensor in config["input"]}
    for field, check in (("batch_input", _check_batch_input), ("batch_output", _check_batch_output)):
        made: set[str] = set()
        for index, entry in enumerate(config.get(field, ())):
            path, sources = f"{field}[{index}]", entry["source_input"]
            if len(sources) != 1:
                raise ConfigError(f"{path}.source_input", f"{entry['kind']} expects 1 source input, got {len(sources)}")
            if inputs and sources[0] not in inputs:
                raise ConfigError(f"{path}.source_input", f"unknown source input name {sources[0]!r}")
            if not entry["target_name"]:
                raise ConfigError(f"{path}.target_name", "is missing")
            for name in entry["target_name"]:
                if name in made:
                    raise ConfigError(f"{path}.target_name", f"{name!r} is used twice")
                made.add(name)
            check(config, path, entry, inputs)


def _check_batch_input(config: Config, path: str, entry: Config, inputs: dict[str, Config]) -> None:
    if entry["kind"] not in _VALUES:
        raise ConfigError(f"{path}.kind", f"{entry['kind']} is not one of {', '.join(_VALUES)}")
    if entry["data_type"] not in ("TYPE_INT32", "TYPE_FP32"):
        raise ConfigError(f"{path}.data_type", "must be TYPE_INT32 or TYPE_FP32")
    if taken := [name for name in entry["target_name"] if name in inputs]:
        raise ConfigError(f"{path}.target_name", f"{taken[0]!r} is made by the server, so it cannot be an input too")
    if entry["kind"].startswith("BATCH_ITEM_SHAPE") and inputs and config["output"] and not config["max_batch_size"]:
        raise ConfigError(f"{path}.kind", f"{entry['kind']} needs a max_batch_size above 0")


def _check_batch_output(config: Config, path: str, entry: Config, inputs: dict[str, Config]) -> None:
    if entry["kind"] != "BATCH_SCATTER_WITH_INPUT_SHAPE":
        raise ConfigError(f"{path}.kind", f"{entry['kind']} is not BATCH_SCATTER_WITH_INPUT_SHAPE")
    outputs, source = {tensor["name"]: tensor for tensor in config["output"]}, inputs.get(entry["source_input"][0])
    for name in entry["target_name"] if outputs else ():
        if name not in outputs:
            raise ConfigError(f"{path}.target_name", f"unknown target output name {name!r}")
        if source and source["dims"] and -1 in model_dims(config, outputs[name])[len(model_dims(config, source)) :]:
            raise ConfigError(
                f"{path}.target_name", f"{name!r} has a variable dimension where input {source['name']!r} has none"
            )


def has_plain_rows(config: Config) -> bool:
    """Whether row n of every tensor in a batch belongs to the same item."""
    is_ragged = ragged_inputs(config) or config["batch_input"] or config["batch_output"]
    return bool(config["max_batch_size"]) and not is_ragged
