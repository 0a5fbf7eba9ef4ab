"""What becomes of each field of Triton's ModelConfig here: it is honoured, ignored or unsupported.

A path leaves out list positions and map keys. An ignored or unsupported message stands for all that is in it. Honoured
fields are listed one by one, so that a field which Triton adds is never taken for one.
"""

from collections.abc import Container, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from ..wire.generation import generates_text
from .formats import BACKEND_OF, FORMATS, Devices
from .hub import SOURCE
from .model_config import (
    ANY_ROWS,
    DEFAULT_BATCH_SIZE,
    HANG_LIMIT,
    LOAD_LIMIT,
    NO_AUTO_COMPLETE,
    PINNED,
    PYTHON_BACKEND,
    Config,
    backend_of,
    is_ensemble,
    runs_python,
)
from .padding import CUT_OUTPUTS, MAX_TOKENS, PAD_INPUTS
from .sequences import COUNTS, SAVE_STATE


class Treatment(StrEnum):
    HONOURED = "honoured"
    IGNORED = "ignored"
    UNSUPPORTED = "unsupported"


class Finding(NamedTuple):
    # With list positions, such as `input[1].dims`.
    field: str
    treatment: Treatment
    why: str = ""


_QUEUE_POLICY = "timeout_action default_timeout_microseconds allow_timeout_override max_queue_size"
_HONOURED_IN = {
    "": "name platform backend max_batch_size default_model_filename parameters model_repository_agents",
    "version_policy": "all latest.num_versions specific.versions",
    "input": "name data_type format dims reshape.shape allow_ragged_batch optional",
    "output": "name data_type dims reshape.shape label_filename",
    "batch_input": "kind target_name data_type source_input",
    "batch_output": "kind target_name source_input",
    "dynamic_batching": "preferred_batch_size max_queue_delay_microseconds preserve_ordering priority_levels "
    "default_priority_level",
    "dynamic_batching.default_queue_policy": _QUEUE_POLICY,
    "dynamic_batching.priority_queue_policy": _QUEUE_POLICY,
    "sequence_batching": "max_sequence_idle_microseconds iterative_sequence control_input.name",
    "sequence_batching.direct": "max_queue_delay_microseconds minimum_slot_utilization",
    "sequence_batching.oldest": "max_candidate_sequences preferred_batch_size max_queue_delay_microseconds "
    "preserve_ordering",
    "sequence_batching.control_input.control": "kind int32_false_true fp32_false_true bool_false_true data_type",
    "sequence_batching.state": "input_name output_name data_type dims",
    "sequence_batching.state.initial_state": "name data_type dims zero_data data_file",
    "ensemble_scheduling.step": "model_name model_version input_map output_map",
    "instance_group": "name kind count gpus",
    "instance_group.rate_limiter": "priority resources.name resources.global resources.count",
    "model_warmup": "name batch_size count",
    "model_warmup.inputs": "data_type dims zero_data random_data input_data_file",
    "model_transaction_policy": "decoupled",
    "response_cache": "enable",
}
HONOURED = {f"{parent}.{name}".lstrip(".") for parent, names in _HONOURED_IN.items() for name in names.split()}

_FOR_TENSORRT = "only TensorRT uses it"
_ALWAYS_PINNED = "the backend decides what it stages in pinned memory"
NO_BATCH_STRATEGY = "custom batching libraries are not loaded, so requests that it keeps apart would be joined"
_NO_TURNS = "a text generator runs without a pause, so it cannot take turns"
_LINEAR = "tensors are always row-major"
_OWN_STATE_BUFFERS = "each step's state is a new tensor"
IGNORED = {
    "input.is_shape_tensor": _FOR_TENSORRT,
    "output.is_shape_tensor": _FOR_TENSORRT,
    "optimization.graph": "only ONNX Runtime has levels of optimization",
    "optimization.priority": "CUDA streams have no priorities",
    "optimization.cuda": "CUDA graphs and stream settings are not used",
    "optimization.execution_accelerators.gpu_execution_accelerator": "only ONNX Runtime has a choice of providers",
    "optimization.execution_accelerators.cpu_execution_accelerator": 'for OpenVINO, set backend: "openvino"',
    "optimization.input_pinned_memory.enable": _ALWAYS_PINNED,
    "optimization.output_pinned_memory.enable": _ALWAYS_PINNED,
    "optimization.gather_kernel_buffer_threshold": "batches are gathered on the CPU",
    "optimization.eager_batching": "on a GPU, a full batch always starts early",
    "sequence_batching.state.use_same_buffer_for_input_output": _OWN_STATE_BUFFERS,
    "sequence_batching.state.use_growable_memory": _OWN_STATE_BUFFERS,
    "ensemble_scheduling.step.model_namespace": "a name means the same model in every repository",
    "ensemble_scheduling.max_inflight_requests": "each step's own queue is the limit",
    "instance_group.secondary_devices": "no deep learning accelerator is used",
    "instance_group.profile": _FOR_TENSORRT,
    "instance_group.host_policy": "instances are not bound to cores or NUMA nodes",
    "cc_model_filenames": _FOR_TENSORRT,
    "metric_tags": "metrics carry no labels from the configuration",
    "model_operations": "libraries of custom operations are not loaded",
    "model_metrics": "histograms have fixed buckets",
}
# Ignoring one of these could change an answer.
UNSUPPORTED = {
    "runtime": "no compiled library is loaded, and model.py must be in the backend's folder under --backend-directory",
    "input.is_non_linear_format_io": _LINEAR,
    "output.is_non_linear_format_io": _LINEAR,
    "instance_group.passive": "every instance takes requests",
}

