"""Imports a model.py, and starts its TritonPythonModel."""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from ....schemas.config.model_config import (
    NO_AUTO_COMPLETE,
    PYTHON_BACKEND,
    Config,
    add_first_dimension,
    blank_batching,
    blank_tensor,
    default_batch_size,
    drop_inference_limits,
    fill_batching_defaults,
    limit_preferred_sizes,
)
from ....schemas.config.rules import check_complete
from ....schemas.errors import ConfigError, LoadError, missing_extra
from .. import pb_utils
from ..base import Context
from ..pb_utils.folder import set_model_dir

_EXTRAS = {"onnxruntime": "cpu", **{name: name for name in ("openvino", "tensorflow", "tensorrt", "torch")}}


def load_model(config: Config, context: Context) -> Any:
    """Completes `config` in place."""
    try:
        return _start_model(config, context)
    except ModuleNotFoundError as error:
        if error.name in _EXTRAS:
            raise missing_extra(error.name, _EXTRAS[error.name]) from None
        raise


def _start_model(config: Config, context: Context) -> Any:
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = pb_utils
    model_class = (_import_backend if PYTHON_BACKEND in config["parameters"] else _import_model)(config, context)
    may_batch, may_complete = default_batch_size(config, 1), NO_AUTO_COMPLETE not in config["parameters"]
    drop_inference_limits(config)
    if may_complete and hasattr(model_class, "auto_complete_config"):
        _take_completion(config, model_class.auto_complete_config(pb_utils.ModelConfig(_shown(config, context))))
    if config["max_batch_size"] and not may_batch:
        _turn_off_batching(config)
    check_complete(config)
    model = model_class()
    if hasattr(model, "initialize"):
        model.initialize(
            {
                "model_config": _shown(config, context),
                "model_instance_kind": context.slot.kind,
                "model_instance_name": context.slot.name,
                "model_instance_device_id": str(context.slot.device),
                "model_repository": str(context.folder),
                "model_version": str(context.version),
                "model_name": config["name"],
            }
        )
    return model


def _shown(config: Config, context: Context) -> str:
    """The configuration as the model is told it."""
    groups = config["instance_group"]
    if context.slot.kind == "CPU" and all(group["kind"] == "KIND_GPU" for group in groups):
        # It runs on the CPU for want of a GPU, and some models choose their device by this.
        groups = [group | {"kind": "KIND_CPU", "gpus": []} for group in groups]
    parameters = {name: value for name, value in config["parameters"].items() if name != PYTHON_BACKEND}
    return json.dumps(config | {"instance_group": groups, "parameters": parameters})


def _take_completion(config: Config, completed: Any) -> None:
    """The fields that Triton takes. A model may have written them straight into `as_dict()`."""
    if not isinstance(completed, pb_utils.ModelConfig):
        raise LoadError(f"auto_complete_config must return the ModelConfig, not {type(completed).__name__}")
    draft = json.loads(json.dumps(completed.as_dict()))
    if type(draft["max_batch_size"]) is not int:
        raise ConfigError("max_batch_size", f"auto_complete_config set it to {draft['max_batch_size']!r}")
    config["max_batch_size"] = draft["max_batch_size"]
    for side in ("input", "output"):
        config[side] = [blank_tensor(side, "") | tensor for tensor in draft[side]]
    if "dynamic_batching" in draft and not config.keys() & {"dynamic_batching", "sequence_batching"}:
        config["dynamic_batching"] = blank_batching() | draft["dynamic_batching"]
    elif "sequence_batching" in draft and "sequence_batching" not in config:
        raise ConfigError("sequence_batching", "must be written in config.pbtxt, not set by auto_complete_config")
    if "model_transaction_policy" in draft:
        config["model_transaction_policy"] = {"decoupled": bool(draft["model_transaction_policy"].get("decoupled"))}
    fill_batching_defaults(config)


def _turn_off_batching(config: Config) -> None:
    """A written `max_batch_size: 0` wins over the model's own. Its tensors keep the shapes that it expects."""
    config["max_batch_size"] = 0
    limit_preferred_sizes(config)
    for tensor in (*config["input"], *config["output"]):
        add_first_dimension(tensor)


def _import_model(config: Config, context: Context) -> Any:
    """Imports a model's own class. As in Triton, 1/model.py is `1.model`, so it can import relatively."""
    path = context.model_file(config)
    set_model_dir(path.parent)
    return _class_in(
        path, f"{path.parent.name}.{path.stem.replace('.', '_')}", [path.parent, path.parent.parent, context.folder]
    )


def _import_backend(config: Config, context: Context) -> Any:
    """Imports the class of a backend that is written in Python. Its `get_model_dir` is the model's version folder."""
    path = Path(context.host.launch.settings.backend_directory, config["backend"], "model.py").absolute()
    if not path.exists():
        raise LoadError(f"{path} does not exist; give this worker the scheduler's --backend-directory")
    set_model_dir(context.folder / str(context.version))
    return _class_in(path, "model", [path.parent])


def _class_in(path: Path, name: str, folders: list[Path]) -> Any:
    model_class = getattr(import_file(path, name, folders), "TritonPythonModel", None)
    if not hasattr(model_class, "execute"):
        raise LoadError(f"{path} needs a class TritonPythonModel with an execute method")
    return model_class


def import_file(path: Path, name: str, folders: list[Path]) -> Any:
    """Imports a file as the module `name`. It can import from `folders`."""
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise LoadError(f"{path} is not a Python file")
    # Last, so that a helper named like an installed module cannot break that module's users.
    sys.path += dict.fromkeys(map(str, folders))
    try:
        if package := name.rpartition(".")[0]:
            importlib.import_module(package)
        # The package's __init__.py may have imported it.
        if (module := sys.modules.get(spec.name)) is None:
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            # Cached bytecode would hide an edit that keeps the size and comes within a second of the last.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:
        # It has no frame in the file at fault, so its traceback would not say where.
        if not error.filename:
            raise
        raise LoadError(f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}") from None
    return module
