"""The bodies of KServe v2 inference over HTTP: JSON, optionally followed by binary tensors."""

import functools
import re
from collections.abc import Container
from math import ceil, prod
from typing import Any, NamedTuple

from ...schemas.config.model_config import Config, datatype_of
from ...schemas.config.signature import check_nulls
from ...schemas.errors import Code, InferenceError, QuotaExceeded, invalid, quoted
from ...schemas.jobs import JobTooLarge
from ...schemas.wire.limits import DEFAULT_LIMITS, RequestLimits
from ...schemas.wire.messages import Answer, Body, Request, dump_json, load_json, tensor_as_attached, tensor_as_list
from ...schemas.wire.requests import RequestBody, decode_json, parse_request
from ...schemas.wire.tensor import DATATYPES, Buffer, Tensor, join_strings, tensors_of
from ..extensions.generate import as_generated, as_inference
from .server.heads import Headers, render_head
from .server.request import Response

JSON_LENGTH_HEADER = "inference-header-content-length"
TIMEOUT_HEADER = "inferfleet-timeout-ms"
JSON_TYPE = ("content-type", "application/json")
_COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")
_ANSWER_HEAD = (
    b"%binferfleet-batch-size: %d\r\n"
    b"server-timing: queue;dur=%a, compute_input;dur=%a, compute_infer;dur=%a, compute_output;dur=%a\r\n"
    b"content-type: application/%b\r\n"
)
_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.ALREADY_EXISTS: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ABORTED: 409,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.RESOURCE_EXHAUSTED: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_STATUSES_BY_TYPE: dict[type, int] = {QuotaExceeded: 429, JobTooLarge: 413}


class BinaryOutputs(NamedTuple):
    """Which outputs the caller wants as bytes."""

    by_default: bool
    by_name: dict[str, bool]

    def listed_bytes(self, outputs: list[Tensor]) -> int:
        """The size of those outputs that JSON has to spell out."""
        return sum([len(tensor.data) for tensor in outputs if not self.by_name.get(tensor.name, self.by_default)])


_NONE_BINARY = BinaryOutputs(False, {})


def failure(status: int, message: str, headers: Headers | None = None) -> Response:
    return status, [JSON_TYPE, *(headers or ())], dump_json({"error": message})


def error_response(error: InferenceError) -> Response:
    headers = served_headers(error.served, error.served.get("queue_us", 0))
    status = _STATUSES_BY_TYPE.get(type(error)) or _STATUSES.get(error.code, 500)
    if status == 429:
        headers.append(("retry-after", str(ceil(error.retry_after))))
    elif status == 503:
        headers.append(("retry-after", str(max(1, round(error.retry_after)))))
    elif status == 401:
        # Basic is what makes a browser ask.
        headers += [("www-authenticate", f'{scheme} realm="inferfleet"') for scheme in ("Bearer", "Basic")]
    return failure(status, error.message, headers)


def load_object(content: Buffer, limits: RequestLimits = DEFAULT_LIMITS) -> Body:
    if type(body := load_json(content, limits)) is not dict:
        raise invalid(f"the body must be a JSON object, not {quoted(body)}")
    return body


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 20


def json_length_in(headers: Any) -> int | None:
    """How much of a body is JSON; None for all of it. A broken header is left for `split_body` to name."""
    given = headers.get(JSON_LENGTH_HEADER)
    return None if given is None else int(given) if _is_count(given) else 0


def split_body(content: bytes, json_length: str | None) -> tuple[Buffer, Buffer | None]:
    """A body's JSON, and the binary tensors that follow it."""
    if json_length is None:
        return content, None
    if not _is_count(json_length):
        raise invalid(f"Inference-Header-Content-Length must be a count of bytes, not {quoted(json_length)}")
    if int(json_length) > len(content):
        raise invalid(f"Inference-Header-Content-Length is {json_length}, but the body has {len(content)} bytes")
    view = memoryview(content)
    return view[: int(json_length)], view[int(json_length) :]


def decode_to_bytes(text: bytes, config: Config, limits: RequestLimits) -> RequestBody:
    """Decodes a request's JSON, and turns its lists of values into bytes."""
    body = decode_json(text, RequestBody, limits)
    listed = [entry for entry in body.inputs if type(entry.data) is list]
    check_nulls(config, tensors := tensors_of(listed, None, limits))
    for entry, tensor in zip(listed, tensors, strict=True):
        entry.data = tensor.data
    return body


def decode_generate(text: bytes, config: Config, limits: RequestLimits) -> Request:
    return parse_request(as_inference(load_object(text, limits), config), None, limits)


def encode_generated(model: str, request_id: str | int, answer: Answer, lists: tuple[str, ...]) -> bytes:
    return dump_json(as_generated(model, request_id, answer, lists))


