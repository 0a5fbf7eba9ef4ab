"""Tree models, configured as for Triton's FIL backend.

XGBoost and LightGBM run their own models, which is exact and several times faster on a batch than Treelite.
Treelite runs its checkpoints, and XGBoost's old binary format, which XGBoost no longer reads.
"""

import codecs
import importlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from ...runtime.logs import log
from ...schemas.config.model_config import Config, default_batch_size, model_dims, parameter
from ...schemas.errors import ConfigError, LoadError, missing_extra, quoted
from ...schemas.wire.arrays import Array
from .base import Context
from .declared import Declared, complete_config
from .joined import Arrays, JoinedBackend
from .settings import choice, switch, whole_number

_INPUT, _OUTPUT, _SHAP = "input__0", "output__0", "treeshap_output"
_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}
# Rows are small and cheap, so the 4 that other backends infer would only be in the way.
_INFERRED_MAX_BATCH_SIZE = 4096


class _Forest(NamedTuple):
    features: int
    # From [rows, features] to [rows, targets, classes]. A regressor and a binary classifier have one class.
    score: Callable[[Array], Array]
    # For each row and score, the share of each feature and then the bias.
    explain: Callable[[Array], Array] | None = None


class FilBackend(JoinedBackend):
    has_independent_rows = True

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        wants_probabilities = switch(config, "predict_proba", False)
        # Where both are written, Triton takes the older name.
        is_classifier = switch(config, "output_class", switch(config, "is_classifier", False))
        self._gives_classes = is_classifier and not wants_probabilities
        self._threshold = _threshold(config) if is_classifier else 0.5
        self._forest, targets, classes = _open(config, context)

        written = {t["name"]: model_dims(config, t) for t in config["output"] if t["dims"]}
        width = targets if self._gives_classes else targets * classes
        self._gives_both_classes = wants_probabilities and width == 1 and written.get(_OUTPUT) == [-1, 2]
        shapes = {_OUTPUT: [2 if self._gives_both_classes else width]}
        if any(tensor["name"] == _SHAP for tensor in config["output"]):
            if not self._forest.explain:
                raise ConfigError("output", f"{_SHAP} needs a LightGBM model, or an XGBoost one as JSON or UBJSON")
            shapes[_SHAP] = [targets * classes, self._forest.features + 1]
        outputs = [Declared(name, "FP32", _dims(shape, written.get(name))) for name, shape in shapes.items()]
        if not (config["input"] or config["output"] or config["max_batch_size"]):
            config["max_batch_size"] = default_batch_size(config, _INFERRED_MAX_BATCH_SIZE)
        complete_config(config, [Declared(_INPUT, "FP32", [-1, self._forest.features])], outputs)

        # Triton drops every dimension of 1, so its clients expect [rows] from `dims: [ 1 ]`.
        reshaped = {tensor["name"] for tensor in config["output"] if "reshape" in tensor}
        self._row_shapes = {
            t.name: [size for size in (t.dims or [])[1:] if size != 1 or t.name in reshaped] for t in outputs
        }

    def run(self, batch: Arrays) -> dict[str, Array]:
        rows = batch.inputs[_INPUT]
        return {
            name: self._compute(name, rows).reshape(len(rows), *self._row_shapes[name]) for name in batch.output_names
        }

    def _compute(self, name: str, rows: Array) -> Array:
        if not len(rows):
            return np.empty(0, np.float32)
        if name == _SHAP and self._forest.explain:
            return np.asarray(self._forest.explain(rows), np.float32)
        scores = np.asarray(self._forest.score(rows), np.float32)
        if self._gives_classes:
            return (scores.argmax(-1) if scores.shape[-1] > 1 else scores > self._threshold).astype(np.float32)
        return np.concatenate([1 - scores, scores], -1) if self._gives_both_classes else scores


def _dims(row_shape: list[int], written: list[int] | None) -> list[int]:
    """The dims of a row, whose values may be written in their own shape, flat, or, if only one, with no dimension."""
    choices = [[-1, *row_shape], [-1, math.prod(row_shape)], *([[-1]] if row_shape == [1] else [])]
    usual = choices[row_shape[0] == 1]
    return next((dims for dims in choices if written and len(dims) == len(written)), usual)


def _threshold(config: Config) -> float:
    if (text := parameter(config, "threshold")) is None:
        return 0.5
    try:
        if math.isfinite(threshold := float(text)):
            return threshold
    except ValueError:
        pass
    raise ConfigError("parameters.threshold", f"must be a number, not {quoted(text)}")


def _open(config: Config, context: Context) -> tuple[_Forest, int, int]:
    """Loads the model, and returns it with its numbers of targets and classes."""
    model_type = choice(config, "model_type", {name: name for name in _FILES}, "")
    # Triton's -1 is every core, which here is 0: the size of OpenMP's pool, and so this instance's present share.
    threads = 0 if parameter(config, "cpu_nthread") == "-1" else whole_number(config, "cpu_nthread")
    usual = _FILES[model_type or "xgboost"]
    if config["default_model_filename"] in _FILES.values() and (context.folder / str(context.version) / usual).exists():
        config["default_model_filename"] = usual
    path = context.model_file(config)
    try:
        data = path.read_bytes()
        forest = _loader_of(path, data, model_type)(data, path, threads)
        _, targets, classes = forest.score(np.zeros((1, forest.features), np.float32)).shape
    except LoadError:
        raise
    except Exception as error:
        # The libraries begin with the time and their own source line, and end with a native stack trace.
        reason = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", str(error)).partition("Stack trace:")[0].strip()
        raise LoadError(f"cannot load {path} as {model_type or 'a tree model'}: {reason[:300]}") from None
    return forest, targets, classes


