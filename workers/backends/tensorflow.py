"""TensorFlow SavedModels. They run in a session, as in Triton, which suits the exports of TensorFlow 1 and 2 alike."""

import importlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...schemas.config.model_config import Config, blank_tensor, parameter
from ...schemas.config.ragged import targets
from ...schemas.config.sequences import model_tensors
from ...schemas.errors import ConfigError, LoadError, missing_extra, quoted
from ...schemas.text import decode_text
from ...schemas.wire.arrays import Array, datatype_of
from .base import Context
from .declared import Declared, complete_config, require_ranks
from .joined import Arrays, JoinedBackend
from .settings import whole_number

# A gs:// path in a graph would otherwise make TensorFlow ask the cloud's metadata server for credentials.
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
# Its errors reach the caller, and are logged once, by us.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
logging.getLogger("tensorflow").setLevel(logging.ERROR)

try:
    tf: Any = importlib.import_module("tensorflow")
except ModuleNotFoundError:
    raise missing_extra("tensorflow", "tensorflow") from None

_DEFAULT_SIGNATURE = "serving_default"
_KERAS_EXPORT = "Keras writes one with model.export(), and not with model.save()"
# TensorFlow aborts the process when it cannot start a thread.
_MAX_THREADS = 1024
_SELECTING = re.compile(r"Where|ListDiff|DynamicPartition|(NonMaxSuppression|Unique)\w*")


class TensorFlowBackend(JoinedBackend):
    # Any variable or table may be written to.
    may_keep_state = True

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        path = _model_folder(config, context)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=_session_options(config, context))
        signature = _choose_signature(config, _load(self._session, path, parameter(config, "TF_GRAPH_TAG") or "serve"))
        _restore_keras_variables(self._session)
        _run_init_ops(self._session, config, context)
        graph = self._session.graph
        self._inputs, self._outputs = (
            {name: graph.get_tensor_by_name(info.name) for name, info in infos.items() if info.name}
            for infos in (signature.inputs, signature.outputs)
        )
        _complete(config, _declared(signature.inputs, self._inputs), _declared(signature.outputs, self._outputs))

    def selecting_operators(self) -> set[str]:
        graph = self._session.graph_def
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        return {node.op for node in nodes if _SELECTING.fullmatch(node.op)}

    def run(self, batch: Arrays) -> dict[str, Array]:
        # A variable that is assigned an input shares its memory, which is ours only until the request is answered.
        copies = "sequence_batching" in self.config
        feeds = {self._inputs[name]: array.copy() if copies else array for name, array in batch.inputs.items()}
        try:
            values = self._session.run([self._outputs[name] for name in batch.output_names], feeds)
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError(_reason(error)) from None
        except tf.errors.OpError as error:
            raise RuntimeError(_reason(error)) from None
        # A scalar does not come as an array, and numpy's own strings would lose their trailing zeros.
        arrays = [np.asarray(value, object if isinstance(value, bytes) else None) for value in values]
        return dict(zip(batch.output_names, arrays, strict=True))

    def close(self) -> None:
        self._session.close()


def _session_options(config: Config, context: Context) -> Any:
    options = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=_threads(config, "TF_NUM_INTRA_THREADS") or context.threads,
        inter_op_parallelism_threads=_threads(config, "TF_NUM_INTER_THREADS") or context.threads,
        # A graph may name devices that only the machine that trained it had.
        allow_soft_placement=True,
    )
    options.gpu_options.allow_growth = True
    slot = context.slot
    if slot.kind == "GPU" and slot.device < len(tf.config.list_physical_devices("GPU")):
        options.gpu_options.visible_device_list = str(slot.device)
    elif slot.kind != "MODEL":
        options.device_count["GPU"] = 0
        if slot.kind == "GPU":
            why = f"TensorFlow does not see GPU {slot.device}; it needs CUDA: pip install 'tensorflow[and-cuda]'"
            context.fall_back_to_cpu(LoadError(why))
    return options


def _threads(config: Config, name: str) -> int:
    if (count := whole_number(config, name)) > _MAX_THREADS:
        raise ConfigError(f"parameters.{name}", f"must be at most {_MAX_THREADS}, not {count}")
    return count


def _model_folder(config: Config, context: Context) -> Path:
    try:
        return context.model_file(config)
    except LoadError as error:
        names = [file.name for file in (context.folder / str(context.version)).glob("*")]
        if "saved_model.pb" in names:
            raise LoadError(f"{error}; move saved_model.pb and its folders into it") from None
        if any(name.endswith((".keras", ".h5")) for name in names):
            raise LoadError(f"{error}; {_KERAS_EXPORT}") from None
        raise