def take_binary_outputs(body: RequestBody, request: Request) -> BinaryOutputs:
    if not request.outputs and not request.parameters:
        return _NONE_BINARY
    options = {output.name: output.parameters or {} for output in body.outputs or ()}
    by_name = {name: bool(given["binary_data"]) for name, given in options.items() if "binary_data" in given}
    return BinaryOutputs(bool(request.parameters.pop("binary_data_output", False)), by_name)


def parse_timeout(milliseconds: str) -> int:
    """In microseconds."""
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,12})?", milliseconds):
        raise invalid(f"Inferfleet-Timeout-Ms must be a number of milliseconds, not {quoted(milliseconds)}")
    return ceil(float(milliseconds) * 1000)


def apply_timeout(request: Request, milliseconds: str) -> None:
    if not request.parameters.get("timeout"):
        request.parameters["timeout"] = parse_timeout(milliseconds)


def decode_raw_request(content: bytes, config: Config) -> tuple[Request, BinaryOutputs]:
    """With a JSON part of length 0, the body is one row of the model's only input."""
    # Both refusals are in Triton's words.
    if len(config["input"]) != 1:
        raise invalid(
            f"Raw request must only have 1 input (found 1) to be deduced but got {len(config['input'])} inputs "
            f"in '{config['name']}' model configuration"
        )
    entry = config["input"][0]
    datatype, dims = datatype_of(entry["data_type"]), entry["dims"]
    if dims.count(-1) > 1:
        raise invalid(
            f"The shape of the raw input '{entry['name']}' can not be deduced because there are more than one "
            f"variable-sized dimension: {dims}"
        )
    size = DATATYPES[datatype].size
    count = len(content) // size if size else 1
    shape = [count // max(1, -prod(dims)) if dim == -1 else dim for dim in dims]
    if prod(shape) != count or (size and len(content) % size):
        raise invalid(f"{len(content)} bytes do not make input '{entry['name']}', {datatype} of shape {dims}")
    data = content if size else join_strings([content])
    tensor = Tensor(entry["name"], datatype, (1, *shape) if config["max_batch_size"] else tuple(shape), data)
    return Request([tensor]), BinaryOutputs(True, {})


def encode_answer(
    model: str, request_id: str | int, answer: Answer, binary: BinaryOutputs, in_shared_memory: Container[str]
) -> tuple[bytes, int | None]:
    """The body; and the length of its JSON, if binary tensors follow that."""
    outputs: list[Body] = []
    attached: list[Buffer] = []
    for tensor in answer.outputs:
        if tensor.name in in_shared_memory:
            outputs.append({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape})
        elif binary is not _NONE_BINARY and binary.by_name.get(tensor.name, binary.by_default):
            outputs.append(tensor_as_attached(tensor))
            attached.append(tensor.data)
        else:
            outputs.append(tensor_as_list(tensor))
    body: dict[str, Any] = {"model_name": model, "model_version": answer.model_version, "outputs": outputs}
    if request_id != "":
        body["id"] = request_id
    if answer.parameters:
        body["parameters"] = answer.parameters
    content = dump_json(body)
    return (b"".join([content, *attached]), len(content)) if attached else (content, None)


def answer_headers(answer: Answer, json_length: int | None) -> Headers:
    headers = served_headers(answer.served, answer.queue_us)
    if json_length is None:
        return [*headers, JSON_TYPE]
    return [*headers, ("content-type", "application/octet-stream"), (JSON_LENGTH_HEADER, str(json_length))]


def answer_head(answer: Answer, json_length: int | None) -> bytes:
    """Renders `answer_headers`. The answers to one pack share their head, which is kept in the `served` of them all."""
    served: dict[Any, Any] = answer.served
    if (head := served.get(key := (answer.queue_us, json_length))) is None:
        head = served[key] = _ANSWER_HEAD % (
            _instance_lines(served["instance"]),
            served["batch_size"],
            answer.queue_us / 1000,
            served["compute_input_us"] / 1000,
            served["compute_infer_us"] / 1000,
            served["compute_output_us"] / 1000,
            b"json" if json_length is None else b"octet-stream\r\n%b: %d" % (JSON_LENGTH_HEADER.encode(), json_length),
        )
    return head


@functools.lru_cache(maxsize=1024)
def _instance_lines(instance: str) -> bytes:
    return render_head(200, [("inferfleet-instance", instance)])


def served_headers(served: dict[Any, Any], queue_us: int) -> Headers:
    if "batch_size" not in served:
        return [("inferfleet-instance", served["instance"])] if served else []
    stages = [f"{stage};dur={served[stage + '_us'] / 1000}" for stage in _COMPUTE_STAGES]
    return [
        ("inferfleet-instance", served["instance"]),
        ("inferfleet-batch-size", str(served["batch_size"])),
        ("server-timing", ", ".join([f"queue;dur={queue_us / 1000}", *stages])),
    ]
