"""Reads one model's folder."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from ...runtime.storage.folders import misnamed_versions, version_folders
from ...schemas.config.engine_urls import check_engine_urls
from ...schemas.config.fields import NO_BATCH_STRATEGY
from ...schemas.config.formats import BACKEND_OF, FORMATS, TELLING_FILES, choose_file
from ...schemas.config.model_config import (
    DEFAULT_BATCH_SIZE,
    NO_AUTO_COMPLETE,
    PYTHON_BACKEND,
    Config,
    backend_of,
    fill_batching_defaults,
    is_ensemble,
    may_infer_batching,
    set_parameter,
)
from ...schemas.config.pbtxt import parse_config
from ...schemas.config.rules import check_config, check_devices
from ...schemas.errors import ConfigError, LoadError
from ...schemas.fleet.catalog import ModelSpec
from ...schemas.text import EncodingError, decode_text
from ...schemas.wire.generation import describe_tensors, generates_text
from ...schemas.wire.messages import pack
from ..policy.orphans import checks_plain_producers, settle_seconds
from .checksums import preview_checksums
from .choices import NO_CHOICES, Choices

# A spec travels in one NATS message, of 1 MiB by default.
MAX_LABEL_BYTES = 768 << 10
MAX_CONFIG_BYTES = 192 << 10
_MAX_CONFIG_FILE_BYTES = 2 << 20
_MAX_ERROR_LENGTH = 4000
_DEFAULTS = b"""instance_group {} version_policy { latest { num_versions: 1 } }
optimization { input_pinned_memory {} output_pinned_memory {} }"""
_UNTELLING = {"config.json": "llm", **dict.fromkeys(FORMATS["fil"].files, "fil")}
_TOO_MANY_LABELS = f"the model's labels are over the limit of {MAX_LABEL_BYTES >> 10} KiB"


def read_model(
    folder: Path,
    default_timeout: float,
    config_text: bytes | None = None,
    choices: Choices = NO_CHOICES,
    name: str = "",
) -> ModelSpec:
    """Reads a model's spec, with its error if it cannot be served. `config_text` stands in for config.pbtxt."""
    file = folder / "config.pbtxt" if config_text else choices.config_file(folder)
    spec = ModelSpec(name or folder.name, default_timeout=default_timeout, config_file=str(file))
    with _noting_error(spec):
        config = _checked(spec, _parse(spec, config_text or _config_text(file), len(config_text or b"")), choices)
        # Git drops an empty version folder.
        folders = version_folders(folder) or ({1: folder} if is_ensemble(config) or generates_text(config) else {})
        versions = _choose_versions(config, folder, sorted(folders))
        _choose_backend(config, folders[versions[-1]])
        _refuse_batch_strategy(config, [folder, *(folders[version] for version in versions)])
        _limit_inference(config, spec, choices)
        spec.config, spec.versions, spec.labels = config, versions, _read_labels(config, folder)
    return spec


def preview_model(folder: Path, choices: Choices = NO_CHOICES) -> tuple[ModelSpec, Config]:
    """The model as it would be read once its weights were there, and its configuration as it is written."""
    spec, written = ModelSpec(folder.name, config_file=str(file := choices.config_file(folder))), {}
    with _noting_error(spec):
        written = _parse(spec, _config_text(file))
        config, folders = _checked(spec, written, choices), version_folders(folder)
        is_a_model = folders or os.path.lexists(spec.config_file)
        versions = _choose_versions(config, folder, _expected_versions(config, folders) if is_a_model else [])
        newest = folders.get(versions[-1])
        _choose_backend(config, newest if newest and any(newest.glob("[!.]*")) else None)
        _refuse_batch_strategy(config, [folder, *(folder / str(version) for version in versions)])
        preview_checksums(config, folder, newest)
        _limit_inference(config, spec, choices)
        spec.config, spec.versions, spec.labels = config, versions, _read_labels(config, folder)
    return spec, written


def preview_config(file: Path, choices: Choices = NO_CHOICES) -> tuple[ModelSpec, Config]:
    """As `preview_model`, for a configuration that has no folder."""
    spec, written = ModelSpec(file.parent.name if file.stem == "config" else file.stem, config_file=str(file)), {}
    with _noting_error(spec):
        written = _parse(spec, _read_config_file(file))
        spec.name = written["name"] or spec.name
        config = _checked(spec, written, choices)
        versions = _choose_versions(config, file.parent, _expected_versions(config, {}))
        _choose_backend(config, None)
        _limit_inference(config, spec, choices)
        spec.config, spec.versions = config, versions
    return spec, written


