"""A model's configuration, held as the JSON that Triton gives its clients and backends."""

from collections.abc import Sequence
from math import prod
from pathlib import PurePosixPath
from typing import Any

Config = dict[str, Any]

# What a parameter that is on or off may say, in any case.
SWITCH = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}

# Entries in `parameters`.
HANG_LIMIT = "inferfleet_hang_microseconds"
LOAD_LIMIT = "inferfleet_load_microseconds"
# A request with more rows than max_batch_size is taken, and runs alone.
ANY_ROWS = "inferfleet_any_rows"
# The model is loaded at the start, and never evicted.
PINNED = "inferfleet_pinned"
# With these two a scheduler tells instances what its flags, or a written `max_batch_size: 0`, allow them to infer.
# Being in the configuration, they are part of its digest. The completed configuration does not have them.
DEFAULT_BATCH_SIZE, NO_AUTO_COMPLETE = "inferfleet_default_max_batch_size", "inferfleet_no_auto_complete"
# Set by a scheduler for a model whose backend is a model.py in --backend-directory.
PYTHON_BACKEND = "inferfleet_python_backend"


def backend_of(config: Config) -> str:
    """The backend that runs a model. For one that is written in Python, that is the Python backend."""
    return "python" if PYTHON_BACKEND in config.get("parameters", ()) else config.get("backend", "")


def runs_python(config: Config) -> bool:
    return backend_of(config) == "python"


def datatype_of(data_type: str) -> str:
    """Converts a configuration's type to a message's: `TYPE_FP32` is `FP32`."""
    return "BYTES" if data_type == "TYPE_STRING" else data_type.removeprefix("TYPE_")


