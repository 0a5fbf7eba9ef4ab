"""The models that --model names. Each is shown to the scheduler as a repository of one model."""

import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from ...schemas.config.formats import FORMATS
from ...schemas.config.hub import ALLOW_PICKLE, FROM_FOLDER, SOURCE, TRUST_REMOTE_CODE, Kind
from ...schemas.errors import LoadError, quoted
from ...schemas.fleet.listing import FOLDER, File, Listing
from ..process import StartError
from . import hub
from .hub_format import kind_of, refuse_pickles
from .stores import Folder, StoreError

_HUB_NAME = re.compile(r"(?P<name>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\S+))?", re.ASCII)
_WITH_SETTINGS = re.compile(r"(.*?)((?:,\w+=[^,]*)*)")


class NamedModel(ABC):
    def __init__(self, name: str, place: str, settings: dict[str, str]) -> None:
        self.name, self.place, self.settings = name, place, settings

    def folders(self) -> list[str]:
        return [self.name]

    def files(self, model: str) -> Listing:
        if model != self.name:
            return {}
        return {"1/": FOLDER, **{path: _file_of(content) for path, content in self._contents().items()}}

    def read(self, model: str, path: str, file: File) -> Iterator[bytes]:
        if _file_of(content := self._contents()[path]) != file:
            raise StoreError(f"{self.place} changed while it was being read")
        yield content

    @property
    @abstractmethod
    def folder(self) -> str:
        """Where a worker finds its files. Empty if they have to be downloaded."""

    @abstractmethod
    def _contents(self) -> dict[str, bytes]:
        """The files of its repository, by path. Raises StoreError."""


class NamedFunction(NamedModel):
    """A function or class in a Python file. Workers import it where it is, beside its neighbours."""

    def __init__(self, file: Path, name: str) -> None:
        super().__init__(name, str(file), {})
        self.file = file

    @property
    def folder(self) -> str:
        return str(self.file.parent)

    def _contents(self) -> dict[str, bytes]:
        config = f'backend: "function"\ndefault_model_filename: {_quote(self.file.name)}\n'
        try:
            return {"config.pbtxt": config.encode(), f"1/{self.file.name}": self.file.read_bytes()}
        except OSError as error:
            raise StoreError(f"cannot read {self.file}: {error.strerror}", is_refusal=True) from None


class HubFolder(NamedModel):
    """A folder in the hub's format."""

    def __init__(self, path: Path, settings: dict[str, str]) -> None:
        super().__init__(path.name, str(path), settings)
        self._path = path

    @property
    def folder(self) -> str:
        return self.place

    def _contents(self) -> dict[str, bytes]:
        # The listing stands in for the files, so that poll mode sees them change and nothing large is copied.
        listing = Folder(self._path.parent).files(self._path.name)
        shown = sorted(item for item in listing.items() if not item[0].startswith("."))
        try:
            config = _config_of(self._path, FROM_FOLDER, self.settings)
            if self.settings.get(ALLOW_PICKLE) != "true":
                refuse_pickles(self._path)
        except LoadError as error:
            raise StoreError(f"{self.place}: {error}", is_refusal=True) from None
        return {"config.pbtxt": config, "1/listing.json": json.dumps(shown).encode()}


class HubName(NamedModel):
    """A model on the hub. Its configuration names one commit, so that every worker serves the same."""

    def __init__(self, name: str, revision: str | None, settings: dict[str, str]) -> None:
        super().__init__(name, f"{name}@{revision}" if revision else name, settings)
        self._revision, self._config = revision, b""

    @property
    def folder(self) -> str:
        return ""

    def _contents(self) -> dict[str, bytes]:
        try:
            if not self._config:
                snapshot = hub.describe(self.name, self._revision)
                self._config = _config_of(snapshot, f"{self.name}@{snapshot.name}", self.settings)
        except (LoadError, StoreError) as error:
            raise StoreError(f"{self.place}: {error}", is_refusal=isinstance(error, LoadError)) from None
        return {"config.pbtxt": self._config}

    def download(self, commit: str) -> Path:
        """Raises StoreError where trying again may help, and otherwise LoadError."""
        with_code, with_pickles = (self.settings.get(name) == "true" for name in (TRUST_REMOTE_CODE, ALLOW_PICKLE))
        folder = hub.download(self.name, commit, with_code=with_code, with_pickles=with_pickles)
        if not with_pickles:
            refuse_pickles(folder)
        return folder


def _config_of(folder: Path, source: str, settings: dict[str, str]) -> bytes:
    kind = Kind(settings["kind"]) if "kind" in settings else kind_of(folder)
    backend = "llm" if kind is Kind.TEXT_GENERATION else "hub"
    known = {"kind", *(FORMATS[backend].parameters or ())} - {"model", "revision"}
    if unknown := sorted(settings.keys() - known):
        raise LoadError(f"a model of the kind {kind} has no setting {unknown[0]!r}, only {', '.join(sorted(known))}")
    parameters = {name: value for name, value in settings.items() if name in (FORMATS[backend].parameters or ())}
    lines = [
        f"parameters {{ key: {_quote(name)} value {{ string_value: {_quote(value)} }} }}\n"
        for name, value in {SOURCE: source, **parameters}.items()
    ]
    return "".join([f'backend: "{backend}"\n', *lines]).encode()


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _file_of(content: bytes) -> File:
    return File(len(content), f"sha256:{hashlib.sha256(content).hexdigest()}")


def open_named(sources: list[str]) -> list[NamedModel]:
    """Reads the values of --model, without asking the hub. Raises StartError."""
    found: dict[str, tuple[str, NamedModel]] = {}
    for source in sources:
        model = _open(source)
        earlier, first = found.setdefault(model.name, (source, model))
        if (first.place, first.settings) != (model.place, model.settings):
            raise StartError(f"--model: {earlier} and {source} would both be the model '{model.name}'")
    return [model for _, model in found.values()]


def _split(source: str) -> tuple[str, dict[str, str]]:
    """Splits `PLACE,NAME=VALUE,...`."""
    place, written = _WITH_SETTINGS.fullmatch(source).groups()  # pyright: ignore[reportOptionalMemberAccess]
    settings = dict(setting.split("=", 1) for setting in written.split(",")[1:])
    for name, choices in ((TRUST_REMOTE_CODE, ("true", "false")), (ALLOW_PICKLE, ("true", "false")), ("kind", Kind)):
        if settings.get(name) not in (None, *choices):
            raise StartError(f"--model: {name} must be one of {', '.join(choices)}, not {quoted(settings[name])}")
    return place, settings


def _open(source: str) -> NamedModel:
    place, settings = _split(source) if source.isprintable() else ("", {})
    file, _, function = place.rpartition(":")
    if file.endswith(".py") and function.isidentifier() and not settings:
        if not os.path.isfile(path := Path(os.path.expanduser(file)).absolute()):
            raise StartError(f"--model: {path} is not a file")
        return NamedFunction(path, function)
    if place and os.path.isdir(path := Path(os.path.abspath(os.path.expanduser(place)))):
        return HubFolder(path, settings)
    if (named := _HUB_NAME.fullmatch(place)) and not place.endswith(".py"):
        return HubName(named["name"], named["revision"], settings)
    raise StartError(
        f"--model: {quoted(source)} must be FILE.py:NAME, such as app.py:price, a folder that exists, or a name on the "
        "Hugging Face hub, such as openai/whisper-tiny"
    )
