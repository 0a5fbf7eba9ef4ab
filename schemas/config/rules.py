"""What makes a parsed configuration wrong."""

import re
from collections.abc import Iterator

from ..errors import ConfigError, quoted
from ..wire.tensor import DATATYPES
from .ensemble import check_ensemble
from .fields import Treatment, classify
from .formats import Devices, devices_of
from .model_config import (
    ANY_ROWS,
    DEFAULT_BATCH_SIZE,
    HANG_LIMIT,
    LOAD_LIMIT,
    PINNED,
    SWITCH,
    Config,
    datatype_of,
    is_decoupled,
    is_ensemble,
    leaves_its_folder,
    parameter,
    runs_python,
)
from .padding import check_padding
from .ragged import check_ragged
from .sequence_rules import check_sequence_batching

# Each level is a NATS consumer for each version.
MAX_PRIORITY_LEVELS = 32


def check_config(config: Config) -> None:
    if config["max_batch_size"] < 0:
        raise ConfigError("max_batch_size", "must be 0 or more")
    for field, treatment, why in classify(config):
        if treatment is Treatment.UNSUPPORTED:
            raise ConfigError(field, f"is not supported: {why}")
    if config.get("response_cache", {}).get("enable"):
        _check_cache(config)
    _check_inside_folder("default_model_filename", config["default_model_filename"])
    for limit in (HANG_LIMIT, LOAD_LIMIT):
        if (text := parameter(config, limit)) is not None and not (text.isdecimal() and 0 < len(text.lstrip("0")) < 16):
            raise ConfigError("parameters", f"{limit} must be a whole number above 0, not {text!r}")
    if not re.fullmatch("[0-9]{1,9}", parameter(config, DEFAULT_BATCH_SIZE) or "0"):
        raise ConfigError(f"parameters.{DEFAULT_BATCH_SIZE}", "must be a whole number")
    for switch in (ANY_ROWS, PINNED):
        if (text := parameter(config, switch)) is not None and text.lower() not in SWITCH:
            raise ConfigError(f"parameters.{switch}", f"must be one of {', '.join(SWITCH)}, not {quoted(text)}")
    for side in ("input", "output"):
        _check_tensors(config, side)
    check_ragged(config)
    check_padding(config)
    if is_ensemble(config):
        check_ensemble(config)
    if "dynamic_batching" in config:
        _check_batching(config)
    if "sequence_batching" in config:
        _check_sequences(config)
    for index, group in enumerate(config["instance_group"]):
        _check_group(f"instance_group[{index}]", group)
    for index, sample in enumerate(config["model_warmup"]):
        _check_warmup(f"model_warmup[{index}]", sample)


def check_devices(config: Config) -> None:
    """Checks the devices that a model asks for, once its backend and file are chosen."""
    for index, group in enumerate(config["instance_group"]):
        if devices_of(config) is Devices.GPU and group["kind"] not in ("KIND_GPU", "KIND_AUTO"):
            problem = f"cannot be {group['kind']}: {config['default_model_filename']} runs only on a GPU"
            raise ConfigError(f"instance_group[{index}].kind", problem)


def ignored_fields(config: Config) -> Iterator[str]:
    return (finding.field for finding in classify(config) if finding.treatment is Treatment.IGNORED)


def _check_cache(config: Config) -> None:
    if "sequence_batching" in config:
        raise ConfigError("response_cache.enable", "cannot be set for a model with sequence_batching")
    if is_decoupled(config):
        raise ConfigError("response_cache.enable", "cannot be set for a decoupled model")


def _check_inside_folder(field: str, filename: str) -> None:
    if leaves_its_folder(filename):
        raise ConfigError(field, f"{filename!r} must stay inside the model's folder")