_MAPS_OF_MESSAGES = ("dynamic_batching.priority_queue_policy", "model_warmup.inputs")
_PARENTS = {
    path[:at] for path in (*HONOURED, *IGNORED, *UNSUPPORTED) for at, letter in enumerate(path) if letter == "."
}
# An enumeration that is left out reads as its first value.
_UNWRITTEN = ("TYPE_INVALID", "FORMAT_NONE", "KIND_AUTO", "PRIORITY_DEFAULT")


def classify(config: Config) -> Iterator[Finding]:
    """Says of each field that is set whether it is honoured, ignored or unsupported."""
    for field, path in _set_fields(config, "", ""):
        if path == "parameters":
            yield from (_classify_parameter(config, name) for name in config["parameters"])
        elif path == "model_repository_agents":
            yield from (_classify_agent(index, agent) for index, agent in enumerate(config[path]["agents"]))
        elif path == "runtime" and config[path] == "model.py" and PYTHON_BACKEND in config["parameters"]:
            yield Finding(field, Treatment.HONOURED)
        elif path == "runtime" and _is_usual_runtime(config):
            yield Finding(field, Treatment.IGNORED, "it names the backend's usual runtime")
        elif why := _why_unsupported(config, path):
            yield Finding(field, Treatment.UNSUPPORTED, why)
        elif why := _why_ignored(config, path):
            yield Finding(field, Treatment.IGNORED, why)
        else:
            yield Finding(field, Treatment.HONOURED)


def zeros_taken_as_unset(written: Config, paths: Container[str]) -> Iterator[tuple[str, str]]:
    """Each field among `paths` that is written as 0 and gets its default, with what it then means."""
    fields = [
        (f"{name}[{index}].count", entry["count"], meaning)
        for name, meaning in (("instance_group", "one instance"), ("model_warmup", "one run"))
        for index, entry in enumerate(written[name])
    ]
    idle = "max_sequence_idle_microseconds"
    fields.append((f"sequence_batching.{idle}", written.get("sequence_batching", {}).get(idle), "one second"))
    candidates = written.get("sequence_batching", {}).get("oldest", {}).get("max_candidate_sequences")
    fields.append(("sequence_batching.oldest.max_candidate_sequences", candidates, "max_batch_size"))
    return ((field, f"0 means {meaning}") for field, n, meaning in fields if n == 0 and field in paths)


