"""Speech to text, from any model that turns a recording into a text and its segments."""

import contextlib
import html

import msgspec
import orjson

from ...schemas.config.hub import AUDIO, SEGMENTS, TEXT
from ...schemas.config.model_config import Config, is_decoupled
from ...schemas.errors import Code, InferenceError, invalid, quoted
from ...schemas.wire.messages import Answer, Body, Request
from ...schemas.wire.tensor import split_strings
from ..http.codec import JSON_TYPE, Response, served_headers
from ..http.forms import read_form
from .fanout import Fanout
from .fields import refuse_others
from .strings import string_rows, takes_strings

FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_LONGEST_FIELD = 16 << 10
# What is not supported, with the value that asks for nothing.
_NEUTRAL = {"stream": "false", "chunking_strategy": "auto", "timestamp_granularities[]": "segment"}


class Segment(msgspec.Struct):
    start: float
    end: float
    text: str


def transcribes(config: Config) -> bool:
    strings = {entry["name"] for entry in config["output"] if entry["data_type"] == "TYPE_STRING"}
    return strings >= {TEXT, SEGMENTS} and takes_strings(config, AUDIO) and not is_decoupled(config)


def read_fields(content: bytes, content_type: str) -> Body:
    """The form as the other routes have their JSON: text, but for the file and the numbers."""
    body: Body = {}
    for name, data in read_form(content, content_type).items():
        if name != "file" and len(data) > _LONGEST_FIELD:
            raise invalid(f"{quoted(name)} is over the limit of {_LONGEST_FIELD} bytes")
        try:
            value = data if name == "file" else data.decode()
            if value and value != _NEUTRAL.get(name):
                body[name] = {"temperature": float, "priority": int}.get(name, lambda same: same)(value)
        except ValueError:
            kind = "a number" if name in ("temperature", "priority") else "UTF-8"
            raise invalid(f"{quoted(name)} must be {kind}, not {quoted(data)}") from None
    return body


async def transcribe(fanout: Fanout, config: Config, body: Body, body_size: int) -> Response:
    if not transcribes(config):
        raise invalid(f"'model' must be one that transcribes speech, and '{config['name']}' does not")
    if "timestamp_granularities[]" in body:
        raise invalid("'timestamp_granularities' can only be 'segment'")
    refuse_others(body, ("file", "language", "prompt", "temperature", "response_format"))
    if "file" not in body:
        raise invalid("'file' must be a recording, and is missing or empty")
    if (form := body.get("response_format", "json")) not in FORMATS:
        raise invalid(f"'response_format' must be one of {', '.join(FORMATS)}, not {quoted(form)}")
    if not 0 <= body.get("temperature", 0) <= 1:
        raise invalid(f"'temperature' must be from 0 to 1, not {body['temperature']}")
    fanout.parameters |= {name: body[name] for name in ("language", "prompt", "temperature") if name in body}
    fanout.hold(body_size)
    fanout.submit(Request([string_rows(config, AUDIO, [body.pop("file")])], outputs=(TEXT, SEGMENTS)))
    async with contextlib.aclosing(fanout.answers()) as answers:
        _, answer = await anext(answers)
    media_type, content = _render(form, answer, *_parts_of(answer, config["name"]))
    return 200, [media_type, *served_headers(answer.served, answer.queue_us)], content


def _parts_of(answer: Answer, model: str) -> tuple[str, list[Segment]]:
    try:
        values = {tensor.name: bytes(split_strings(tensor.data)[0]) for tensor in answer.outputs}
        return values[TEXT].decode(), msgspec.json.decode(values[SEGMENTS], type=list[Segment])
    except (LookupError, ValueError, msgspec.DecodeError) as error:
        raise InferenceError(Code.INTERNAL, f"model '{model}' gave no text with a list of segments: {error}") from None


def _render(form: str, answer: Answer, text: str, segments: list[Segment]) -> tuple[tuple[str, str], bytes]:
    if form == "json":
        return JSON_TYPE, orjson.dumps({"text": text})
    if form == "verbose_json":
        facts = {name: answer.parameters.get(name) for name in ("language", "duration")}
        numbered = [{"id": index, **msgspec.structs.asdict(segment)} for index, segment in enumerate(segments)]
        return JSON_TYPE, orjson.dumps({"task": "transcribe", **facts, "text": text, "segments": numbered})
    content = text + "\n" if form == "text" else subtitles(segments, is_vtt=form == "vtt")
    return ("content-type", f"text/{'vtt' if form == 'vtt' else 'plain'}; charset=utf-8"), content.encode()


def subtitles(segments: list[Segment], *, is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        whole = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}"
        return f"{whole}{'.' if is_vtt else ','}{milliseconds % 1000:03}"

    cues = ["WEBVTT\n\n"] if is_vtt else []
    for number, segment in enumerate(segments, 1):
        # A blank line or an arrow would start another cue, and VTT has markup.
        words, times = " ".join(segment.text.split()), f"{clock(segment.start)} --> {clock(segment.end)}"
        cue = f"{times}\n{html.escape(words, False)}" if is_vtt else f"{number}\n{times}\n{words.replace('-->', '→')}"
        cues.append(cue + "\n\n")
    return "".join(cues)
