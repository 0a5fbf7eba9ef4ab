"""`inferfleet check`: what would become of each model, told without brokers. Weights may be missing."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.process import StartError
from ..runtime.storage.folders import misnamed_versions, version_folders
from ..scheduler.policy.rate_limit import Claim, RateLimit, needs_of
from ..scheduler.repository.choices import NO_CHOICES, Choices
from ..scheduler.repository.model_folder import preview_config, preview_model
from ..scheduler.repository.reading import NOT_MODELS, is_model_name
from ..schemas.config.ensemble import link_ensembles
from ..schemas.config.fields import Treatment, classify, zeros_taken_as_unset
from ..schemas.config.formats import TELLING_FILES, choose_file
from ..schemas.config.model_config import (
    PYTHON_BACKEND,
    Config,
    environment_of,
    is_ensemble,
    parameter,
    runs_python,
    set_parameter,
)
from ..schemas.errors import ConfigError
from ..schemas.fleet.catalog import ModelSpec, from_fields
from ..schemas.wire.generation import generates_text
from ..schemas.wire.names import MAX_ESCAPED_NAME
from ..workers.backends import why_unsupported
from ..workers.backends.base import similar_files
from ..workers.resources import read_limits
from .check_load import try_load


@dataclass
class Remark:
    field: str
    line: int | None
    why: str


@dataclass
class Report:
    name: str
    path: str
    # "ensemble" for an ensemble, and empty where it is not known.
    backend: str = ""
    passes: bool = True
    error: str | None = None
    # Whether requests are joined, and why.
    batching: str = ""
    honoured: list[str] = field(default_factory=list)
    ignored: list[Remark] = field(default_factory=list)
    unsupported: list[Remark] = field(default_factory=list)
    # What could not be checked.
    notes: list[str] = field(default_factory=list)


@dataclass
class _Model:
    path: Path
    spec: ModelSpec
    # As its file has it, without defaults. Empty if it does not parse.
    written: Config
    notes: list[str] = field(default_factory=list)
    batching: str = ""


def run(options: argparse.Namespace) -> int:
    """Checks the models, prints what it found, and returns the exit status."""
    try:
        choices = from_fields(Choices, vars(options))
        for warning in choices.check():
            print(f"inferfleet check: warning: {warning}", file=sys.stderr)
        paths = [Path(os.path.abspath(os.path.expanduser(path))) for path in map(_local, options.paths)]
        reports = check(paths, choices, _rate_limit(options), loads=not options.no_load)
    except (StartError, OSError) as error:
        print(f"inferfleet check: {error}", file=sys.stderr)
        return 2
    if options.json:
        print(json.dumps({"format": 1, "models": [dataclasses.asdict(report) for report in reports]}, indent=2))
    else:
        lines = [line for report in reports for line in _describe(report)]
        lines.append(f"{sum(report.passes for report in reports)} of {len(reports)} pass")
        # Names and keys are a stranger's text, and must not steer the terminal.
        print("\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines))
    return 0 if all(report.passes for report in reports) else 1


def _rate_limit(options: argparse.Namespace) -> RateLimit | None:
    limits = read_limits(options.rate_limit_resource)
    return None if options.rate_limit == "off" else RateLimit(limits)


def _local(path: str) -> str:
    if "://" in path:
        raise StartError("it reads local files; copy a repository out of object storage first")
    return path


def check(
    paths: list[Path], choices: Choices = NO_CHOICES, limit: RateLimit | None = None, *, loads: bool = True
) -> list[Report]:
    def tried(model: _Model) -> _Model:
        if limit:
            _claim_resources(model.spec, limit)
        if not model.spec.error:
            folder = model.path if loads and model.path.is_dir() else None
            model.batching, model.spec.error, note = try_load(model.spec, folder, choices.backend_directory)
            model.notes += [note] if note else []
        return model

    groups = [list(map(tried, _read(path, choices))) for path in paths]
    in_folders = {model.spec.name: model.spec for group in groups for model in group if model.path.is_dir()}
    for group in groups:
        if folders := [model for model in group if model.path.is_dir()]:
            _link(folders, in_folders, lambda folder: tried(_read_folder(folder, choices)).spec)
    return [_report(model, choices) for group in groups for model in group]


def _claim_resources(spec: ModelSpec, limit: RateLimit) -> None:
    """Gives a model the error that the rate limiter would, on one worker with the models before it."""
    if spec.error or is_ensemble(spec.config) or generates_text(spec.config):
        return
    groups = spec.config["instance_group"]
    needs = [needs_of(group.get("rate_limiter", {}), device) for group in groups for device in group["gpus"] or [0]]
    spec.error = limit.refusal(spec.name, needs)
    for counts in () if spec.error else needs:
        limit.add(Claim(spec.name, counts))


def _read(path: Path, choices: Choices) -> list[_Model]:
    if not path.exists():
        raise StartError(f"{path} does not exist")
    if not path.is_dir():
        return [_read_file(path, choices)]
    if _is_model_folder(path):
        return [_read_folder(path, choices)]
    folders = [f for f in sorted(path.iterdir()) if f.is_dir() and f.name[0] != "." and f.name not in NOT_MODELS]
    models = [
        model for folder in folders for model in _read_loose_files(folder, choices) or [_read_folder(folder, choices)]
    ]
    if not (models := models or _read_loose_files(path, choices)):
        raise StartError(f"{path} holds no model")
    return models


def _read_loose_files(folder: Path, choices: Choices) -> list[_Model]:
    """Reads the configuration files in a folder that is no model's."""
    files = [] if _is_model_folder(folder) else sorted(folder.glob("[!.]*.pbtxt"))
    return [_read_file(file, choices) for file in files]


