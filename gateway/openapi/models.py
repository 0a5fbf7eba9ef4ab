"""Adds a path for each model that takes plain JSON, with that model's own schemas."""

import json
from urllib.parse import quote

from ...schemas.config.model_config import is_decoupled
from ...schemas.config.predict import INPUT, OUTPUT, schema_text, takes_json
from ...schemas.fleet.view import FleetView
from ...schemas.wire.messages import Body
from ...schemas.wire.names import escape
from ..grants import Grant
from .document import describe_api, describe_operation
from .notation import EVENTS, JSON, Operation, ref


def describe_with_models(view: FleetView, grant: Grant) -> Body:
    api = describe_api()
    paths, schemas = dict(api["paths"]), dict(api["components"]["schemas"])
    for name, spec in sorted((view.specs or {}).items()):
        if not grant.allows(name):
            continue
        if not spec.versions or not takes_json(config := view.config_of(spec, max(spec.versions))):
            continue
        keys = {side: f"{escape(name).replace('~', '.')}.{side}" for side in (INPUT, OUTPUT)}
        for side, key in keys.items():
            # A schema's references start at its own top, and here at the document's.
            text = schema_text(config, side).replace('"#/$defs/', f'"#/components/schemas/{key}/$defs/')
            try:
                schemas[key] = json.loads(text)
            except ValueError:
                schemas[key] = {}
        gives = {EVENTS if is_decoupled(config) else JSON: ref(keys[OUTPUT])}
        path = f"/v2/models/{quote(name, safe='')}/predict"
        operation = Operation(
            "post", path, f"predict_{name}", f"Calls {name}", gives, {JSON: ref(keys[INPUT])}, infers=True
        )
        paths[path] = {"post": {"tags": ["Models"], **describe_operation(operation, path)}}
    return api | {"paths": paths, "components": api["components"] | {"schemas": schemas}}
