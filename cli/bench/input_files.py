"""Reads requests from a file: KServe's as JSON or JSON lines, or perf_analyzer's `--input-data`."""

import base64
from pathlib import Path
from typing import Any

from ...runtime.process import StartError
from ...schemas.config.model_config import Config, datatype_of
from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.text import EncodingError, decode_text
from ...schemas.wire.messages import Request, load_json
from ...schemas.wire.requests import parse_request
from ...schemas.wire.tensor import Tensor, join_strings, make_tensor
from .inputs import Recipe, batch_shape, input_named


def read_requests(file: Path, config: Config, recipe: Recipe) -> tuple[list[Request], list[int]]:
    """The requests, and the lengths of the sequences that they form where the file says so."""
    try:
        entries = _entries(decode_text(file.read_bytes(), file))
    except EncodingError as error:
        raise StartError(f"--input: {error}") from None
    except OSError as error:
        raise StartError(f"--input: cannot read {file}: {error.strerror}") from None
    except InferenceError as error:
        raise StartError(f"--input: {file}: {error.message}") from None
    is_analyzers = len(entries) == 1 and type(entries[0]) is dict and type(entries[0].get("data")) is list
    lengths: list[int] = []
    if is_analyzers and (entries := entries[0]["data"]) and all(type(entry) is list for entry in entries):
        lengths = [len(stream) for stream in entries if stream]
        entries = [step for stream in entries for step in stream]
    if not entries:
        raise StartError(f"--input: {file} holds no request")
    if not is_analyzers and (recipe.rows > 1 or recipe.shapes):
        raise StartError("--rows and --shape do not apply to KServe requests, which have their own shapes")
    requests: list[Request] = []
    for number, entry in enumerate(entries, 1):
        where = f"--input: {file}: request {number}"
        try:
            if type(entry) is not dict:
                raise invalid(f"it must be a JSON object, not {quoted(entry)}")
            requests.append(_from_analyzer(entry, config, recipe, where) if is_analyzers else parse_request(entry))
        except InferenceError as error:
            raise StartError(f"{where}: {error.message}") from None
        # The link chooses the form of the answer.
        requests[-1].parameters.pop("binary_data_output", None)
    return requests, lengths


def _entries(text: str) -> list[Any]:
    try:
        whole = load_json(text.encode())
    except InferenceError as error:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        entries: list[Any] = []
        for number, line in lines:
            try:
                entries.append(load_json(line.encode()))
            except InferenceError as line_error:
                raise invalid(f"line {number}: {line_error.message}") if entries else error from None
        return entries
    return whole if type(whole) is list else [whole]


def _from_analyzer(row: dict[str, Any], config: Config, recipe: Recipe, where: str) -> Request:
    """Reads one row of perf_analyzer's data.

    Each input is its content, or has `content` and `shape`. Content is a list, or `{"b64": ...}`.
    """
    tensors: list[Tensor] = []
    for name, given in row.items():
        entry = input_named(config, name, where)
        datatype, details = datatype_of(entry["data_type"]), given if type(given) is dict else {}
        content = details.get("content", given)
        shape = details.get("shape") or recipe.shapes.get(name) or entry["dims"]
        if shape is entry["dims"] and -1 in shape:
            raise invalid(f"input {quoted(name)} has dims {shape}, so it needs a 'shape', or --shape")
        data = (
            _decoded(name, datatype, shape, content["b64"]) if type(content) is dict and "b64" in content else content
        )
        one = make_tensor(name, datatype, shape, data)
        tensors.append(
            Tensor(name, datatype, (*batch_shape(config, recipe.rows), *shape), bytes(one.data) * recipe.rows)
        )
    return Request(tensors)


def _decoded(name: str, datatype: str, shape: Any, text: Any) -> bytes:
    try:
        data = base64.b64decode(text)
    except (ValueError, TypeError):
        raise invalid(f"input {quoted(name)}: 'b64' is not base64") from None
    # A lone BYTES element, such as a JPEG file, may come without the length before it.
    is_bare = datatype == "BYTES" and shape == [1] and int.from_bytes(data[:4], "little") != len(data) - 4
    return join_strings([data]) if is_bare else data
