"""Exports a whole embedder or reranker to ONNX, pooling and all, and checks that against the original."""

import contextlib
import importlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ....schemas.config.model_config import Config
from ....schemas.wire.arrays import Array
from ..huggingface.libraries import torch
from .engine import Item, Row
from .exported import FIELDS, MANIFEST, MODEL, TOKENIZER, Exported, Manifest
from .original import Original

# Half of what users are promised, since these samples are few.
_TOLERANCE = 1e-4
_SAMPLES = (
    "Yes",
    "  The ferry LEAVES at 7:45,\tunless the tide is low.\n",
    "Où est la gare? 駅はどこですか 🚉",
    "A queue lets a request outlive the worker that was running it, and tells the fleet how much work is waiting. " * 3,
)
# Enough to pass a local attention window, and to be truncated by most models.
_LONG_SAMPLE_TOKENS = 1100


class Mismatch(Exception):
    """The export does not give the original's results."""


def export(original: Original, folder: Path, config: Config, threads: int, *, as_int8: bool) -> None:
    """Writes the export into an empty folder. Raises if the model cannot be exported, or the results differ."""
    model, tokenizer = original.model, original.model.tokenizer
    features = model.preprocess(_items(original, _SAMPLES[:2]))
    names = [name for name in FIELDS if name in features]
    output = "scores" if original.takes_pairs else "sentence_embedding"

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            result = self.model(dict(zip(names, inputs, strict=True)))[output]
            return result.reshape(inputs[0].shape[0], -1)[:, : original.facts.size]

    with torch.no_grad(), _plain_attention(model.transformers_model), warnings.catch_warnings(action="ignore"):
        # Tracing takes a second where torch.export takes ten, and the check finds what a trace gets wrong.
        torch.onnx.export(
            Network().eval(),
            tuple(features[name] for name in names),
            str(folder / MODEL),
            input_names=names,
            dynamic_axes={name: {0: "rows", 1: "length"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER))
    manifest = Manifest(original.facts, tokenizer.pad_token_id, tokenizer.truncation_side, runs_rows_alone=as_int8)
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    _check(original, Exported(folder, config, threads))
    if as_int8:
        _quantize(folder / MODEL)


@contextlib.contextmanager
def _plain_attention(model: Any) -> Iterator[None]:
    """PyTorch's fused attention is exported with checks for NaN, which cost about 5%."""
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(usual)


def _items(original: Original, texts: tuple[str, ...]) -> list[Item]:
    return [(_SAMPLES[1], text) if original.takes_pairs else text for text in texts]


def _check(original: Original, exported: Exported) -> None:
    """Compares tokens and results for each prompt, with the short samples both alone and padded."""
    short, long = _items(original, _SAMPLES), _items(original, ("tide " * _LONG_SAMPLE_TOKENS,))
    for prompt in sorted({"", *original.facts.prompts.values()}):
        items = short if prompt else short + long
        theirs, ours = (
            [engine.prepare(item, prompt, truncates=True) for item in items] for engine in (original, exported)
        )
        if _counts(theirs) != _counts(ours):
            raise Mismatch("its tokenizer gives other tokens")
        wanted, alone = original.start(theirs)(), [[index] for index in range(len(items))]
        for groups in (alone, [list(range(len(short))), *alone[len(short) :]]):
            _require_close(exported.start_groups(ours, groups)(), wanted)


def _counts(rows: list[Row]) -> list[int]:
    return [row.tokens for row in rows]


def _require_close(found: Array, wanted: Array) -> None:
    if not (difference := float(np.abs(found - wanted).max())) <= _TOLERANCE:
        raise Mismatch(f"its results differ from the original's by {difference:.2g}")


def _quantize(file: Path) -> None:
    quantization = importlib.import_module("onnxruntime.quantization")
    # It advises on the root logger.
    logging.disable(logging.WARNING)
    try:
        # Without the reduced range, sums overflow on processors that lack VNNI.
        quantization.quantize_dynamic(file, file, ["MatMul"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(logging.NOTSET)
