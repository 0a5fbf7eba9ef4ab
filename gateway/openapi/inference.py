"""KServe v2: health, metadata and inference."""

from ...schemas.wire.tensor import DATATYPES
from .notation import (
    BINARY,
    COUNT,
    EVENTS,
    FLAG,
    JSON,
    TEXT,
    Operation,
    either,
    list_of,
    map_of,
    one_of,
    record,
    ref,
    said,
    whole,
)

MODEL = "/v2/models/{model}[/versions/{version}]"

_ID = said("Only echoed.", either(TEXT, {"type": "integer"}))
_SCALAR = {"type": ["string", "number", "boolean"]}
_IN_SHARED_MEMORY = {"shared_memory_region": TEXT, "shared_memory_byte_size": COUNT, "shared_memory_offset": COUNT}
_TENSOR = {"name": TEXT, "datatype": ref("Datatype"), "shape": list_of(COUNT)}
_TENSOR_METADATA = list_of(record(_TENSOR | {"shape": list_of({"type": "integer", "minimum": -1})}))
_WITH_BINARY = said("The JSON, whose length is in Inference-Header-Content-Length, and then each tensor's bytes.", {})

SCHEMAS = {
    "Error": record({"error": said("The cause.", TEXT)}),
    "Datatype": one_of(*DATATYPES),
    "Tensor": record(
        _TENSOR,
        {
            "data": said("Flat, or nested as the shape is. Absent if it is binary or in shared memory.", list_of({})),
            "parameters": record({}, {"binary_data_size": COUNT, **_IN_SHARED_MEMORY}),
        },
    ),
    "RequestedOutput": record(
        {"name": TEXT}, {"parameters": record({}, {"binary_data": FLAG, "classification": COUNT, **_IN_SHARED_MEMORY})}
    ),
    "RequestParameters": map_of(_SCALAR)
    | record(
        {},
        {
            "timeout": said("In microseconds.", whole(0, 2**63 - 1)),
            "priority": said("1 is served first, and 0 is the model's default.", whole(0, 2**63 - 1)),
            "sequence_id": either(TEXT, COUNT),
            "sequence_start": FLAG,
            "sequence_end": FLAG,
            "binary_data_output": FLAG,
        },
    ),
    "InferenceRequest": record(
        {"inputs": list_of(ref("Tensor"))},
        {"id": _ID, "outputs": list_of(ref("RequestedOutput")), "parameters": ref("RequestParameters")},
    )
    | {"examples": [{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}]},
    "InferenceResponse": record(
        {"model_name": TEXT, "model_version": TEXT, "outputs": list_of(ref("Tensor"))},
        {"id": _ID, "parameters": map_of(_SCALAR)},
    ),
    "GenerateRequest": said(
        "A key that names an input is a tensor. Any other is a parameter. "
        "A text generator's messages and options may be lists and maps.",
        map_of({}) | record({}, {"id": _ID, "parameters": map_of({})}),
    ),
    "GenerateResponse": said(
        "Each output is a key, with its only element or a flat list.",
        map_of({}) | record({"model_name": TEXT, "model_version": TEXT}, {"id": _ID}),
    ),
    "ServerMetadata": record({"name": TEXT, "version": TEXT, "extensions": list_of(TEXT)}),
    "ModelMetadata": record(
        {
            "name": TEXT,
            "versions": list_of(TEXT),
            "platform": TEXT,
            "inputs": _TENSOR_METADATA,
            "outputs": _TENSOR_METADATA,
        }
    ),
    "ModelConfig": said("The fields of config.pbtxt.", map_of({}) | record({"name": TEXT, "max_batch_size": COUNT})),
}

OPERATIONS = (
    Operation("get", "/v2", "getServer", "The server's name, version and extensions", {JSON: ref("ServerMetadata")}),
    Operation("get", "/v2/health/live", "checkLive", "200 while the process runs"),
    Operation("get", "/v2/health/ready", "checkReady", "200 while the fleet serves, or else 400 with the cause"),
    Operation(
        "get",
        "/v2/health/connected",
        "checkConnected",
        "200 while this gateway reaches the fleet, or else 400 with the cause",
    ),
    Operation("get", MODEL, "getModel", "A model's inputs, outputs and versions", {JSON: ref("ModelMetadata")}),
    Operation("get", f"{MODEL}/ready", "checkModel", "200 while an instance serves it, or else 400 with the cause"),
    Operation("get", f"{MODEL}/config", "getConfig", "The completed configuration", {JSON: ref("ModelConfig")}),
    Operation(
        "post",
        f"{MODEL}/infer",
        "infer",
        "Runs a model",
        {JSON: ref("InferenceResponse"), BINARY: _WITH_BINARY},
        {JSON: ref("InferenceRequest"), BINARY: _WITH_BINARY},
        infers=True,
    ),
    Operation(
        "post",
        f"{MODEL}/generate",
        "generate",
        "Runs a model on flat JSON, for exactly one response",
        {JSON: ref("GenerateResponse")},
        {JSON: ref("GenerateRequest")},
        infers=True,
    ),
    Operation(
        "post",
        f"{MODEL}/predict",
        "predict",
        "Calls a model that takes plain JSON. Each such model has a path here too, with its own schemas",
        {JSON: {}, EVENTS: {}},
        {JSON: {}},
        needs_body=False,
        infers=True,
    ),
    Operation(
        "post",
        f"{MODEL}/generate_stream",
        "generateStream",
        "Runs a model on flat JSON, and sends each response as an event",
        {EVENTS: either(ref("GenerateResponse"), ref("Error"))},
        {JSON: ref("GenerateRequest")},
        infers=True,
    ),
)