def _is_model_folder(path: Path) -> bool:
    """Whether a path is a model's folder. A numbered one is a version, unless it is a model named by a number."""

    def has_model(folder: Path) -> bool:
        return any(os.path.lexists(folder / name) for name in ("config.pbtxt", "config.pbtxt.txt"))

    numbered = version_folders(path).values()
    return has_model(path) or any(not has_model(folder) and not version_folders(folder) for folder in numbered)


def _read_file(path: Path, choices: Choices) -> _Model:
    model = _Model(path, *preview_config(path, choices))
    _require_backend(model)
    if is_ensemble(model.written):
        model.notes.append("its steps were not checked against their models; for that, check the repository")
    if any(output["label_filename"] for output in model.written.get("output", ())):
        model.notes.append("its label files were not read; for that, check the model's folder")
    return model


def _read_folder(folder: Path, choices: Choices) -> _Model:
    model = _Model(folder, *preview_model(folder, choices))
    spec = model.spec
    if (config_file := choices.config_file(folder)).parent != folder:
        model.notes.append(f"its configuration is {config_file}")
    if not is_model_name(folder.name):
        spec.error = f"a model's name must be printable, and at most {MAX_ESCAPED_NAME} characters once escaped"
    _require_backend(model)
    if misnamed := misnamed_versions(folder):
        model.notes.append(f"the folders {misnamed} are passed over: a version's name is a plain number, such as 1")
    if spec.error or is_ensemble(spec.config) or not spec.config["backend"]:
        return model
    if generates_text(spec.config) and (parameter(spec.config, "model") or parameter(spec.config, "base_url")):
        return model
    environment = environment_of(spec.config, str(folder))
    if environment and not os.path.exists(environment):
        model.notes.append(f"its environment {environment} is not there yet, and serving needs it")
    for files in (folder / str(version) for version in spec.versions):
        file = files / choose_file(spec.config, lambda name, files=files: os.path.exists(files / name))
        if os.path.exists(file):
            continue
        if spec.config["backend"] == "python":
            spec.error = f"{file} is missing"
        elif others := similar_files(file):
            spec.error = f"{file} does not exist; default_model_filename can name one of {others}"
        else:
            model.notes.append(f"{file} is not there yet, and serving needs it")
    return model


