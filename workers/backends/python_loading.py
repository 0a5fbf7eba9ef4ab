"""Imports a model.py, and starts its TritonPythonModel."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from ...schemas.config import Config, fill_batching_defaults, parameter
from ...schemas.config_rules import check_complete
from ...schemas.errors import ConfigError, LoadError, missing_extra
from . import pb_utils
from .base import Context

_EXTRAS = {"onnxruntime": "cpu", "tensorrt": "gpu", "torch": "torch"}


def load_model(config: Config, context: Context) -> Any:
    """Completes `config` in place."""
    if parameter(config, "EXECUTION_ENV_PATH"):
        raise ConfigError("parameters", "EXECUTION_ENV_PATH is not supported; install its packages beside inferfleet")
    try:
        return _start_model(config, context)
    except ModuleNotFoundError as error:
        if error.name in _EXTRAS:
            raise missing_extra(error.name, _EXTRAS[error.name]) from None
        raise


def _start_model(config: Config, context: Context) -> Any:
    model_class = _import_model_class(context.model_file(config), context.folder)
    if hasattr(model_class, "auto_complete_config"):
        draft = pb_utils.ModelConfig(json.dumps(config))
        config.update((model_class.auto_complete_config(draft) or draft).as_dict())
        fill_batching_defaults(config)
    check_complete(config)
    model = model_class()
    if hasattr(model, "initialize"):
        model.initialize(
            {
                "model_config": json.dumps(config),
                "model_instance_kind": context.slot.kind,
                "model_instance_name": context.slot.name,
                "model_instance_device_id": str(context.slot.device),
                "model_repository": str(context.folder),
                "model_version": str(context.version),
                "model_name": config["name"],
            }
        )
    return model


def _import_model_class(path: Path, model_folder: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise LoadError(f"{path} is missing, or is not a Python file")
    sys.modules["triton_python_backend_utils"] = pb_utils
    sys.path[:0] = [str(path.parent), str(model_folder)]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        # It has no frame in the file at fault, so its traceback would not say where.
        if not error.filename:
            raise
        raise LoadError(f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}") from None
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise LoadError(f"{path} needs a class TritonPythonModel with an execute method")
    return module.TritonPythonModel