@contextlib.contextmanager
def _noting_error(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except (LoadError, OSError) as error:
        spec.error = (spec.locate(error) if isinstance(error, ConfigError) else str(error))[:_MAX_ERROR_LENGTH]


def _config_text(file: Path) -> bytes:
    if not file.exists() and (misnamed := file.with_name("config.pbtxt.txt")).exists():
        raise LoadError(f"{misnamed} must be named config.pbtxt")
    # A link that leads nowhere is an error, not a model without a configuration.
    return _read_config_file(file) if os.path.lexists(file) else b""


def _read_config_file(file: Path) -> bytes:
    with file.open("rb") as source:
        data = source.read(_MAX_CONFIG_FILE_BYTES + 1)
    if len(data) > _MAX_CONFIG_FILE_BYTES:
        raise LoadError(f"{file} is over {_MAX_CONFIG_FILE_BYTES >> 20} MiB, too large for a configuration")
    return data


def _parse(spec: ModelSpec, text: bytes, kept_bytes: int = 0) -> Config:
    """Parses a configuration. `kept_bytes` is how much of the text will travel in the spec as well."""
    config, lines = parse_config(text, spec.config_file)
    if len(pack([config, lines])) + kept_bytes > MAX_CONFIG_BYTES:
        raise LoadError(f"{spec.config_file}: once parsed, it is over the limit of {MAX_CONFIG_BYTES >> 10} KiB")
    spec.lines = lines
    return config


def _checked(spec: ModelSpec, written: Config, choices: Choices) -> Config:
    """Validates a configuration, and returns a copy with its defaults."""
    config = copy.deepcopy(written)
    if config["name"] not in ("", spec.name):
        raise ConfigError("name", f"is {config['name']!r}, but the model's folder is {spec.name!r}")
    config["parameters"].pop(PYTHON_BACKEND, None)
    if choices.python_backend(config["backend"] or BACKEND_OF.get(config["platform"], ""), config["runtime"]):
        set_parameter(config, PYTHON_BACKEND, "true")
        config["runtime"] = config["runtime"] or "model.py"
    check_config(config)
    _fill_defaults(config, spec.name)
    return config


def _limit_inference(config: Config, spec: ModelSpec, choices: Choices) -> None:
    """Notes in the configuration what the flags, or a written `max_batch_size: 0`, let its backend infer."""
    if is_ensemble(config) or generates_text(config):
        return
    backend, is_listed = backend_of(config), bool(config["input"] and config["output"])
    size = "0" if "max_batch_size" in spec.lines else choices.default_batch_size(backend)
    if not choices.auto_completes(backend):
        if not (is_listed or (backend == "python" and (config["input"] or config["output"]))):
            raise ConfigError("output" if config["input"] else "input", "must be written, since auto-complete is off")
        set_parameter(config, NO_AUTO_COMPLETE, "true")
        size = "0"
    # Only where it can matter, since a parameter changes the digest, and that would end a model's sequences.
    may_be_set_by_model = backend == "python" and not (is_listed and "sequence_batching" in config)
    if size and not config["max_batch_size"] and (not is_listed or backend == "tensorrt" or may_be_set_by_model):
        set_parameter(config, DEFAULT_BATCH_SIZE, size)


def _refuse_batch_strategy(config: Config, folders: list[Path]) -> None:
    """Refuses a custom batching library, which Triton loads by its file's name without being told to."""
    for file in (folder / "batchstrategy.so" for folder in folders):
        if file.exists() and ("dynamic_batching" in config or may_infer_batching(config)):
            raise LoadError(f"{file} is not supported: {NO_BATCH_STRATEGY}")


def _expected_versions(config: Config, folders: dict[int, Path]) -> list[int]:
    """The versions that a model will have once its weights are there. Git drops a folder that would hold only those."""
    return sorted({*folders, *config["version_policy"].get("specific", {}).get("versions", ())}) or [1]


def _read_labels(config: Config, folder: Path) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for index, output in enumerate(config["output"]):
        if output["label_filename"]:
            field, file = f"output[{index}].label_filename", folder / output["label_filename"]
            labels[output["name"]] = _read_label_file(field, file)
            if len(pack(labels)) > MAX_LABEL_BYTES:
                raise ConfigError(field, f"with {file}, {_TOO_MANY_LABELS}")
    return labels


def _read_label_file(field: str, file: Path) -> list[str]:
    try:
        if not file.is_file():
            raise ConfigError(field, f"{file} {'is not a file' if file.exists() else 'does not exist'}")
        # UTF-16 with CRLF takes up to four times the bytes.
        if file.stat().st_size > 4 * MAX_LABEL_BYTES:
            raise ConfigError(field, f"with {file}, {_TOO_MANY_LABELS}")
        text = decode_text(file.read_bytes(), file)
    except OSError as error:
        raise ConfigError(field, f"cannot read {file}: {error.strerror}") from None
    except EncodingError as error:
        raise ConfigError(field, str(error)) from None
    # Not splitlines, which also splits at form feeds and Unicode's separators, and would shift every later class.
    return text.removesuffix("\n").split("\n") if text else []


@functools.cache
def _defaults() -> Config:
    return parse_config(_DEFAULTS, "")[0]


def _fill_defaults(config: Config, name: str) -> None:
    defaults = copy.deepcopy(_defaults())
    config["name"] = name
    config["version_policy"] = config.get("version_policy") or defaults["version_policy"]
    if not is_ensemble(config):
        # Triton always writes it, so models and clients index it.
        config["optimization"] = defaults["optimization"] | config.get("optimization", {})
    config["instance_group"] = config["instance_group"] or [defaults["instance_group"][0] | {"name": name}]
    for index, group in enumerate(config["instance_group"]):
        group["name"] = group["name"] or f"{name}_{index}"
        group["count"] = group["count"] or 1
    fill_batching_defaults(config)


def _choose_versions(config: Config, folder: Path, found: list[int]) -> list[int]:
    if not found:
        misnamed = f"; {names} are not plain numbers" if (names := misnamed_versions(folder)) else ""
        raise LoadError(f"{folder} has no numbered version folder, such as {folder / '1'}{misnamed}")
    policy = config["version_policy"]
    if "all" in policy:
        return found
    if "latest" in policy:
        if policy["latest"]["num_versions"] < 1:
            raise ConfigError("version_policy.latest.num_versions", "must be 1 or more")
        return found[-policy["latest"]["num_versions"] :]
    wanted = sorted(set(policy["specific"]["versions"]))
    # As in Triton, those that are there are served.
    if not (present := [version for version in wanted if version in found]):
        raise ConfigError("version_policy.specific.versions", f"asks for {wanted}, but the folders are {found}")
    return present


def _choose_backend(config: Config, version_folder: Path | None) -> None:
    """Fills in the backend. Without a folder, one that only the model's files can tell stays empty."""
    if is_ensemble(config):
        config["platform"], config["backend"] = "ensemble", ""
        return
    if config["platform"] == "ensemble":
        raise ConfigError("platform", "an ensemble needs ensemble_scheduling")
    if config["platform"] == "tensorflow_graphdef":
        raise ConfigError("platform", "tensorflow_graphdef is not supported; convert the graph to a SavedModel")
    config["backend"] = _backend_of(config, version_folder)
    # Some fields are refused for some backends only.
    check_config(config)
    if generates_text(config):
        describe_tensors(config)
        for check in (check_engine_urls, settle_seconds, checks_plain_producers):
            check(config)
    elif PYTHON_BACKEND not in config["parameters"] and (known := FORMATS.get(config["backend"])):
        filename = choose_file(config, lambda name: bool(version_folder and (version_folder / name).exists()))
        config["default_model_filename"] = filename
        config["platform"] = config["platform"] or known.files.get(filename, next(iter(known.files.values()), ""))
    check_devices(config)


def _backend_of(config: Config, version_folder: Path | None) -> str:
    backend, platform, filename = config["backend"], config["platform"], config["default_model_filename"]
    if backend:
        if BACKEND_OF.get(platform, backend) != backend and PYTHON_BACKEND not in config["parameters"]:
            raise ConfigError("platform", f"{platform!r} does not go with backend {backend!r}")
        return backend
    if platform:
        if platform not in BACKEND_OF:
            raise ConfigError("platform", f"{platform!r} is not a known platform")
        return BACKEND_OF[platform]
    if filename:
        by_suffix = {Path(name).suffix: backend for name, backend in TELLING_FILES.items()}
        if Path(filename).suffix not in by_suffix:
            raise ConfigError("backend", f"is not set, and cannot be told from the name {filename!r}")
        return by_suffix[Path(filename).suffix]
    if version_folder is None:
        return ""
    for name, backend in TELLING_FILES.items():
        if (version_folder / name).exists():
            return backend
    hints = [f'; {name} needs backend: "{to}"' for name, to in _UNTELLING.items() if (version_folder / name).exists()]
    hints += ["; put saved_model.pb in model.savedmodel/"] if (version_folder / "saved_model.pb").exists() else []
    problem = f"has none of {', '.join(TELLING_FILES)}, and no config.pbtxt names a backend"
    raise LoadError(f"{version_folder} {problem}{''.join(hints[:1])}")
