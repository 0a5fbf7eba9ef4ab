"""Makes requests from a model's configuration."""

import json
import re
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from ...runtime.process import StartError
from ...schemas.config.model_config import Config, datatype_of, fits
from ...schemas.errors import InferenceError, quoted
from ...schemas.wire.arrays import dtype_of, from_array
from ...schemas.wire.generation import Generation, as_inputs, generates_text
from ...schemas.wire.messages import Request
from ...schemas.wire.sampling import Sampling
from ...schemas.wire.tensor import DATATYPES, Tensor, make_tensor

# Enough that a cache or a lucky input does not decide the result.
_MOST_REQUESTS, _MOST_BYTES = 500, 32 << 20
_LARGEST_TENSOR_ELEMENTS = 1 << 28
_PROSE = (
    "the a of to and in is it that for on with as was at by from this have not are but they one all time people water "
    "day house river city music light world story question morning garden window letter small old new good long open"
)
_WORDS = _PROSE.split()


@dataclass(frozen=True)
class Recipe:
    rows: int = 1
    # The least and the most.
    length: tuple[int, int] = (16, 16)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    max_tokens: int = 32
    seed: int = 0


def parse_shapes(config: Config, given: list[str]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for text in given:
        name, _, sizes = text.rpartition(":")
        if not name or not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", sizes):
            raise StartError(f"--shape: {quoted(text)} is not a name and sizes, such as image:3,224,224")
        shapes[name], dims = list(map(int, sizes.split(","))), input_named(config, name, "--shape")["dims"]
        if not fits(shapes[name], dims):
            raise StartError(f"--shape: {shapes[name]} does not fit {quoted(name)}, whose dims are {dims}")
    return shapes


def parse_values(config: Config, given: list[str]) -> dict[str, str]:
    for text in given:
        if "=" not in text:
            raise StartError(f"--value: {quoted(text)} is not a name and a value, such as count=3")
        input_named(config, text.partition("=")[0], "--value")
    return {name: value for name, _, value in (text.partition("=") for text in given)}


def input_named(config: Config, name: str, source: str) -> Config:
    inputs = {entry["name"]: entry for entry in config["input"]}
    if name not in inputs:
        raise StartError(f"{source}: the model has no input {quoted(name)}; it has {list(inputs)}")
    return inputs[name]


def batch_shape(config: Config, rows: int) -> list[int]:
    most = config["max_batch_size"]
    if rows > max(1, most):
        raise StartError(f"--rows: the model's max_batch_size is {most}")
    return [rows] if most else []


def make_requests(config: Config, recipe: Recipe) -> list[Request]:
    random = np.random.default_rng(recipe.seed)
    requests: list[Request] = []
    size = 0
    while len(requests) < _MOST_REQUESTS and size < _MOST_BYTES:
        length = int(random.integers(*recipe.length, endpoint=True))
        if generates_text(config):
            tensors = _prompt(recipe, length, random)
        else:
            tensors = [_tensor(config, entry, recipe, length, random) for entry in _wanted(config, recipe)]
        requests.append(Request(tensors))
        size += sum(len(tensor.data) for tensor in tensors)
    return requests


def _wanted(config: Config, recipe: Recipe) -> list[Config]:
    named = {*recipe.shapes, *recipe.values}
    return [e for e in config["input"] if not e.get("optional") or e["name"] in named] or config["input"]


def _prompt(recipe: Recipe, length: int, random: np.random.Generator) -> list[Tensor]:
    if recipe.shapes or recipe.values.keys() - {"text_input"}:
        raise StartError("a language model takes only --value text_input=...; for anything else give --input")
    text = recipe.values.get("text_input") or _text(length, random)
    return as_inputs(Generation(text, Sampling(recipe.max_tokens, ignore_eos=True), is_streamed=True))


def _tensor(config: Config, entry: Config, recipe: Recipe, length: int, random: np.random.Generator) -> Tensor:
    name, datatype = entry["name"], datatype_of(entry["data_type"])
    if datatype not in DATATYPES:
        raise StartError(f"the configuration does not give input {quoted(name)} a data_type; is the model loaded?")
    # The length of text is in its words.
    variable = 1 if datatype == "BYTES" else length
    dims = recipe.shapes.get(name) or [variable if dim == -1 else dim for dim in entry["dims"]]
    shape = [*batch_shape(config, recipe.rows), *dims]
    if (count := prod(shape)) > _LARGEST_TENSOR_ELEMENTS:
        raise StartError(f"input {quoted(name)} of shape {shape} is too large; give --shape or a smaller --length")
    if name in recipe.values:
        return Tensor(name, datatype, tuple(shape), _element(name, datatype, recipe.values[name]) * count)
    if datatype == "BYTES":
        return from_array(name, np.array([_text(length, random) for _ in range(count)], object).reshape(shape))
    return from_array(name, _numbers(name.lower(), datatype, count, random).astype(dtype_of(datatype)).reshape(shape))


def _element(name: str, datatype: str, text: str) -> bytes:
    try:
        value = text.encode(errors="surrogateescape") if datatype == "BYTES" else json.loads(text)
        tensor = make_tensor(name, datatype, [1], [value])
    except (ValueError, InferenceError):
        raise StartError(f"--value: {quoted(text)} is not a value of {quoted(name)}, which is {datatype}") from None
    return bytes(tensor.data)


def _numbers(name: str, datatype: str, count: int, random: np.random.Generator) -> Any:
    if "mask" in name:
        return np.ones(count)
    if "FP" in datatype or datatype == "BF16":
        return random.random(count, np.float32)
    if datatype == "BOOL":
        return np.zeros(count)
    if "type" in name or "segment" in name:
        return np.zeros(count)
    if datatype == "UINT8":
        return random.integers(0, 256, count)
    if re.search(r"ids$|tokens$", name):
        # In any vocabulary, and never the 0 that pads.
        return random.integers(1, 100, count)
    # Valid as an index, a count and a length alike.
    return np.ones(count)


def _text(words: int, random: np.random.Generator) -> str:
    return " ".join([_WORDS[index] for index in random.integers(0, len(_WORDS), words)])
