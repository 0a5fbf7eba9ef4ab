"""Embeddings from any model that turns a string into a vector."""

import base64
import contextlib
import struct
from dataclasses import dataclass
from math import prod

import orjson

from ...schemas.config.hub import PROMPT_TOKENS
from ...schemas.config.model_config import Config, is_decoupled
from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.wire.messages import Answer, Body, Request
from ..http.codec import JSON_TYPE, Response, served_headers
from .fanout import Fanout
from .fields import refuse_others, whole
from .strings import required_inputs, string_rows, takes_strings, text_options

MOST_INPUTS = 2048

_FLOATS = ("TYPE_FP16", "TYPE_BF16", "TYPE_FP32", "TYPE_FP64")
# These decide among several floating-point outputs.
_USUAL_NAMES = ("embedding", "embeddings", "sentence_embedding")


@dataclass(frozen=True)
class Embedder:
    """How to call one model."""

    model: str
    input: str
    most_texts: int
    # The vectors, and then the count of tokens if it has one.
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, config: Config) -> "Embedder | None":
        inputs = required_inputs(config)
        floats = [e["name"] for e in config["output"] if e["data_type"] in _FLOATS and e["name"] != PROMPT_TOKENS]
        vectors = floats if len(floats) == 1 else [name for name in _USUAL_NAMES if name in floats]
        if len(inputs) != 1 or not vectors or is_decoupled(config) or not takes_strings(config, inputs[0]["name"]):
            return None
        outputs = (vectors[0], *(entry["name"] for entry in config["output"] if entry["name"] == PROMPT_TOKENS))
        return cls(config["name"], inputs[0]["name"], config["max_batch_size"] or 1, outputs)

    def vectors(self, answer: Answer, count: int) -> list[memoryview]:
        """The answer's vectors, as little-endian FP32."""
        tensor = next((tensor for tensor in answer.outputs if tensor.name == self.outputs[0]), None)
        if tensor is None or prod(tensor.shape[:-1]) != count or not prod(tensor.shape):
            gave = "nothing" if tensor is None else f"the shape {list(tensor.shape)}"
            message = (
                f"model '{self.model}' gave {gave} in '{self.outputs[0]}' for {count} texts, not a vector for each"
            )
            raise InferenceError(Code.INTERNAL, message)
        is_ready = tensor.datatype == "FP32"
        data = memoryview(tensor.data if is_ready else struct.pack(f"<{prod(tensor.shape)}f", *tensor.values()))
        size = len(data) // count
        return [data[start : start + size] for start in range(0, len(data), size)]


def parse_texts(body: Body) -> list[str]:
    texts = [given] if type(given := body.get("input")) is str else given
    if type(texts) is not list or not all(type(text) is str for text in texts):
        raise invalid("'input' must be a string or a list of strings; token ids are not supported")
    if not 1 <= len(texts) <= MOST_INPUTS:
        raise invalid(f"'input' must have from 1 to {MOST_INPUTS} strings, not {len(texts)}")
    if not all(texts):
        raise invalid("'input' cannot have an empty string")
    return texts


def _tokens_in(answer: Answer) -> int | None:
    """The count is an output, or a parameter of the response."""
    for tensor in answer.outputs:
        if tensor.name == PROMPT_TOKENS and tensor.datatype != "BYTES":
            return int(sum(tensor.values()))
    return count if type(count := answer.parameters.get(PROMPT_TOKENS)) is int else None


def _encoded(vector: memoryview, encoding: str) -> str | tuple[float, ...]:
    return base64.b64encode(vector).decode() if encoding == "base64" else struct.unpack(f"<{len(vector) // 4}f", vector)


async def embed(fanout: Fanout, config: Config, body: Body, body_size: int) -> Response:
    if (embedder := Embedder.of(config)) is None:
        raise invalid(
            f"'model' must have one string input, a floating-point output and one response; '{config['name']}' does not"
        )
    refuse_others(body, ("input", "encoding_format", "dimensions", "truncate", "prompt_name"))
    fanout.parameters |= text_options(body)
    texts, dimensions = parse_texts(body), whole(body, "dimensions", 1)
    if (encoding := body.get("encoding_format") or "float") not in ("float", "base64"):
        raise invalid(f"'encoding_format' must be 'float' or 'base64', not {quoted(encoding)}")
    fanout.hold(body_size)
    starts = range(0, len(texts), embedder.most_texts)
    batches = [texts[start : start + embedder.most_texts] for start in starts]
    for batch in batches:
        fanout.submit(Request([string_rows(config, embedder.input, batch)], outputs=embedder.outputs))
    data: list[Body] = [{"object": "embedding", "index": index} for index in range(len(texts))]
    counts, headers = [], []
    async with contextlib.aclosing(fanout.answers()) as answers:
        async for number, answer in answers:
            for index, vector in enumerate(embedder.vectors(answer, len(batches[number])), starts[number]):
                # Only a model that was trained for it can have its vectors cut short, and nothing says which were.
                if dimensions not in (None, size := len(vector) // 4):
                    raise invalid(f"'dimensions' can only be {size} for model '{embedder.model}'")
                data[index]["embedding"] = _encoded(vector, encoding)
            counts.append(_tokens_in(answer))
            headers = headers or served_headers(answer.served, answer.queue_us)
    reply: Body = {"object": "list", "model": embedder.model, "data": data}
    if None not in counts:
        reply["usage"] = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
    return 200, [JSON_TYPE, *headers], orjson.dumps(reply)
