"""Opens an ONNX Runtime session with the settings and providers that Triton's configuration asks for."""

import os
import re
from pathlib import Path
from typing import Any

from ....schemas.config.formats import GPU_ACCELERATORS
from ....schemas.config.model_config import Config, parameter
from ....schemas.errors import ConfigError, LoadError, missing_extra
from ...shared_weights import open_shared
from ..base import Context
from ..settings import choice, switch, whole_number
from .rewriting import empty_model, rewritten_model

# Importing it would otherwise start a thread, which reports to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    import onnxruntime
except ModuleNotFoundError:
    raise missing_extra("onnxruntime", "cpu") from None

ort: Any = onnxruntime
Provider = tuple[str, dict[str, str]]

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_PRECISIONS = {"FP32": "", "FP16": "trt_fp16_enable", "BF16": "trt_bf16_enable", "INT8": "trt_int8_enable"}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
# Where Triton takes 0 and 1, the runtime's Python side takes only words.
_TENSORRT_SWITCH = re.compile(r".*_enable|trt_(force_|dump_|detailed_|int8_use_|layer_norm_).*")
_CUDA_GRAPHS = ("enable_cuda_graph", "trt_cuda_graph_enable")
_CUDA_CHOICES = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
    "do_copy_in_default_stream": {"0": "0", "1": "1", "false": "0", "true": "1"},
}


class NoProvider(LoadError):
    def __init__(self, provider: str) -> None:
        what = f"a working {provider}, which onnxruntime {ort.__version__} does not have here"
        super().__init__(str(missing_extra(what, "gpu,tensorrt" if provider == TENSORRT else "gpu")))
        self.provider = provider


def session_options(config: Config, threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = whole_number(config, "intra_op_thread_count") or threads
    options.inter_op_num_threads = whole_number(config, "inter_op_thread_count") or threads
    modes = {"0": ort.ExecutionMode.ORT_SEQUENTIAL, "1": ort.ExecutionMode.ORT_PARALLEL}
    options.execution_mode = choice(config, "execution_mode", modes, modes["0"])
    level = config["optimization"].get("graph", {}).get("level")
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS.get(level, "ORT_ENABLE_ALL"))
    options.enable_cpu_mem_arena = switch(config, "enable_mem_arena", True)
    options.enable_mem_pattern = switch(config, "enable_mem_pattern", True)
    if switch(config, name := "session.use_device_allocator_for_initializers", False):
        options.add_session_config_entry(name, "1")
    # Threads that spin on after a run take the cores from the gateway and the broker.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Within a run they spin only briefly, or two busy models would each have half the rate that their cores can give.
    for pool in ("intra", "inter"):
        options.add_session_config_entry(f"session.{pool}_op.spin_duration_us", "50")
    # Its errors reach the caller, and are logged once, by us.
    options.log_severity_level = 4
    return options


def run_options(config: Config) -> Any:
    options = ort.RunOptions()
    if devices := parameter(config, name := "memory.enable_memory_arena_shrinkage"):
        if not re.fullmatch(r"[cg]pu:\d+(;[cg]pu:\d+)*", devices):
            raise ConfigError(f"parameters.{name}", f"must be such as 'cpu:0' or 'cpu:0;gpu:0', not {devices!r}")
        options.add_run_config_entry(name, devices)
    options.log_severity_level = 4
    return options


def accelerators_in(config: Config) -> list[Config]:
    return config["optimization"].get("execution_accelerators", {}).get("gpu_execution_accelerator", [])


def gpu_providers(config: Config) -> list[Provider]:
    """The GPU's providers in order of preference: CUDA takes the nodes that TensorRT cannot."""
    cuda = {name: value for name, words in _CUDA_CHOICES.items() if (value := choice(config, name, words, ""))}
    cuda |= {"gpu_mem_limit": str(limit)} if (limit := whole_number(config, "gpu_mem_limit")) else {}
    providers: list[Provider] = []
    for index, accelerator in enumerate(accelerators_in(config)):
        field, written = f"{GPU_ACCELERATORS}[{index}]", accelerator["parameters"]
        if any(written.get(name, "0").lower() not in ("0", "false") for name in _CUDA_GRAPHS):
            raise ConfigError(f"{field}.parameters", "CUDA graphs are not supported: batches' addresses change")
        if accelerator["name"] == "tensorrt":
            providers.append((TENSORRT, _tensorrt_options(field, written)))
        elif accelerator["name"] == "cuda":
            cuda |= {name: _CUDA_CHOICES.get(name, {}).get(value, value) for name, value in written.items()}
        else:
            raise ConfigError(f"{field}.name", f"must be 'tensorrt' or 'cuda', not {accelerator['name']!r}")
    return [*providers, (CUDA, cuda)]


def _tensorrt_options(field: str, written: dict[str, str]) -> dict[str, str]:
    options = {}
    for name, value in written.items():
        name = _TENSORRT_NAMES.get(name, name)
        if name == "precision_mode":
            if value not in _PRECISIONS:
                raise ConfigError(f"{field}.parameters", f"precision_mode must be one of {', '.join(_PRECISIONS)}")
            options |= {_PRECISIONS[value]: "True"} if _PRECISIONS[value] else {}
        elif not name.startswith("trt_"):
            raise ConfigError(f"{field}.parameters", f"TensorRT has no option {name!r}")
        else:
            options[name] = {"0": "False", "1": "True"}.get(value, value) if _TENSORRT_SWITCH.fullmatch(name) else value
    return options


def open_session(path: Path, options: Any, providers: list[Provider]) -> Any:
    """Opens a session with every provider asked for, or raises. The runtime would drop those that do not work."""
    ort.disable_telemetry_events()
    _require(providers, ort.get_available_providers())
    # A model with external weights is a folder.
    path = path / "model.onnx" if path.is_dir() else path
    try:
        if rewritten := rewritten_model(path):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        source = rewritten or str(path)
        session = ort.InferenceSession(source, options, providers=[*providers, (CPU, {})], enable_fallback=0)
    except Exception as error:
        raise LoadError(f"ONNX Runtime cannot load {path}: {error}") from None
    session.disable_fallback()
    _require(providers, session.get_providers())
    return session


def open_on_cpu(config: Config, context: Context) -> Any:
    """Opens the model. Several instances map one copy of it, which is optimized and has its weights packed."""
    path = context.model_file(config)

    def write(folder: Path) -> None:
        options = session_options(config, context.threads)
        options.optimized_model_filepath = str(folder / "model.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
        open_session(path, options, [])

    def read(folder: Path) -> Any:
        options = session_options(config, context.threads)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return open_session(folder, options, [])

    settings = [ascii(path), ort.__version__, config["optimization"]]
    shared = context.has_peers and open_shared(context.version_folder, settings, write, read)
    return shared or open_session(path, session_options(config, context.threads), [])


def warm_up() -> None:
    """Has the runtime build its tables of kernels, as it does for a first session. It starts no thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    ort.InferenceSession(empty_model(), options, providers=[CPU])


def _require(providers: list[Provider], working: list[str]) -> None:
    # CUDA first, since TensorRT needs it.
    for name, _ in reversed(providers):
        if name not in working:
            raise NoProvider(name)
