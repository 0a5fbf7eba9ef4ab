"""Triton's extensions: statistics, the repository, logging, tracing and shared memory."""

from .inference import MODEL
from .notation import COUNT, FLAG, JSON, TEXT, Operation, list_of, map_of, one_of, record, ref, said, whole

_COMPUTE = dict.fromkeys(("compute_input", "compute_infer", "compute_output"), ref("Duration"))
_OUTCOMES = dict.fromkeys(("success", "fail", "queue", "cache_hit", "cache_miss"), ref("Duration"))
_LOGGING = {
    **dict.fromkeys(("log_info", "log_warning", "log_error"), FLAG),
    "log_verbose_level": whole(0, 2**32 - 1),
    "log_format": one_of("default", "ISO8601"),
}
_REPOSITORY = "/v2/repository[/{repository}]"
_SYSTEM, _CUDA = "/v2/systemsharedmemory[/region/{region}]", "/v2/cudasharedmemory[/region/{region}]"

SCHEMAS = {
    "Duration": record({"count": COUNT, "ns": COUNT}),
    "ModelStatistics": record(
        {
            "name": TEXT,
            "version": TEXT,
            "last_inference": said("Milliseconds since 1970.", COUNT),
            "inference_count": COUNT,
            "execution_count": COUNT,
            "inference_stats": record({**_OUTCOMES, **_COMPUTE}),
            "batch_stats": list_of(record({"batch_size": COUNT, **_COMPUTE})),
            "response_stats": said("Always empty.", record({})),
            "memory_usage": said("Always empty.", list_of({})),
        }
    ),
    "IndexEntry": record(
        {"name": TEXT},
        {"version": TEXT, "state": one_of("READY", "LOADING", "UNLOADING", "UNAVAILABLE"), "reason": TEXT},
    ),
    "ModelChange": record(
        {},
        {
            "parameters": said(
                "To load: config, and file:<path> in base64. To unload: unload_dependents.",
                map_of({"type": ["string", "integer", "boolean"]}),
            )
        },
    ),
    "LogSettings": record({"log_file": said("Always empty.", TEXT), **_LOGGING}),
    "TraceSettings": record({}, {"trace_level": list_of(one_of("OFF", "TIMESTAMPS"))}),
    "Region": record({"name": TEXT, "key": TEXT, "offset": COUNT, "byte_size": COUNT}),
}

_STATISTICS = {JSON: record({"model_stats": list_of(ref("ModelStatistics"))})}
_INDEX, _CHANGE = {JSON: list_of(ref("IndexEntry"))}, {JSON: ref("ModelChange")}
_LOG, _TRACE, _REGIONS = {JSON: ref("LogSettings")}, {JSON: ref("TraceSettings")}, {JSON: list_of(ref("Region"))}
_READY_ONLY, _LOG_CHANGES = {JSON: record({}, {"ready": FLAG})}, {JSON: record({}, _LOGGING)}
_NEW_REGION = {JSON: record({"key": said("A file in /dev/shm.", TEXT), "byte_size": COUNT}, {"offset": COUNT})}

OPERATIONS = (
    Operation("get", "/v2/models/stats", "getAllStatistics", "The fleet's counts for every model", _STATISTICS),
    Operation("get", f"{MODEL}/stats", "getStatistics", "The fleet's counts for one model", _STATISTICS),
    Operation("post", f"{_REPOSITORY}/index", "listModels", "Each version's state", _INDEX, _READY_ONLY, False),
    Operation("post", f"{_REPOSITORY}/models/{{model}}/load", "load", "Loads or reloads a model", {}, _CHANGE, False),
    Operation("post", f"{_REPOSITORY}/models/{{model}}/unload", "unload", "Unloads a model", {}, _CHANGE, False),
    Operation("get", "/v2/logging", "getLogging", "The log settings", _LOG),
    Operation("post", "/v2/logging", "setLogging", "Changes the fleet's log settings", _LOG, _LOG_CHANGES, False),
    Operation("get", "/v2/trace/setting", "getTrace", "Triton's tracing, which is off", _TRACE),
    Operation("post", "/v2/trace/setting", "setTrace", "Can only leave it off", _TRACE, _TRACE, False),
    Operation("get", f"{MODEL}/trace/setting", "getModelTrace", "Triton's tracing, which is off", _TRACE),
    Operation("post", f"{MODEL}/trace/setting", "setModelTrace", "Can only leave it off", _TRACE, _TRACE, False),
    Operation("get", f"{_SYSTEM}/status", "listSystemMemory", "This gateway's shared-memory regions", _REGIONS),
    Operation("post", f"{_SYSTEM}/register", "registerSystemMemory", "Adds the named region", {}, _NEW_REGION),
    Operation("post", f"{_SYSTEM}/unregister", "unregisterSystemMemory", "Removes the named region, or all"),
    Operation("get", f"{_CUDA}/status", "listCudaMemory", "There are never any CUDA regions", _REGIONS),
    Operation("post", f"{_CUDA}/register", "registerCudaMemory", "Not supported: always 501"),
    Operation("post", f"{_CUDA}/unregister", "unregisterCudaMemory", "Does nothing"),
)
