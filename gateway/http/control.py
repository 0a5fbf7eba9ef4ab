"""The HTTP routes other than inference."""

import base64
from typing import Any

import orjson

from ...schemas.errors import InferenceError, invalid, quoted
from ...schemas.wire.messages import Body, dump_json
from ..control import Control
from ..core import Core
from ..grants import Grant
from .codec import JSON_TYPE, Response, failure
from .compression import choose_encoding, compress
from .routes import Route
from .server.heads import Head

_COMPRESSED_BYTES = 64 << 10


def control_parameters(body: Body) -> Body:
    parameters = body.get("parameters", {})
    if type(parameters) is not dict:
        raise invalid(f"'parameters' must be a map, not {quoted(parameters)}")
    for name, value in parameters.items():
        if type(value) not in (bool, int, str):
            raise invalid(f"parameter {quoted(name)} must be a string, an integer or a boolean, not {quoted(value)}")
        if name.startswith("file:") and type(value) is str:
            try:
                # Triton's C++ client breaks it into lines.
                parameters[name] = base64.b64decode("".join(value.split()), validate=True)
            except ValueError:
                raise invalid(f"parameter {quoted(name)} is not valid base64") from None
    return parameters


async def answer_control(core: Core, control: Control, route: Route, body: Body, grant: Grant, head: Head) -> Response:
    found: Any = None
    match route.action, route.verb:
        case "server", _:
            found = control.server_metadata()
        case "metadata", _:
            found = await control.model_metadata(route.name, route.version)
        case "config", _:
            found = await control.model_config(route.name, route.version)
        case "statistics", _:
            found = await control.statistics(grant, route.name, route.version)
        case "queues", _:
            found = await core.queues(grant)
        case "usage", _:
            return 200, [JSON_TYPE, ("cache-control", "no-store")], orjson.dumps(await control.usage(grant, head.query))
        # A gateway that is never asked for these three saves the memory.
        case "status", _:
            headers, content = [JSON_TYPE, ("cache-control", "no-store")], await control.status(grant)
            # With a thousand models it is a megabyte, which a page asks for every two seconds.
            if len(content) > _COMPRESSED_BYTES and (
                encoding := choose_encoding(head.headers.get("accept-encoding", ""))
            ):
                return 200, [*headers, ("content-encoding", encoding)], await compress(content, encoding)
            return 200, headers, content
        case "page", _:
            from ..ui.page import page

            return 200, *page()
        case "openapi", _:
            from ..openapi.models import describe_with_models

            found = describe_with_models(core.view, grant)
        case "index", _:
            found = await control.index(grant, body.get("ready", False))
        case "change_model", verb:
            await control.change_model(verb, route.repository, route.name, control_parameters(body))
        case "logging", _:
            found = await control.log_settings(body)
        case "trace", _:
            found = control.trace_settings(body)
        case "system_memory", "status":
            found = core.regions.status(grant.tenant, route.name)
        case "system_memory", "register":
            place = (body.get("key"), body.get("offset", 0), body.get("byte_size"))
            await core.change_regions("register", grant.tenant, route.name, *place)
        case "system_memory", "unregister":
            await core.change_regions("unregister", grant.tenant, route.name)
        case "cuda_memory", verb:
            regions = control.cuda_memory(verb, route.name)
            found = regions if verb == "status" else None
        case _:
            return await _health(core, route)
    return (200, [], b"") if found is None else (200, [JSON_TYPE], dump_json(found))


async def _health(core: Core, route: Route) -> Response:
    try:
        if route.action == "server_ready":
            core.require_ready()
        elif route.action == "connected":
            # No model counts here, since one that fails or has no worker does so behind every gateway.
            core.require_broker()
            core.view.require_specs()
        elif route.action == "ready":
            await core.require_model_ready(route.name, route.version)
    except InferenceError as error:
        # The protocol says "no" with a 4xx.
        return failure(400, error.message)
    return 200, [], b""
