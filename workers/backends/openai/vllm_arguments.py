"""A Triton vLLM model's `model.json` and devices, as the arguments and variables of `vllm serve`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....schemas.config.model_config import Config, parameter
from ....schemas.errors import ConfigError, LoadError, quoted
from ....schemas.text import decode_text
from ...placement import Slot

# Triton's own. Request logs are off in today's vLLM, which refuses the old flag. Without its statistics it has no load.
_NOT_PASSED = ("model", "resolve_model_relative_to_config_file", "disable_log_requests", "disable_log_stats")
# It goes in a variable, since a process list shows flags.
_HUB_TOKEN = "hf_token"
# Each would open another way in.
_OURS = ("host", "port", "uds", "api_key", "grpc", "grpc_port")


def read_arguments(path: Path) -> dict[str, Any]:
    try:
        given = json.loads(decode_text(path.read_bytes(), path.name))
    except FileNotFoundError:
        raise LoadError(f"{path} does not exist; a vllm model needs it, or the parameter base_url") from None
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from None
    if type(given) is not dict or type(given.get("model")) is not str or given["model"][:1] in ("", "-"):
        raise LoadError(f"{path} must be a JSON object of vLLM's engine arguments, with a 'model'")
    arguments = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    for name in arguments:
        if name in _OURS or not re.fullmatch(r"[a-z]\w*", name):
            raise LoadError(f"{path} cannot set {quoted(name)}, which is not an engine argument")
    return arguments


def served_name(arguments: dict[str, Any]) -> str:
    names = arguments.get("served_model_name") or arguments["model"]
    return str(names[0] if type(names) is list else names)


def as_flags(arguments: dict[str, Any]) -> list[str]:
    flags: list[str] = []
    for name, value in arguments.items():
        if name in _NOT_PASSED or value == [] or (name == _HUB_TOKEN and _hub_token(arguments)):
            continue
        flag = name.replace("_", "-")
        # Triton's own samples have written switches as strings.
        value = {"true": True, "false": False}.get(value.lower(), value) if type(value) is str else value
        if type(value) is bool:
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            values = value if type(value) is list else [value]
            flags += [f"--{flag}", *(one if type(one) is str else json.dumps(one) for one in values)]
    return flags


def _hub_token(arguments: dict[str, Any]) -> str:
    """The hub token among the arguments. It can also be a switch, which asks for that of the hub's own login."""
    token = arguments.get(_HUB_TOKEN)
    return token if type(token) is str and token.lower() not in ("true", "false") else ""


def secret_variables(arguments: dict[str, Any]) -> dict[str, str]:
    return {"HF_TOKEN": token} if (token := _hub_token(arguments)) else {}


def device_variables(
    config: Config, slot: Slot, arguments: dict[str, Any], environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables that choose vLLM's devices. KIND_MODEL gives it all the worker's GPUs, or GPU_DEVICE_IDS."""
    if slot.kind == "GPU":
        if any(str(arguments.get(f"{kind}_parallel_size", 1)) != "1" for kind in ("tensor", "pipeline", "data")):
            raise ConfigError("instance_group", "a model that spans several GPUs needs KIND_MODEL")
        devices = [slot.device]
    elif slot.kind == "MODEL" and (written := parameter(config, "GPU_DEVICE_IDS")):
        if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", written):
            raise ConfigError("parameters.GPU_DEVICE_IDS", f"must be numbers such as 0,1, not {quoted(written)}")
        devices = [int(number) for number in written.split(",")]
    else:
        return {}
    # Our numbers count within the worker's own list.
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}
    names = visible.replace(",", " ").split()
    if max(devices) >= len(names):
        raise LoadError(f"it asks for GPU {max(devices)}, and the worker's CUDA_VISIBLE_DEVICES has {len(names)}")
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[device] for device in devices)}
