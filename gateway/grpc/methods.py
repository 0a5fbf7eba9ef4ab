"""The unary methods other than inference. Each returns its response's fields, as protobuf's JSON has them."""

from collections.abc import Callable
from typing import Any

from ...schemas.errors import Code, InferenceError
from ...schemas.wire.messages import Body
from ..control import Control, refuse_repository_name
from ..core import Core
from ..grants import Grant
from .codec import values_in, version_in

# Where a method's request names a model.
_MODEL_FIELDS = {
    **dict.fromkeys(("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"), "name"),
    **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload", "TraceSetting"), "model_name"),
}
_SETTING_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


def passes(check: Callable[[], None]) -> bool:
    try:
        check()
    except InferenceError:
        return False
    return True


async def answer(core: Core, control: Control, method: str, request: Any, grant: Grant) -> Body:
    tenant = grant.tenant
    if (field := _MODEL_FIELDS.get(method)) and (model := getattr(request, field)):
        grant.require_model(model)
    match method:
        case "ServerLive":
            return {"live": True}
        case "ServerReady":
            return {"ready": passes(core.require_ready)}
        case "ModelReady":
            version = version_in(request.version)
            try:
                await core.require_model_ready(request.name, version)
            except InferenceError:
                return {"ready": False}
            return {"ready": True}
        case "ServerMetadata":
            return control.server_metadata()
        case "ModelMetadata":
            return await control.model_metadata(request.name, version_in(request.version))
        case "ModelConfig":
            return {"config": await control.model_config(request.name, version_in(request.version))}
        case "ModelStatistics":
            return await control.statistics(grant, request.name, version_in(request.version))
        case "RepositoryIndex":
            refuse_repository_name(request.repository_name)
            return {"models": await control.index(grant, request.ready)}
        case "RepositoryModelLoad" | "RepositoryModelUnload":
            action = method.removeprefix("RepositoryModel").lower()
            await control.change_model(
                action, request.repository_name, request.model_name, values_in(request.parameters)
            )
        case "SystemSharedMemoryStatus":
            return {"regions": {region["name"]: region for region in core.regions.status(tenant, request.name)}}
        case "SystemSharedMemoryRegister":
            await core.change_regions("register", tenant, request.name, request.key, request.offset, request.byte_size)
        case "SystemSharedMemoryUnregister":
            await core.change_regions("unregister", tenant, request.name)
        case "CudaSharedMemoryStatus" | "CudaSharedMemoryRegister" | "CudaSharedMemoryUnregister":
            control.cuda_memory(method.removeprefix("CudaSharedMemory").lower(), request.name)
        case "TraceSetting":
            settings = control.trace_settings({name: given.value[:] for name, given in request.settings.items()})
            return {"settings": {name: {"value": value} for name, value in settings.items()}}
        case "LogSettings":
            settings = await control.log_settings(values_in(request.settings))
            return {"settings": {name: {_SETTING_FIELDS[type(value)]: value} for name, value in settings.items()}}
        case _:
            raise InferenceError(Code.UNIMPLEMENTED, f"{method} is not supported")
    return {}
