"""A model's files, in a folder or from the hub, and a fingerprint of them."""

import codecs
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np

from ....runtime.storage import hub
from ....runtime.storage.hub_format import read_json, safetensors_of
from ....runtime.storage.stores import StoreError
from ....schemas.config.hub import ALLOW_PICKLE
from ....schemas.errors import LoadError
from ....schemas.text import EncodingError, decode_text
from ....schemas.wire.messages import Body

_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
_TOKENIZER = (*_VOCABULARIES, "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
# In the order that transformers prefers: a single file, and a pattern for it, its shards and their index.
_WEIGHTS = {"model.safetensors": "model*.safetensors*", "pytorch_model.bin": "pytorch_model*.bin*"}
_TEXTS = (
    *(name for name in (*_SETTINGS, *_TOKENIZER) if name != "tokenizer.model"),
    *(f"{name}.index.json" for name in _WEIGHTS),
)
_PROVENANCE = ("transformers_version", "_name_or_path", "name_or_path")
_PAGE_WORDS, _CHUNK_BYTES = 512, 1 << 20


class Checkpoint:
    """A model's files: in a folder, given a Path, or on the hub, given a name. Weights are fetched only on demand."""

    def __init__(self, source: Path | str, revision: str | None) -> None:
        self._hub_name = None if Path(source).is_absolute() or isinstance(source, Path) else source
        self.folder = Path(source)
        if self._hub_name:
            self.folder = self._download(revision, *_SETTINGS, *_TOKENIZER)
        if not (self.folder / "config.json").is_file():
            raise LoadError(f"{source} has no config.json")
        if (self.folder / "adapter_config.json").exists():
            raise LoadError(f"{source} has an adapter (adapter_config.json); merge it into the weights first")
        # Reading each one names a file that cannot be decoded, which transformers would not.
        texts = {name: self._text(name) for name in _TEXTS if (self.folder / name).is_file()}
        marked = {name: text for name, text in texts.items() if _has_byte_order_mark(self.folder / name)}
        if marked and not self._hub_name:
            self._use_copies_of(marked)

    def _text(self, name: str) -> str:
        try:
            return decode_text((self.folder / name).read_bytes(), name)
        except EncodingError as error:
            raise LoadError(str(error)) from None

    def _use_copies_of(self, texts: dict[str, str]) -> None:
        """Gives transformers plain UTF-8. It refuses a byte-order mark in JSON, and puts a template's into prompts."""
        self._scratch = tempfile.TemporaryDirectory(prefix="inferfleet-")
        for path in self.folder.iterdir():
            copy = Path(self._scratch.name, path.name)
            if path.name in texts:
                copy.write_bytes(texts[path.name].encode())
            else:
                copy.symlink_to(path.absolute())
        self.folder = Path(self._scratch.name)

    def _download(self, revision: str | None, *patterns: str) -> Path:
        try:
            return hub.snapshot(str(self._hub_name), revision, patterns)
        except (LoadError, StoreError) as error:
            raise LoadError(f"cannot get '{self._hub_name}' from the model hub: {error}") from None

    def read(self, name: str) -> Body:
        """Reads a JSON file. Empty if there is no such file."""
        return read_json(self.folder, name)

    def check_tokenizer(self) -> None:
        """Checks that the tokenizer's files are there, since transformers would otherwise make an empty one."""
        if not any((self.folder / name).is_file() for name in _VOCABULARIES):
            raise LoadError(f"the model has no tokenizer: it needs one of {', '.join(_VOCABULARIES)}")

    def weights(self, allows_pickles: bool) -> list[Path]:
        """Those of a name on the hub are a stranger's, so pickles are not even fetched unless they are allowed."""
        for name, pattern in _WEIGHTS.items():
            if self._hub_name and not (self.folder / name).is_file():
                # A snapshot's folder is named after its commit.
                self._download(self.folder.name, pattern)
            if self._hub_name and not (allows_pickles or safetensors_of(self.folder)):
                raise LoadError(
                    f"'{self._hub_name}' has no model.safetensors. If it has pickled weights (pytorch_model.bin), "
                    f"which can hold code, and you trust their author, set the parameter {ALLOW_PICKLE} to true"
                )
            if (self.folder / name).is_file():
                return [self.folder / name]
            if shards := self.read(f"{name}.index.json").get("weight_map"):
                return [self.folder / shard for shard in sorted(set(shards.values()))]
        raise LoadError(f"the model has no weights: it needs {' or '.join(_WEIGHTS)}, whole or in shards")

    def identity(self, weights: list[Path]) -> str:
        """A fingerprint of the files, which is the same on every device and in every dtype."""
        digest = hashlib.sha256()
        for name in _SETTINGS:
            settings = {key: value for key, value in self.read(name).items() if key not in _PROVENANCE}
            digest.update(json.dumps(settings, sort_keys=True).encode())
        for path in (self.folder / name for name in _TOKENIZER):
            digest.update(path.read_bytes() if path.is_file() else b"")
        for path in weights:
            digest.update(_checksum(path))
        return digest.hexdigest()[:32]


def _has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _checksum(path: Path) -> bytes:
    """Checksums every byte of a file at the speed of memory: only a weighted sum of each page is hashed."""
    digest, chunk = hashlib.sha256(), bytearray(_CHUNK_BYTES)
    pages = np.frombuffer(chunk, "<u8").reshape(-1, _PAGE_WORDS)
    # They are odd, so no change to one word is lost, and they differ, so order counts.
    factors = np.frombuffer(hashlib.shake_128().digest(8 * _PAGE_WORDS), "<u8") | np.uint64(1)
    with path.open("rb") as file:
        while (size := file.readinto(chunk)) == _CHUNK_BYTES:
            digest.update(np.einsum("pw,w->p", pages, factors).tobytes())
    digest.update(chunk[:size])
    return digest.digest()
