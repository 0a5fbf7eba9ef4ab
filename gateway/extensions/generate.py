"""The bodies of Triton's generate extension: flat JSON whose keys are tensors or parameters."""

from collections.abc import Container
from math import prod
from typing import Any

from ...schemas.config.model_config import Config, caller_dims, datatype_of, flat_shape
from ...schemas.errors import invalid, quoted
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Answer, Body, tensor_as_list
from .generate_options import with_json_inputs


def as_inference(given: Body, config: Config) -> Body:
    """Converts a generate body to an inference body.

    A key that names an input is a tensor, at the top or under `parameters`. Any other is a parameter.
    """
    nested = given.get("parameters", {})
    if type(nested) is not dict:
        raise invalid("Expected JSON object for keyword: 'parameters'")
    declared = {entry["name"]: entry for entry in config["input"]}
    body: Body = {"id": given.get("id"), "inputs": [], "parameters": {}}
    fields = [*(item for item in given.items() if item[0] != "parameters"), *nested.items()]
    for name, value in with_json_inputs(fields) if generates_text(config) else fields:
        if entry := declared.get(name):
            data = value if type(value) is list else [value]
            shape = _shape_of(name, data, caller_dims(config, entry))
            body["inputs"].append(
                {"name": name, "datatype": datatype_of(entry["data_type"]), "shape": shape, "data": data}
            )
        elif value is None or type(value) in (list, dict):
            # Triton's clients match on the first sentence.
            where = "Converting keyword: 'parameters': " if name in nested else ""
            raise invalid(
                f"{where}parameter {quoted(name)} has invalid type. "
                f"It is no input, so parameter {quoted(name)} must be a string, a number or a boolean"
            )
        else:
            body["parameters"][name] = value
    return body


def _shape_of(name: str, data: list[Any], dims: list[int]) -> list[int]:
    """Infers the shape of a list, which may be flat."""
    nesting = [len(data)]
    while data and type(data := data[0]) is list:
        nesting.append(len(data))
    if len(nesting) == len(dims) > 1:
        return nesting
    shape = flat_shape(prod(nesting), dims)
    if prod(shape) != prod(nesting):
        raise invalid(f"The schema can not convert input '{name}' to tensor with proper shape {dims}")
    return shape


def as_generated(model: str, request_id: str | int, answer: Answer, lists: Container[str] = ()) -> Body:
    """Converts an answer to flat JSON. An output is a flat list, or its only element unless it is in `lists`."""
    outputs = {tensor.name: tensor_as_list(tensor)["data"] for tensor in answer.outputs}
    return {
        **({} if request_id == "" else {"id": request_id}),
        "model_name": model,
        "model_version": answer.model_version,
        **answer.parameters,
        **{name: values[0] if len(values) == 1 and name not in lists else values for name, values in outputs.items()},
    }
