"""The models that --model names. Each is shown to the scheduler as a repository of one model."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from ...schemas.errors import quoted
from ...schemas.fleet.listing import FOLDER, File, Listing
from ..process import StartError
from .stores import StoreError


class NamedFunction:
    """A function or class in a Python file. Workers import it where it is, beside its neighbours."""

    def __init__(self, file: Path, name: str) -> None:
        self.file, self.name, self.place = file, name, str(file)

    def folders(self) -> list[str]:
        return [self.name]

    def files(self, model: str) -> Listing:
        listed = {path: _file_of(content) for path, content in self._contents().items()}
        return {"1/": FOLDER, **listed} if model == self.name else {}

    def read(self, model: str, path: str, file: File) -> Iterator[bytes]:
        if _file_of(content := self._contents()[path]) != file:
            raise StoreError(f"{self.file} changed while it was being read")
        yield content

    def _contents(self) -> dict[str, bytes]:
        config = f'backend: "function"\ndefault_model_filename: {json.dumps(self.file.name, ensure_ascii=False)}\n'
        try:
            return {"config.pbtxt": config.encode(), f"1/{self.file.name}": self.file.read_bytes()}
        except OSError as error:
            raise StoreError(f"cannot read {self.file}: {error.strerror}", is_refusal=True) from None


def _file_of(content: bytes) -> File:
    return File(len(content), f"sha256:{hashlib.sha256(content).hexdigest()}")


def open_named(sources: list[str]) -> list[NamedFunction]:
    """Reads the values of --model. Raises StartError."""
    found: dict[str, NamedFunction] = {}
    for source in sources:
        path, _, name = source.rpartition(":")
        if not (path.endswith(".py") and name.isidentifier() and source.isprintable()):
            raise StartError(f"--model: {quoted(source)} must be FILE.py:NAME, such as app.py:price")
        file = Path(path).expanduser().absolute()
        if not file.is_file():
            raise StartError(f"--model: {file} is not a file")
        if (first := found.setdefault(name, NamedFunction(file, name))).file != file:
            raise StartError(f"--model: {first.file} and {file} would both be the model '{name}'")
    return list(found.values())
