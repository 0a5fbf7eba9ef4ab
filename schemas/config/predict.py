"""Models that take and give plain JSON. To the fleet each call is one row of a string tensor."""

import json
from typing import Any

from .model_config import Config, blank_tensor, parameter, set_parameter

INPUT, OUTPUT = "input", "output"
# Entries in the `parameters` of a completed configuration, each a JSON Schema.
SCHEMAS = {INPUT: "inferfleet_input_schema", OUTPUT: "inferfleet_output_schema"}


def describe_calls(config: Config, schemas: dict[str, Any]) -> None:
    """Completes a configuration with the two tensors, and the schema of each."""
    for side, name in SCHEMAS.items():
        config[side] = [blank_tensor(side, side) | {"data_type": "TYPE_STRING", "dims": [1]}]
        set_parameter(config, name, json.dumps(schemas[side]))


def takes_json(config: Config) -> bool:
    return all(name in config["parameters"] for name in SCHEMAS.values())


def schema_text(config: Config, side: str) -> str:
    return parameter(config, SCHEMAS[side]) or "{}"
