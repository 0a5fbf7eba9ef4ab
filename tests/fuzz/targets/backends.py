"""What backends read: a function's arguments, recordings, JSON schemas, and a model's own answers."""

import contextlib
import io
import json
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal
from unittest import mock
from urllib.parse import urlsplit

import msgspec
import numpy as np
from numpy.typing import NDArray

from fuzz.targets.base import LIMITS, as_json, in_pieces, refusals, target
from inferfleet.gateway.http.predict import _as_tensor_data
from inferfleet.schemas.wire.generation import Generation, Progress
from inferfleet.schemas.wire.messages import load_json
from inferfleet.schemas.wire.tensor import split_strings
from inferfleet.workers.backends.function.signature import FunctionSignature
from inferfleet.workers.backends.llm.chat.calls import CallFormat
from inferfleet.workers.backends.llm.chat.parser import AnswerParser, Expected
from inferfleet.workers.backends.llm.chat.plain_tools import PLAIN_FORMAT
from inferfleet.workers.backends.llm.chat.template import ThinkingTags
from inferfleet.workers.backends.llm.grammar.schemas import enforceable
from inferfleet.workers.backends.openai.images import check_images


@dataclass
class Room:
    area: Annotated[float, msgspec.Meta(gt=0)]
    inner: list["Room"] = field(default_factory=list)


def price(
    rooms: dict[str, Room | None], x: NDArray[np.int8], y: np.ndarray, kind: Literal["a"] = "a", data: bytes = b""
):
    """Only its annotations count."""


_SIGNATURE = FunctionSignature("price", price, takes_batches=False, streams=False)


@target(as_json({"rooms": {"a": {"area": 1.5, "inner": [{"area": 1}]}}, "x": [[1, 2]], "y": [0.5], "data": "YQ=="}))
def function_arguments(data):
    with refusals(), contextlib.suppress(ValueError, msgspec.DecodeError):
        arguments = _SIGNATURE.decode(bytes(split_strings(_as_tensor_data(data, LIMITS))[0]))
        assert arguments.x.tolist() == load_json(data)["x"]


_FORMS = (PLAIN_FORMAT, CallFormat('{"name": "', '", "parameters": ', "}", None, "<|python_tag|>"))


@target(
    b' <think>\na</think>\nb <tool_call>\n{"name": "f", "arguments": {"a": "}\\""}}\n</tool_call>',
    b'<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\n<tool_call>\n{"name": "f", "arguments": {"a": {}}}',
    b'<|python_tag|>{"name": "f", "parameters": {"a": 1}}',
)
def tool_calls(data):
    """An answer splits alike however it is cut into tokens."""

    def parse(expected, pieces):
        parser, whole = AnswerParser(expected), Progress()
        for piece in pieces:
            whole.add(parser.add(piece))
        whole.add(parser.finish())
        assert [call["function"]["name"] + call["function"]["arguments"] for call in whole.tool_calls] == parser.calls
        return whole.reasoning, whole.text, parser.calls

    text = data.decode(errors="replace")
    for expected in (
        Expected(ThinkingTags("<think>", "</think>")),
        *(Expected(calls=form, names=("f",)) for form in _FORMS),
    ):
        assert parse(expected, [text]) == parse(expected, in_pieces(text))


_TAGGED = {"type": "object", "properties": {"kind": {"const": "a"}, "n": {"minimum": 1e17}}, "required": ["kind"]}


@target(
    as_json(
        {"oneOf": [{"$ref": "#/$defs/A"}, _TAGGED | {"properties": {"kind": {"enum": ["b"]}}}], "$defs": {"A": _TAGGED}}
    ),
    as_json(
        {"items": [{"pattern": "[a]\\d", "format": "date"}], "allOf": [{"minProperties": 1}], "uniqueItems": False}
    ),
)
def json_schema(data):
    """llguidance itself first compiles each in a process of its own, which may die."""
    with refusals():
        for is_lenient in (False, True) if type(schema := load_json(data, LIMITS)) is dict else ():
            with contextlib.suppress(ValueError):
                json.dumps(enforceable(schema, is_lenient))


def _recording(container, codec):
    import av

    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.arange(600, dtype=np.int16)[None], "s16", "mono")
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


_CODECS = {"wav": "pcm_s16le", "mp3": "mp3", "flac": "flac", "ogg": "libopus", "mp4": "aac", "webm": "libopus"}


@target(*(partial(_recording, *kind) for kind in _CODECS.items()), needs="av")
def recording(data):
    from inferfleet.workers.backends.hub.audio import decode_audio

    with refusals():
        samples = decode_audio(data, 16_000)
        assert samples.ndim == 1 and np.abs(samples).max(initial=0) <= 1


def _image(kind, mode):
    from PIL import Image

    Image.frombytes(mode, (4, 3), bytes(range(48))).save(file := io.BytesIO(), kind)
    return file.getvalue()


_MODES = {"JPEG": "RGB", "PNG": "I;16", "WEBP": "RGBA", "GIF": "L", "BMP": "RGB", "TIFF": "CMYK"}


@target(*(partial(_image, *kind) for kind in _MODES.items()), needs="PIL")
def image(data):
    from inferfleet.workers.backends.hub import images

    # The real limit allows more memory than the fuzzer does. A ValueError is a 400.
    with mock.patch.object(images, "_MOST_PIXELS", 10_000), contextlib.suppress(ValueError):
        assert min(images.open_image(data).size) > 0


@target(b"https://images.test/a.png?b=%40", b"data:image/png;base64,YQ==")
def image_url(data):
    """One that an engine may be given names the allowed host, or none. Nothing is fetched here."""
    url = data.decode(errors="replace")
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    with refusals():
        check_images(Generation([message]), frozenset(["images.test"]))
        assert urlsplit(url).hostname == (None if url.startswith("data:") else "images.test")