def _check_tensors(config: Config, side: str) -> None:
    names: set[str] = set()
    for index, tensor in enumerate(config[side]):
        path = f"{side}[{index}]"
        if not tensor["name"]:
            raise ConfigError(f"{path}.name", "is missing")
        if tensor["name"] in names:
            raise ConfigError(f"{path}.name", f"{tensor['name']!r} is used twice")
        names.add(tensor["name"])
        _check_inside_folder(f"{path}.label_filename", tensor.get("label_filename", ""))
        if datatype_of(str(tensor["data_type"])) not in (*DATATYPES, "INVALID"):
            raise ConfigError(f"{path}.data_type", f"{tensor['data_type']} is not a data type")
        for field, dims in (("dims", tensor["dims"]), ("reshape.shape", tensor.get("reshape", {}).get("shape", ()))):
            if any(type(dim) is not int or dim < -1 for dim in dims):
                raise ConfigError(f"{path}.{field}", "each size must be -1 (variable), or 0 or more")
        if "reshape" in tensor and _fixed_runs(tensor["dims"]) != _fixed_runs(tensor["reshape"]["shape"]):
            raise ConfigError(
                f"{path}.reshape", f"{tensor['reshape']['shape']} does not hold the same elements as {tensor['dims']}"
            )


def _fixed_runs(dims: list[int]) -> list[int]:
    """The element count between variable sizes: [2, 3, -1, 4] gives [6, 4]."""
    runs = [1]
    for dim in dims:
        if dim == -1:
            runs.append(1)
        else:
            runs[-1] *= dim
    return runs


def check_complete(config: Config) -> None:
    """Checks that the configuration has everything that the backend could not infer."""
    for side, other in (("input", "output"), ("output", "input")):
        if not (config[side] or (config[other] and runs_python(config))):
            raise ConfigError(side, f"the model has no {side}, and none can be inferred")
        for index, tensor in enumerate(config[side]):
            if tensor["data_type"] == "TYPE_INVALID":
                raise ConfigError(f"{side}[{index}].data_type", "is missing")
    check_config(config)


def _check_preferred_sizes(config: Config, path: str, batching: Config) -> None:
    limit = config["max_batch_size"]
    # A backend may still infer max_batch_size where the tensors are left out.
    limit_is_known = limit or (config["input"] and config["output"])
    for size in batching.get("preferred_batch_size", ()):
        if size < 1 or (limit_is_known and size > limit):
            raise ConfigError(f"{path}.preferred_batch_size", f"{size} must be between 1 and max_batch_size ({limit})")


def _check_sequences(config: Config) -> None:
    check_sequence_batching(config)
    batching = config["sequence_batching"]
    _check_preferred_sizes(config, "sequence_batching.oldest", batching.get("oldest", {}))
    for index, state in enumerate(batching["state"]):
        for initial in state["initial_state"]:
            _check_inside_folder(f"sequence_batching.state[{index}].initial_state[0]", initial.get("data_file", ""))


def _check_batching(config: Config) -> None:
    batching = config["dynamic_batching"]
    _check_preferred_sizes(config, "dynamic_batching", batching)
    levels = batching.get("priority_levels", 0)
    if levels > MAX_PRIORITY_LEVELS:
        raise ConfigError("dynamic_batching.priority_levels", f"at most {MAX_PRIORITY_LEVELS} are supported")
    if levels and not 1 <= batching["default_priority_level"] <= levels:
        raise ConfigError("dynamic_batching.default_priority_level", f"must be between 1 and {levels}")
    for level in batching.get("priority_queue_policy", ()):
        if not 1 <= int(level) <= levels:
            raise ConfigError("dynamic_batching.priority_queue_policy", f"there is no priority level {level}")


def _check_group(path: str, group: Config) -> None:
    if group["count"] < 0:
        raise ConfigError(f"{path}.count", "must be 1 or more")
    if group["gpus"] and group["kind"] in ("KIND_CPU", "KIND_MODEL"):
        raise ConfigError(f"{path}.gpus", f"cannot be set for {group['kind']}")
    if any(device < 0 for device in group["gpus"]):
        raise ConfigError(f"{path}.gpus", "devices are numbered from 0")


def _check_warmup(path: str, sample: Config) -> None:
    for name, source in sample["inputs"].items():
        if datatype_of(str(source["data_type"])) not in DATATYPES:
            raise ConfigError(f"{path}.inputs", f"{name!r} needs a data_type")
        if any(dim < 0 for dim in source["dims"]):
            raise ConfigError(f"{path}.inputs", f"{name!r} needs fixed dims, not {source['dims']}")
        if not source.keys() & {"zero_data", "random_data", "input_data_file"}:
            raise ConfigError(f"{path}.inputs", f"{name!r} needs zero_data, random_data or input_data_file")
        _check_inside_folder(f"{path}.inputs", source.get("input_data_file", ""))
