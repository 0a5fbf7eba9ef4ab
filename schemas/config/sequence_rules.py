"""What makes a `sequence_batching` configuration wrong."""

from ..errors import ConfigError
from ..wire.tensor import DATATYPES
from .model_config import Config, datatype_of, fits, is_decoupled, parameter
from .sequences import COUNTS, ID_LIMITS, SAVE_STATE

_FLAG_FIELDS = ("int32_false_true", "fp32_false_true", "bool_false_true")


def check_sequence_batching(config: Config) -> None:
    batching = config["sequence_batching"]
    if batching["state"] and (batching["iterative_sequence"] or is_decoupled(config)):
        raise ConfigError("sequence_batching.state", "is not supported in an iterative or decoupled model")
    if batching.get("oldest", {}).get("max_candidate_sequences", 0) < 0:
        raise ConfigError("sequence_batching.oldest.max_candidate_sequences", "must be 0 or more")
    if not 0 <= batching.get("direct", {}).get("minimum_slot_utilization", 0) <= 1:
        raise ConfigError("sequence_batching.direct.minimum_slot_utilization", "must be between 0 and 1")
    names, kinds, outputs = {tensor["name"] for tensor in config["input"]}, set[str](), set[str]()
    for index, entry in enumerate(batching["control_input"]):
        path = f"sequence_batching.control_input[{index}]"
        _claim(names, f"{path}.name", entry["name"])
        if len(entry["control"]) != 1:
            raise ConfigError(f"{path}.control", "must have exactly one entry")
        _claim(kinds, f"{path}.control[0].kind", entry["control"][0]["kind"])
        _check_control(f"{path}.control[0]", entry["control"][0])
    for index, state in enumerate(batching["state"]):
        path = f"sequence_batching.state[{index}]"
        _claim(names, f"{path}.input_name", state["input_name"])
        _claim(outputs, f"{path}.output_name", state["output_name"])
        _check_state(path, state)
    _check_parameters(config)


def _claim(taken: set[str], field: str, name: str) -> None:
    if not name or name in taken:
        raise ConfigError(field, f"{name!r} is used twice" if name else "is missing")
    taken.add(name)


def _check_control(path: str, control: Config) -> None:
    given = [control[field] for field in _FLAG_FIELDS if control[field]]
    if control["kind"] == "CONTROL_SEQUENCE_CORRID":
        if given or datatype_of(control["data_type"]) not in ID_LIMITS:
            raise ConfigError(path, "CORRID takes only a data_type: TYPE_STRING, or an integer of 32 or 64 bits")
    elif [len(values) for values in given] != [2]:
        raise ConfigError(path, f"needs two values in one of {', '.join(_FLAG_FIELDS)}")


def _check_state(path: str, state: Config) -> None:
    if datatype_of(state["data_type"]) not in DATATYPES:
        raise ConfigError(f"{path}.data_type", "is missing")
    if any(dim < -1 for dim in state["dims"]):
        raise ConfigError(f"{path}.dims", "each size must be -1 (variable), or 0 or more")
    if len(state["initial_state"]) > 1:
        raise ConfigError(f"{path}.initial_state", "must have at most one entry")
    for initial in state["initial_state"]:
        path = f"{path}.initial_state[0]"
        if initial["data_type"] != state["data_type"]:
            raise ConfigError(f"{path}.data_type", f"must be the state's, {state['data_type']}")
        if any(dim < 0 for dim in initial["dims"]) or not fits(initial["dims"], state["dims"]):
            raise ConfigError(f"{path}.dims", f"must be fixed sizes that fit the state's, {state['dims']}")
        if not (initial.get("zero_data") or initial.get("data_file")):
            raise ConfigError(path, "needs zero_data or data_file")


def _check_parameters(config: Config) -> None:
    for name in COUNTS:
        if (text := parameter(config, name)) is not None and not (text.isdecimal() and len(text) < 16):
            raise ConfigError("parameters", f"{name} must be a whole number of at most 15 digits, not {text!r}")
    if (text := parameter(config, SAVE_STATE)) is not None and text.lower() not in ("true", "false"):
        raise ConfigError("parameters", f"{SAVE_STATE} must be true or false, not {text!r}")