def _require_backend(model: _Model) -> None:
    spec = model.spec
    if spec.error or is_ensemble(spec.config):
        return
    if not spec.config["backend"]:
        model.notes.append(f"it names no backend, so its file must be one of {', '.join(TELLING_FILES)}")
    elif remark := _backend_remark(model):
        spec.error = spec.locate(ConfigError(remark.field, remark.why))


def _backend_remark(model: _Model) -> Remark | None:
    backend = model.spec.config.get("backend") or model.written.get("backend")
    is_python = runs_python(model.spec.config)
    if not backend or is_python or is_ensemble(model.written) or not (why := why_unsupported(backend)):
        return None
    name = next((name for name in ("backend", "platform", "default_model_filename") if model.written[name]), "backend")
    return Remark(name, model.spec.lines.get(name), why)


def _link(group: list[_Model], elsewhere: dict[str, ModelSpec], read: Callable[[Path], ModelSpec]) -> None:
    """Checks ensembles against their steps, which are looked for beside them first and then under the other paths."""
    specs, repository = {model.spec.name: model.spec for model in group}, group[0].path.parent
    waiting = list(specs.values())
    while waiting:
        for name, _ in waiting.pop().steps:
            if name not in specs and (spec := _beside(repository, name, read) or elsewhere.get(name)):
                specs[name] = spec
                waiting.append(spec)
    linked = {spec.name: spec for spec in link_ensembles(list(specs.values()))}
    for model in group:
        model.spec = linked[model.spec.name]


def _beside(repository: Path, name: str, read: Callable[[Path], ModelSpec]) -> ModelSpec | None:
    with contextlib.suppress(OSError):
        if name in os.listdir(repository) and (repository / name).is_dir():
            return read(repository / name)
    return None


def _report(model: _Model, choices: Choices) -> Report:
    spec, written = model.spec, model.written
    report = Report(spec.name, str(model.path), passes=not spec.error, error=spec.error or None, notes=model.notes)
    if not written:
        return report
    backend = spec.config.get("backend") or written["backend"]
    report.backend = "ensemble" if is_ensemble(written) else backend
    if refused := _backend_remark(model):
        report.unsupported.append(refused)
    shown = written | {"backend": backend, "parameters": dict(written["parameters"])}
    if PYTHON_BACKEND in spec.config.get("parameters", ()):
        set_parameter(shown, PYTHON_BACKEND, "true")
        model.notes.append(f"its backend is {Path(choices.backend_directory, backend, 'model.py')}")
    for name, treatment, why in classify(shown):
        if name == f"parameters.{PYTHON_BACKEND}":
            continue
        if treatment is not Treatment.HONOURED:
            remarks = report.ignored if treatment is Treatment.IGNORED else report.unsupported
            remarks.append(Remark(name, spec.lines.get(name), why))
        elif not (refused and name in ("backend", "platform")) and (name != "backend" or written["backend"]):
            report.honoured.append(name)
    report.ignored += [Remark(name, spec.lines[name], why) for name, why in zeros_taken_as_unset(written, spec.lines)]
    report.batching = model.batching if report.passes else ""
    return report


def _describe(report: Report) -> list[str]:
    verdict = "passes" if report.passes else "CANNOT be served"
    is_said_below = any(remark.why in (report.error or "") for remark in report.unsupported)
    rows = [("error", report.error)] if report.error and not is_said_below else []
    for label, remarks in (("unsupported", report.unsupported), ("ignored", report.ignored)):
        rows += [(label, f"{r.field}{f' (line {r.line})' if r.line else ''}: {r.why}") for r in remarks]
    if report.honoured:
        tops = (name if name.startswith("parameters.") else re.split(r"[.\[]", name)[0] for name in report.honoured)
        rows.append(("honoured", ", ".join(dict.fromkeys(tops))))
    rows += [("batching", report.batching)] if report.batching else []
    rows += [("note", note) for note in report.notes]
    heading = f"{report.name}{f' ({report.backend})' if report.backend else ''} {verdict}: {report.path}"
    return [heading, *(f"  {label:12} {text}" for label, text in rows), ""]