def _load(session: Any, path: Path, tag: str) -> Any:
    """Loads the graph with this tag into the session, and returns its signatures."""
    if not tf.saved_model.contains_saved_model(str(path)):
        raise LoadError(f"{path} is not a SavedModel, which is a folder with a saved_model.pb in it; {_KERAS_EXPORT}")
    try:
        return tf.compat.v1.saved_model.load(session, tag.split(","), str(path)).signature_def
    except Exception as error:
        reason = _reason(error)
    if reason.startswith("MetaGraphDef associated with tags"):
        if "available tags '[]'" in reason:
            raise LoadError(f"{path} holds no graph; its saved_model.pb is empty")
        raise ConfigError("parameters.TF_GRAPH_TAG", reason.partition(" To inspect")[0])
    raise LoadError(f"TensorFlow cannot load {path}: {reason}")


def _restore_keras_variables(session: Any) -> None:
    """Gives their values to the variables of a Keras 3 model that `tf.saved_model.save` wrote.

    Its graph computes with one set of variables, and restores only copies whose initializers read those.
    """
    pairs = [
        (operation.inputs[1].op.inputs[0], operation.inputs[0], operation.inputs[1].dtype)
        for operation in session.graph.get_operations()
        if operation.type == "AssignVariableOp" and operation.inputs[1].op.name.endswith("/Initializer/ReadVariableOp")
    ]
    if not pairs:
        return
    with session.graph.as_default():
        is_set = session.run([[tf.raw_ops.VarIsInitializedOp(resource=one) for one in pair[:2]] for pair in pairs])
        assignments = [
            tf.raw_ops.AssignVariableOp(resource=used, value=tf.raw_ops.ReadVariableOp(resource=copy, dtype=dtype))
            for (used, copy, dtype), (has_value, is_restored) in zip(pairs, is_set, strict=True)
            if is_restored and not has_value
        ]
    session.run(assignments)


def _choose_signature(config: Config, signatures: Any) -> Any:
    names = sorted(name for name in signatures if not name.startswith("__saved_model_"))
    if not names:
        raise LoadError("the SavedModel has no signature; export it with tf.saved_model.save(..., signatures=...)")
    name = parameter(config, "TF_SIGNATURE_DEF") or (names[0] if len(names) == 1 else _DEFAULT_SIGNATURE)
    if name not in names:
        raise ConfigError("parameters.TF_SIGNATURE_DEF", f"the model has no signature {quoted(name)}, only {names}")
    return signatures[name]


def _run_init_ops(session: Any, config: Config, context: Context) -> None:
    if not (name := parameter(config, "TF_INIT_OPS_FILE")):
        return
    path = context.folder / str(context.version) / name
    try:
        match json.loads(decode_text((path if path.exists() else context.folder / name).read_bytes(), name)):
            case {"init_ops": [*operations]}:
                session.run(operations)
            case _:
                raise ValueError('it must hold {"init_ops": [names of operations]}')
    except (OSError, ValueError, TypeError, tf.errors.OpError) as error:
        raise ConfigError("parameters.TF_INIT_OPS_FILE", f"cannot run {quoted(name)}: {_reason(error)}") from None


def _declared(infos: Any, tensors: dict[str, Any]) -> list[Declared]:
    declared = []
    for name in sorted(infos):
        if name not in tensors:
            # It is sparse or ragged, and so made of several tensors.
            declared.append(Declared(name, None, None))
            continue
        # A signature that leaves a shape out looks like a scalar's.
        shape = tf.TensorShape(infos[name].tensor_shape) if infos[name].tensor_shape.dim else tensors[name].shape
        dims = None if shape.rank is None else [-1 if size is None else size for size in shape.as_list()]
        declared.append(Declared(name, _datatype(tensors[name].dtype.base_dtype), dims))
    return declared


def _datatype(dtype: Any) -> str | None:
    try:
        return datatype_of(np.dtype(dtype.as_numpy_dtype))
    except (TypeError, KeyError):
        return None


def _complete(config: Config, inputs: list[Declared], outputs: list[Declared]) -> None:
    """Adds what Triton allows a TensorFlow model: inputs listed in part, and dims [1] for a scalar."""
    if config["input"]:
        known = model_tensors(config, "input") | targets(config, "batch_input")
        config["input"] += [blank_tensor("input", tensor.name) for tensor in inputs if tensor.name not in known]
    dims = {"input": {t.name: t.dims for t in inputs}, "output": {t.name: t.dims for t in outputs}}
    for side in dims:
        for entry in config[side]:
            if dims[side].get(entry["name"]) == [] and entry["dims"] == [1]:
                entry.setdefault("reshape", {"shape": []})
    complete_config(config, inputs, outputs)
    require_ranks(config, inputs, outputs)


def _reason(error: Any) -> str:
    """An error's own message, without the stack trace and advice that TensorFlow wraps it in."""
    while isinstance(error, tf.errors.OpError) and isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    return " ".join(str(getattr(error, "message", error)).split())


BACKEND = TensorFlowBackend
