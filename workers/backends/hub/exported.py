"""Runs an exported embedder or reranker with ONNX Runtime. It needs neither PyTorch nor transformers."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from ....schemas.config.model_config import Config
from ....schemas.wire.arrays import Array
from ..onnx.session import open_session, session_options
from .engine import Facts, Item, Row, text_before
from .texts import group_by_length

MODEL, TOKENIZER, MANIFEST = "model.onnx", "tokenizer.json", "export.json"
# The attribute of a tokenizer's encoding that each input is made of.
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
# A core's matrix products are at full speed by this many tokens, so a larger group would only add padding.
_GROUP_TOKENS = 192


class Manifest(msgspec.Struct):
    facts: Facts
    padding_id: int
    truncation_side: str
    # int8 scales a group's values together, so a text's result would depend on its neighbours.
    runs_rows_alone: bool = False


class Exported:
    def __init__(self, folder: Path, config: Config, threads: int) -> None:
        self._manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
        self.facts = self._manifest.facts
        self._tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(folder / TOKENIZER))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._session = open_session(folder / MODEL, session_options(config, 1), [])
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self._threads = ThreadPoolExecutor(threads, "group")

    def prepare(self, item: Item, prompt: str) -> Row:
        texts = (prompt + item,) if isinstance(item, str) else (prompt + item[0], item[1])
        if (tokens := len(encoding := self._tokenizer.encode(*texts))) > self.facts.limit:
            self._tokenizer.enable_truncation(self.facts.limit, direction=self._manifest.truncation_side)
            try:
                encoding = self._tokenizer.encode(*texts)
            finally:
                self._tokenizer.no_truncation()
        return Row(tokens, encoding)

    def first_tokens(self, text: str, count: int) -> str:
        return text_before(text, self._tokenizer.encode(text, add_special_tokens=False).offsets, count)

    def run(self, rows: list[Row]) -> Array:
        most_tokens = 0 if self._manifest.runs_rows_alone else _GROUP_TOKENS
        return self.run_in_groups(rows, group_by_length([len(row.content) for row in rows], most_tokens))

    def run_in_groups(self, rows: list[Row], groups: list[list[int]]) -> Array:
        results = np.empty((len(rows), self.facts.size), np.float32)

        def run_group(group: list[int]) -> None:
            results[group] = self._session.run(None, self._padded([rows[index] for index in group]))[0]

        list(self._threads.map(run_group, groups))
        return results

    def _padded(self, rows: list[Row]) -> dict[str, Array]:
        shape = (len(rows), max([len(row.content) for row in rows]))
        inputs = {name: np.full(shape, self._manifest.padding_id * (name == "input_ids")) for name in self._inputs}
        for name, array in inputs.items():
            for line, row in zip(array, rows, strict=True):
                line[: len(row.content)] = getattr(row.content, FIELDS[name])
        return inputs