def _loader_of(path: Path, data: bytes, model_type: str) -> Callable[[bytes, Path, int], _Forest]:
    """Picks a file's loader, by content where it can, since XGBoost now writes UBJSON to xgboost.model."""
    start = data[:1024].removeprefix(codecs.BOM_UTF8).lstrip()
    if not data:
        raise ValueError("the file is empty")
    if re.match(rb"\x80[\x02-\x05]", data) and data.endswith(b"."):
        raise ValueError("it is a pickle, and those are never loaded; write the model with its save_model()")
    # A binary file starts with a float, whose first byte can be a brace.
    library = "xgboost" if re.match(rb'\{(\s*"|[LlIiU][\x00-\x20])', start) else ""
    library = "lightgbm" if re.match(rb"tree\r?\n", start) else library
    if library and model_type and not model_type.startswith(library):
        raise ConfigError("parameters.model_type", f"is {model_type}, but {path} holds a model of {library}")
    if library:
        return _xgboost if library == "xgboost" else _lightgbm
    expected = model_type or next((kind for kind, name in _FILES.items() if name.endswith(path.suffix)), "xgboost")
    if expected not in ("xgboost", "treelite_checkpoint"):
        raise ValueError(f"it does not start as a file of the type {expected} does")
    return _old_xgboost if expected == "xgboost" else _checkpoint


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise missing_extra(name, "fil") from None


def _xgboost(data: bytes, path: Path, threads: int) -> _Forest:
    xgboost = _library("xgboost")
    booster = xgboost.Booster(model_file=bytearray(data.removeprefix(codecs.BOM_UTF8).lstrip()))
    booster.set_param({"nthread": threads, "device": "cpu"})
    learner = json.loads(booster.save_config())["learner"]
    is_multiclass = learner["objective"]["name"].startswith("multi:")
    is_linear = learner["gradient_booster"]["name"] == "gblinear"
    if is_multiclass:
        # multi:softmax has the same trees, but would give only the class.
        booster.set_param("objective", "multi:softprob")
    best = booster.attr("best_iteration") or ""
    if not is_linear and best.isdecimal() and int(best) + 1 < booster.num_boosted_rounds():
        log.warning(
            "every tree is used, as in Triton, while XGBoost's scikit-learn classes stop at the best iteration; "
            f"for their predictions, save booster[:{int(best) + 1}]"
        )

    def predict(rows: Array, **options: bool) -> Array:
        # A DMatrix refuses infinities. The largest floats take the same branches.
        largest = np.finfo(np.float32).max
        matrix = xgboost.DMatrix(rows.clip(-largest, largest), nthread=threads)
        return booster.predict(matrix, validate_features=False, **options)

    def score(rows: Array) -> Array:
        # Only trees can predict without a DMatrix.
        scores = predict(rows) if is_linear else booster.inplace_predict(rows, validate_features=False)
        return scores.reshape((len(rows), 1, -1) if is_multiclass else (len(rows), -1, 1))

    return _Forest(booster.num_features(), score, lambda rows: predict(rows, pred_contribs=True))


def _lightgbm(data: bytes, path: Path, threads: int) -> _Forest:
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").lstrip()
    if "\nend of trees" not in text:
        raise ValueError("the file is cut short: it has no 'end of trees'")
    # Given the trees' sizes in bytes, LightGBM parses them on other threads, where any fault aborts the process.
    sizes = re.search(r"\ntree_sizes=(.*)", text)
    booster = _library("lightgbm").Booster(model_str=text.replace(sizes[0], "", 1) if sizes else text)
    if sizes and booster.num_trees() < (count := len(sizes[1].split())):
        raise ValueError(f"only {booster.num_trees()} of its {count} trees can be read")
    return _Forest(
        booster.num_feature(),
        lambda rows: booster.predict(rows, num_threads=threads).reshape(len(rows), 1, -1),
        lambda rows: booster.predict(rows, num_threads=threads, pred_contrib=True),
    )


def _old_xgboost(data: bytes, path: Path, threads: int) -> _Forest:
    return _treelite(_library("treelite").frontend.load_xgboost_model_legacy_binary(path), threads)


def _checkpoint(data: bytes, path: Path, threads: int) -> _Forest:
    return _treelite(_library("treelite").Model.deserialize_bytes(data), threads)


def _treelite(model: Any, threads: int) -> _Forest:
    predict = _library("treelite").gtil.predict
    pools = ThreadpoolController().select(user_api="openmp")

    def score(rows: Array) -> Array:
        # Its own `nthread` raises if it is more than the pool has.
        with pools.limit(limits=threads or None):
            return predict(model, rows)

    return _Forest(model.num_feature, score)


BACKEND = FilBackend
