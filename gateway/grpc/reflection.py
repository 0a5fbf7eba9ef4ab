"""The standard reflection service, from which clients such as grpcurl learn the other services' messages."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ...schemas.errors import quoted
from ...schemas.wire.limits import RequestLimits
from . import codec
from .call import Call
from .messages import pb

_NOT_FOUND, _INVALID_ARGUMENT = 5, 3
# gRPC's own packages for these would load grpcio. Fields are numbered from 1, and "-" skips a number.
# A * marks a repeated field, and a ? one of the message's `oneof`.
_REFLECTION = {
    "ServerReflectionRequest": "string host, -, ?string file_by_filename, ?string file_containing_symbol, "
    "?ExtensionRequest file_containing_extension, ?string all_extension_numbers_of_type, ?string list_services",
    "ExtensionRequest": "string containing_type, int32 extension_number",
    "ServerReflectionResponse": "string valid_host, ServerReflectionRequest original_request, -, "
    "?FileDescriptorResponse file_descriptor_response, ?ExtensionNumberResponse all_extension_numbers_response, "
    "?ListServiceResponse list_services_response, ?ErrorResponse error_response",
    "FileDescriptorResponse": "*bytes file_descriptor_proto",
    "ExtensionNumberResponse": "string base_type_name, *int32 extension_number",
    "ListServiceResponse": "*ServiceResponse service",
    "ServiceResponse": "string name",
    "ErrorResponse": "int32 error_code, string error_message",
}
_HEALTH = {"HealthCheckRequest": "string service", "HealthCheckResponse": "HealthCheckResponse.ServingStatus status"}
_ONEOFS = {"ServerReflectionRequest": "message_request", "ServerReflectionResponse": "message_response"}


def _file(package: str, name: str, messages: dict[str, str]) -> Any:
    path = f"{package.replace('.', '/')}/{name}.proto"
    file: Any = descriptor_pb2.FileDescriptorProto(name=path, package=package, syntax="proto3")
    for title, fields in messages.items():
        message = file.message_type.add(name=title, oneof_decl=[{"name": _ONEOFS[title]}] if title in _ONEOFS else [])
        for number, written in enumerate(fields.split(", "), 1):
            if written == "-":
                continue
            kind, field = written.lstrip("*?").split()
            named = "TYPE_ENUM" if "." in kind else "TYPE_MESSAGE"
            message.field.add(
                name=field,
                number=number,
                label="LABEL_REPEATED" if written[0] == "*" else "LABEL_OPTIONAL",
                type=f"TYPE_{kind.upper()}" if kind.islower() else named,
                type_name=None if kind.islower() else f".{package}.{kind}",
                oneof_index=0 if written[0] == "?" else None,
            )
    return file


def _add_service(file: Any, name: str, methods: dict[str, dict[str, bool]]) -> Any:
    """Adds a service whose methods all take the file's first message, and give its response."""
    request = f".{file.package}.{file.message_type[0].name}"
    types = {"input_type": request, "output_type": request.replace("Request", "Response")}
    file.service.add(name=name, method=[{"name": method, **types, **streams} for method, streams in methods.items()])
    return file


def _files() -> list[Any]:
    """Every service's file, each after those that it imports."""
    triton = [*pb.DESCRIPTOR.dependencies, pb.DESCRIPTOR]
    health = _file("grpc.health.v1", "health", _HEALTH)
    statuses = ("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")
    values = [{"name": name, "number": number} for number, name in enumerate(statuses)]
    health.message_type[1].enum_type.add(name="ServingStatus", value=values)
    info = {"ServerReflectionInfo": {"client_streaming": True, "server_streaming": True}}
    return [
        *(descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb) for file in triton),
        _add_service(health, "Health", {"Check": {}, "Watch": {"server_streaming": True}}),
        _add_service(_file("grpc.reflection.v1", "reflection", _REFLECTION), "ServerReflection", info),
        _add_service(_file("grpc.reflection.v1alpha", "reflection", _REFLECTION), "ServerReflection", info),
    ]


def _load() -> tuple[Any, list[str]]:
    pool, files = descriptor_pool.DescriptorPool(), _files()
    for file in files:
        pool.Add(file)
    return pool, sorted(f"{file.package}.{service.name}" for file in files for service in file.service)


_POOL, _SERVICES = _load()
# The two versions differ only in name.
_Request, _Response = (
    message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"grpc.reflection.v1.ServerReflection{name}"))
    for name in ("Request", "Response")
)


async def reflect(call: Call, limits: RequestLimits) -> None:
    while (data := await call.read()) is not None:
        request = codec.parse(_Request, data, limits)
        response = _Response(valid_host=request.host, original_request=request, **_answer(request))
        await call.write([response.SerializeToString()])
    call.finish()


def _answer(request: Any) -> dict[str, Any]:
    if (question := request.WhichOneof("message_request")) is None:
        return _error(_INVALID_ARGUMENT, "the request asks for nothing")
    name = getattr(request, question)
    try:
        match question:
            case "list_services":
                return {"list_services_response": {"service": [{"name": service} for service in _SERVICES]}}
            case "file_by_filename":
                return _with_imports(_POOL.FindFileByName(name))
            case "file_containing_symbol":
                return _with_imports(_file_of(name))
            case "all_extension_numbers_of_type":
                full_name = _POOL.FindMessageTypeByName(name).full_name
                return {"all_extension_numbers_response": {"base_type_name": full_name}}
            case _:
                return _error(_NOT_FOUND, "no message has extensions")
    except KeyError:
        return _error(_NOT_FOUND, f"{quoted(name)} is not found")


def _file_of(symbol: str) -> Any:
    try:
        return _POOL.FindFileContainingSymbol(symbol)
    except KeyError:
        # That does not find methods.
        return _POOL.FindMethodByName(symbol).containing_service.file


def _with_imports(file: Any) -> dict[str, Any]:
    files = [one.serialized_pb for one in (file, *file.dependencies)]
    return {"file_descriptor_response": {"file_descriptor_proto": files}}


def _error(code: int, message: str) -> dict[str, Any]:
    return {"error_response": {"error_code": code, "error_message": message}}