def _set_fields(message: Config, field_prefix: str, path_prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in message.items():
        field, path = field_prefix + name, path_prefix + name
        if path not in _PARENTS:
            if _is_set(path, value):
                yield field, path
            continue
        if path in _MAPS_OF_MESSAGES:
            value = list(value.values())
        members = {f"{field}[{i}]": v for i, v in enumerate(value)} if isinstance(value, list) else {field: value}
        for place, member in members.items():
            # An empty `dynamic_batching {}` has a meaning too.
            yield from list(_set_fields(member, f"{place}.", f"{path}.")) or [(place, path)]


def _is_set(path: str, value: Any) -> bool:
    if path == "model_repository_agents":
        return bool(value.get("agents"))
    return path == "version_policy.all" or (bool(value) and value not in _UNWRITTEN)


def _is_usual_runtime(config: Config) -> bool:
    backend = _backend_named(config)
    if not backend:
        # It is checked again once the model's files have told its backend.
        return config["runtime"].removeprefix("libtriton_").removesuffix(".so") in FORMATS
    return config["runtime"] == ("model.py" if backend == "vllm" else f"libtriton_{backend}.so")


def _backend_named(config: Config) -> str:
    return config["backend"] or BACKEND_OF.get(config["platform"], "")


def _why_unsupported(config: Config, path: str) -> str | None:
    if path == "cc_model_filenames" and _backend_named(config) in ("onnxruntime", "pytorch", "tensorflow"):
        is_on_cpu = {group["kind"] for group in config["instance_group"]} == {"KIND_CPU"}
        return None if is_on_cpu else "only TensorRT chooses its file by the GPU; use default_model_filename"
    return UNSUPPORTED.get(path)


def _why_ignored(config: Config, path: str) -> str | None:
    known = FORMATS.get(backend_of(config))
    if path not in HONOURED and path not in _PARENTS and not (known and path in known.fields):
        return IGNORED.get(path, "it is newer than this release of inferfleet")
    if known and known.devices is Devices.CPU and path in ("instance_group.kind", "instance_group.gpus"):
        asks_for_gpu = any(group["kind"] == "KIND_GPU" or group["gpus"] for group in config["instance_group"])
        return f"the {known.backend} backend runs on the CPU" if asks_for_gpu else None
    if is_ensemble(config) and path == "default_model_filename":
        return "an ensemble has no model file"
    if path.startswith("instance_group.rate_limiter") and (is_ensemble(config) or generates_text(config)):
        return "an ensemble's steps are limited, not the ensemble" if is_ensemble(config) else _NO_TURNS
    if runs_python(config) and path.startswith(("batch_input", "batch_output")):
        return "a Python model is given each request by itself"
    if config.get("sequence_batching", {}).get("iterative_sequence") and _holds_a_batch_back(config, path):
        return "an iterative model runs what it has, without waiting"
    # Where tensors are left out, a backend may still infer max_batch_size.
    never_batches = not config["max_batch_size"] and config["input"] and config["output"]
    if never_batches and path == "dynamic_batching.max_queue_delay_microseconds":
        return "with max_batch_size 0 there is no batch to wait for"
    return None


def _holds_a_batch_back(config: Config, path: str) -> bool:
    if path == "sequence_batching.oldest.preferred_batch_size":
        return config["sequence_batching"]["oldest"]["preferred_batch_size"] != [config["max_batch_size"]]
    return path.endswith((".max_queue_delay_microseconds", ".minimum_slot_utilization"))


def _classify_agent(index: int, agent: Config) -> Finding:
    why = ""
    if agent["name"] != "checksum":
        why = "only checksum is built in, so no agent would verify or convert the model's files"
    elif not all(key.lower().startswith("md5:") for key in agent["parameters"]):
        why = "each key of the checksum agent must be MD5:<path>"
    return Finding(
        f"model_repository_agents.agents[{index}]", Treatment.UNSUPPORTED if why else Treatment.HONOURED, why
    )


def _classify_parameter(config: Config, name: str) -> Finding:
    if name == "TRITON_BATCH_STRATEGY_PATH":
        return Finding(f"parameters.{name}", Treatment.UNSUPPORTED, NO_BATCH_STRATEGY)
    why = _why_unread(config, name)
    return Finding(f"parameters.{name}", Treatment.IGNORED if why else Treatment.HONOURED, why)


def _why_unread(config: Config, name: str) -> str:
    if name in (HANG_LIMIT, LOAD_LIMIT, ANY_ROWS, DEFAULT_BATCH_SIZE, NO_AUTO_COMPLETE, PYTHON_BACKEND, SOURCE):
        return ""
    if name in (PAD_INPUTS, CUT_OUTPUTS, MAX_TOKENS, PINNED):
        return ""
    if name in (SAVE_STATE, *COUNTS):
        return "" if "sequence_batching" in config else "it is for models with sequence_batching"
    if name.startswith("inferfleet_"):
        return "inferfleet has no such parameter"
    if is_ensemble(config):
        return "an ensemble does not read it"
    if (known := FORMATS.get(backend_of(config))) and known.parameters is not None:
        return "" if name in known.parameters else f"the {known.backend} backend does not read it"
    if name == "FORCE_CPU_ONLY_INPUT_TENSORS" and config["parameters"][name]["string_value"] != "yes":
        return "inputs are always on the CPU"
    # A Python model gets the others, in `model_config`, and so does another package's backend.
    return ""
