"""What is known about each built-in backend without importing it."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from .model_config import PYTHON_BACKEND, Config, backend_of


class Devices(Enum):
    CPU = 1
    GPU = 2
    EITHER = 3


class Format(NamedTuple):
    backend: str
    # The files that it loads, each with its platform. The first that is there is taken.
    files: dict[str, str]
    # How many of them, from the first, tell the backend of a model that names none.
    telling: int = 1
    devices: Devices = Devices.EITHER
    # The `parameters` that it reads. None where they all go to the model.
    parameters: frozenset[str] | None = None
    # Fields that it honours and other backends ignore.
    fields: frozenset[str] = frozenset()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


GPU_ACCELERATORS = "optimization.execution_accelerators.gpu_execution_accelerator"
_GENERATING = _names("model guard default_max_tokens max_tokens_limit orphan_settle_seconds check_plain_producers")
_OUTSIDE_ENGINE = _GENERATING | _names(
    "base_url api_key_variable max_concurrency metrics_url startup_timeout tenants_share_cache image_hosts"
)
# In the order in which Triton tries them on a model that names neither backend nor platform.
_FORMATS = (
    Format(
        "tensorflow",
        {"model.savedmodel": "tensorflow_savedmodel"},
        parameters=_names("TF_NUM_INTRA_THREADS TF_NUM_INTER_THREADS TF_GRAPH_TAG TF_SIGNATURE_DEF TF_INIT_OPS_FILE"),
    ),
    Format(
        "tensorrt",
        {"model.plan": "tensorrt_plan", "model.onnx": "tensorrt_plan"},
        devices=Devices.GPU,
        parameters=_names(
            "trt_profile_min_shapes trt_profile_opt_shapes trt_profile_max_shapes trt_max_workspace_size"
        ),
        fields=_names("instance_group.profile cc_model_filenames input.is_shape_tensor output.is_shape_tensor"),
    ),
    Format(
        "onnxruntime",
        {"model.onnx": "onnxruntime_onnx"},
        parameters=_names(
            "intra_op_thread_count inter_op_thread_count execution_mode enable_mem_arena enable_mem_pattern "
            "memory.enable_memory_arena_shrinkage session.use_device_allocator_for_initializers "
            "cudnn_conv_algo_search gpu_mem_limit arena_extend_strategy do_copy_in_default_stream"
        ),
        fields=_names(f"optimization.graph {GPU_ACCELERATORS}"),
    ),
    Format(
        "openvino",
        dict.fromkeys(
            [f"model.{kind}" for kind in ("xml", "onnx", "pdmodel", "saved_model", "savedmodel", "tflite")], ""
        ),
        devices=Devices.CPU,
        parameters=_names(
            "PERFORMANCE_HINT INFERENCE_NUM_THREADS HINT_BF16 RESHAPE_IO_LAYERS ENABLE_BATCH_PADDING "
            "SKIP_OV_DYNAMIC_BATCHSIZE CPU_EXTENSION_PATH TARGET_DEVICE"
        ),
    ),
    Format(
        "pytorch",
        {"model.pt": "pytorch_libtorch", "model.pt2": "torch_aoti"},
        telling=2,
        parameters=_names(
            "INFERENCE_MODE DISABLE_OPTIMIZED_EXECUTION DISABLE_CUDNN ENABLE_JIT_EXECUTOR ENABLE_JIT_PROFILING "
            "ENABLE_TENSOR_FUSER ENABLE_CACHE_CLEANING INTRA_OP_THREAD_COUNT INTER_OP_THREAD_COUNT"
        ),
    ),
    Format("python", {"model.py": ""}),
    Format("function", {"app.py": ""}, telling=0, parameters=frozenset()),
    Format(
        "llm",
        {},
        parameters=_GENERATING
        | _names("revision dtype max_model_len kv_cache_tokens block_size max_batch_tokens max_sequences")
        | _names("precision prefix_cache use_generation_config allow_pickle"),
    ),
    Format("hub", {}, parameters=_names("kind precision max_batch_size trust_remote_code allow_pickle")),
    Format("openai", {}, devices=Devices.CPU, parameters=_OUTSIDE_ENGINE),
    Format("vllm", {}, parameters=_OUTSIDE_ENGINE | {"GPU_DEVICE_IDS"}),
    Format(
        "fil",
        dict.fromkeys(("xgboost.json", "xgboost.ubj", "xgboost.model", "model.txt", "checkpoint.tl"), ""),
        telling=0,
        devices=Devices.CPU,
        parameters=_names("model_type output_class is_classifier predict_proba threshold cpu_nthread"),
    ),
)
FORMATS = {known.backend: known for known in _FORMATS}
# By platform.
BACKEND_OF = {
    **{platform: known.backend for known in _FORMATS for platform in known.files.values() if platform},
    **{backend: backend for backend in FORMATS},
}
# By the name of a file.
TELLING_FILES = {name: known.backend for known in _FORMATS for name in list(known.files)[: known.telling]}


def choose_file(config: Config, exists: Callable[[str], bool]) -> str:
    """The configured file. Where that is one of its backend's usual ones and is missing, another of those."""
    written = config["default_model_filename"]
    is_built_in = config["backend"] in FORMATS and PYTHON_BACKEND not in config.get("parameters", ())
    usual = list(FORMATS[config["backend"]].files) if is_built_in else []
    if not usual or (written and written not in usual):
        return written
    choices = [written, *usual] if written else usual
    return next(filter(exists, choices), choices[0])


def devices_of(config: Config) -> Devices:
    if (backend := backend_of(config)) == "tensorrt" and config["default_model_filename"].endswith(".onnx"):
        # Without a GPU, ONNX Runtime can run it.
        return Devices.EITHER
    return FORMATS[backend].devices if backend in FORMATS else Devices.EITHER
