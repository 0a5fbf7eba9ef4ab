"""Reads a Triton model repository into the wanted set of models."""

from pathlib import Path

from ..runtime.logs import log
from ..schemas.catalog import ModelSpec
from ..schemas.config_rules import ignored_fields
from ..schemas.ensemble import link_ensembles
from ..schemas.names import MAX_ESCAPED_NAME, escape
from .model_folder import read_model

_NOT_MODELS = ("__pycache__", "__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information")


def read_repository(root: Path, default_timeout: float) -> list[ModelSpec]:
    """A model that cannot be served is returned too, with its error."""
    specs = []
    for folder in sorted(root.iterdir()):
        if folder.name.startswith(".") or folder.name in _NOT_MODELS or not folder.is_dir():
            continue
        if len(escape(folder.name)) > MAX_ESCAPED_NAME or not folder.name.isprintable():
            log.error("a model's name must be printable, and short once escaped", folder=ascii(folder.name))
            continue
        specs.append(read_model(folder, default_timeout))
    specs = link_ensembles(specs)
    for spec in specs:
        log_problems(spec)
    return specs


def log_problems(spec: ModelSpec) -> None:
    if spec.error:
        log.error("model failed to load", model=spec.name, reason=spec.error)
    elif ignored := list(ignored_fields(spec.config)):
        log.warning("these fields have no effect", model=spec.name, fields=ignored)
