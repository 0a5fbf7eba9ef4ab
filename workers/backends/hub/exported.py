"""Runs an exported embedder or reranker with ONNX Runtime. It needs neither PyTorch nor transformers."""

import concurrent.futures
import importlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ....schemas.config.model_config import Config
from ....schemas.wire.arrays import Array
from ..onnx.session import open_session, session_options
from .engine import Facts, Item, Row
from .texts import Offsets, group_by_length

MODEL, TOKENIZER, MANIFEST = "model.onnx", "tokenizer.json", "export.json"
# The attribute of a tokenizer's encoding that each input is made of.
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
# A core's matrix products are at full speed by this many tokens, so a larger group would only add padding.
_GROUP_TOKENS = 128


class Manifest(msgspec.Struct):
    facts: Facts
    padding_id: int
    truncation_side: str
    # int8 scales a group's values together, so a text's result would depend on its neighbours.
    runs_rows_alone: bool = False


class Exported:
    overlaps = True

    def __init__(self, folder: Path, config: Config, threads: int) -> None:
        self._manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
        self.facts = self._manifest.facts
        self._tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(folder / TOKENIZER))
        self._tokenizer.no_padding()
        # Whole groups side by side use the cores best, and a lone text needs its products split. So the runtime gets
        # half of the threads, and counts the one that calls it among them.
        self._session = open_session(folder / MODEL, session_options(config, (threads + 1) // 2), [])
        self._threads, self._tokenizing = ThreadPoolExecutor(threads // 2 + 1, "group"), threading.Lock()
        self._inputs = [entry.name for entry in self._session.get_inputs()]

    def prepare(self, item: Item, prompt: str, *, truncates: bool) -> Row:
        texts = (prompt + item,) if isinstance(item, str) else (prompt + item[0], item[1])
        tokens = len(encoding := self._encode(*texts))
        is_cut = truncates and tokens > self.facts.limit
        return Row(tokens, self._encode(*texts, truncates=True) if is_cut else encoding)

    def offsets(self, text: str) -> Offsets:
        return self._encode(text, add_special_tokens=False).offsets

    def _encode(self, *texts: str, truncates: bool = False, **options: Any) -> Any:
        # Truncation is a setting of the tokenizer, which two batches share.
        with self._tokenizing:
            if truncates:
                self._tokenizer.enable_truncation(self.facts.limit, direction=self._manifest.truncation_side)
            else:
                self._tokenizer.no_truncation()
            return self._tokenizer.encode(*texts, **options)

    def start(self, rows: list[Row]) -> Callable[[], Array]:
        most_tokens = 0 if self._manifest.runs_rows_alone else _GROUP_TOKENS
        return self.start_groups(rows, group_by_length([len(row.content) for row in rows], most_tokens))

    def start_groups(self, rows: list[Row], groups: list[list[int]]) -> Callable[[], Array]:
        inputs = [self._padded([rows[index] for index in group]) for group in groups]
        running = [self._threads.submit(self._session.run, None, one) for one in inputs]

        def wait() -> Array:
            # For all at once, or this thread would wake for each.
            concurrent.futures.wait(running)
            results = np.empty((len(rows), self.facts.size), np.float32)
            for group, future in zip(groups, running, strict=True):
                results[group] = future.result()[0]
            return results

        return wait

    def _padded(self, rows: list[Row]) -> dict[str, Array]:
        shape = (len(rows), max([len(row.content) for row in rows]))
        inputs = {name: np.full(shape, self._manifest.padding_id * (name == "input_ids")) for name in self._inputs}
        for name, array in inputs.items():
            for line, row in zip(array, rows, strict=True):
                line[: len(row.content)] = getattr(row.content, FIELDS[name])
        return inputs