def data_type_of(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def caller_dims(config: Config, tensor: Config) -> list[int]:
    """The shape that callers see, with the batch dimension; -1 stands for any size."""
    return [-1, *tensor["dims"]] if config["max_batch_size"] else list(tensor["dims"])


def model_dims(config: Config, tensor: Config) -> list[int]:
    """The shape that the model sees, which differs where there is a `reshape`."""
    dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
    return [-1, *dims] if config["max_batch_size"] else list(dims)


def fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    return len(shape) == len(dims) and all(dim in (-1, size) for size, dim in zip(shape, dims, strict=True))


def flat_shape(count: int, dims: Sequence[int]) -> list[int]:
    """The shape nearest to a flat list. The last variable dimension takes the rest: 6 in [-1, -1, 2] are [1, 3, 2]."""
    shape = [abs(dim) for dim in dims]
    if variable := [axis for axis, dim in enumerate(dims) if dim == -1]:
        shape[variable[-1]] = count // (prod(shape) or 1)
    return shape


def dims_agree(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether some shape fits both."""
    return len(one) == len(other) and all(-1 in pair or pair[0] == pair[1] for pair in zip(one, other, strict=True))


def reshaped(shape: Sequence[int], source: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
    """Carry the variable sizes over, in order: (5, 7) seen as [-1, 7] is (5, 1, 7) in [-1, 1, 7]."""
    variable = (size for size, dim in zip(shape, source, strict=True) if dim == -1)
    return tuple(next(variable) if dim == -1 else dim for dim in target)


def output_shape(config: Config, output: Config, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that callers get for an output with a `reshape`, given the one that the model returned.

    As in Triton, that need not be the written one: with batching, a scalar for `dims: [1]` becomes [1], without rows.
    A shape that cannot hold the same elements is left as it is.
    """
    if fits(shape, source := model_dims(config, output)):
        return reshaped(shape, source, caller_dims(config, output))
    rows = shape[:1] if config["max_batch_size"] else ()
    target = (*rows, *output["dims"])
    return target if -1 not in target and prod(target) == prod(shape) else shape


def parameter(config: Config, name: str) -> str | None:
    entry = config["parameters"].get(name)
    return None if entry is None else entry["string_value"]


def set_parameter(config: Config, name: str, value: str) -> None:
    config["parameters"][name] = {"string_value": value}


def _is_on(config: Config, name: str) -> bool:
    return name in config.get("parameters", ()) and SWITCH.get((parameter(config, name) or "").lower(), False)


def is_pinned(config: Config) -> bool:
    return _is_on(config, PINNED)


def takes_any_rows(config: Config) -> bool:
    """Whether a request may have any number of rows."""
    return not config["max_batch_size"] or (_is_on(config, ANY_ROWS) and "sequence_batching" not in config)


def default_batch_size(config: Config, usual: int) -> int:
    """The max_batch_size that a backend may infer. `usual` is the backend's own choice."""
    return int(parameter(config, DEFAULT_BATCH_SIZE) or usual)


def may_infer_batching(config: Config) -> bool:
    """Whether a backend may still give the model a max_batch_size or dynamic_batching, as Triton's would."""
    if NO_AUTO_COMPLETE in config["parameters"] or not (config["max_batch_size"] or default_batch_size(config, 1)):
        return False
    return backend_of(config) == "tensorrt" or not (config["input"] and config["output"])


def drop_inference_limits(config: Config) -> None:
    """Removes the parameters that were only the scheduler's word to the instance."""
    for name in (DEFAULT_BATCH_SIZE, NO_AUTO_COMPLETE):
        config["parameters"].pop(name, None)


def limit_preferred_sizes(config: Config) -> None:
    """Drops the preferred sizes that a max_batch_size, once settled, leaves no room for."""
    for batching in (config.get("dynamic_batching"), config.get("sequence_batching", {}).get("oldest")):
        if batching:
            sizes = batching["preferred_batch_size"]
            batching["preferred_batch_size"] = [size for size in sizes if size <= config["max_batch_size"]]


def add_first_dimension(tensor: Config, size: int = -1) -> None:
    """Writes out the dimension that `dims` leave out where there is batching."""
    tensor["dims"] = [size, *tensor["dims"]]
    if "reshape" in tensor:
        tensor["reshape"] = {"shape": [size, *tensor["reshape"]["shape"]]}


def environment_of(config: Config, model_folder: str) -> str:
    """The path of a Python model's own environment, or nothing."""
    return (parameter(config, "EXECUTION_ENV_PATH") or "").replace("$$TRITON_MODEL_DIRECTORY", model_folder)


def leaves_its_folder(filename: str) -> bool:
    path = PurePosixPath(filename)
    return path.is_absolute() or ".." in path.parts


def is_ensemble(config: Config) -> bool:
    return "ensemble_scheduling" in config


def is_decoupled(config: Config) -> bool:
    """Whether a request gets a stream of answers."""
    return config.get("model_transaction_policy", {}).get("decoupled", False)


def priority_levels(config: Config) -> int:
    return config.get("dynamic_batching", {}).get("priority_levels", 0)


def window_seconds(config: Config) -> float:
    if not config["max_batch_size"]:
        return 0.0
    return config.get("dynamic_batching", {}).get("max_queue_delay_microseconds", 0) / 1e6


def blank_tensor(side: str, name: str) -> Config:
    """An `input` or `output` with only its name written. Clients expect every field, also of an inferred one."""
    tensor = {"name": name, "data_type": "TYPE_INVALID", "dims": []}
    tensor |= {"is_shape_tensor": False, "is_non_linear_format_io": False}
    if side == "output":
        return tensor | {"label_filename": ""}
    return tensor | {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False}


def blank_batching() -> Config:
    """What `dynamic_batching {}` parses to."""
    return {
        "preferred_batch_size": [],
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": False,
        "priority_levels": 0,
        "default_priority_level": 0,
        "priority_queue_policy": {},
    }


def fill_batching_defaults(config: Config) -> None:
    sequences = config.get("sequence_batching")
    if sequences is not None:
        sequences["max_sequence_idle_microseconds"] = sequences["max_sequence_idle_microseconds"] or 1_000_000
    batching = config.get("dynamic_batching", sequences and sequences.get("oldest"))
    if batching is not None and config["max_batch_size"]:
        batching["preferred_batch_size"] = batching.get("preferred_batch_size") or [config["max_batch_size"]]


def metadata(config: Config, versions: Sequence[int]) -> dict[str, Any]:
    """The KServe v2 description of a model."""

    def describe(tensors: list[Config]) -> list[dict[str, Any]]:
        return [
            {"name": t["name"], "datatype": datatype_of(t["data_type"]), "shape": caller_dims(config, t)}
            for t in tensors
        ]

    return {
        "name": config["name"],
        "versions": [str(version) for version in versions],
        "platform": config["platform"] or config["backend"],
        "inputs": describe(config["input"]),
        "outputs": describe(config["output"]),
    }
