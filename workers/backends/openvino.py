"""OpenVINO, on the CPU."""

import importlib
import re
import sys
from typing import Any

import numpy as np

from ...schemas.config.model_config import Config, blank_tensor, datatype_of, may_infer_batching, model_dims, parameter
from ...schemas.config.ragged import ragged_inputs, targets
from ...schemas.config.sequences import controls_of, model_tensors, slots_of
from ...schemas.errors import ConfigError, LoadError, invalid, missing_extra
from ...schemas.wire.arrays import Array, dtype_of
from .base import Context
from .declared import Declared, complete_config, require_ranks
from .joined import Arrays, JoinedBackend
from .settings import choice, switch, whole_number

# Importing openvino imports its model converter, which reports that over the network. It does without both.
_modules: dict[str, Any] = sys.modules
_modules.setdefault("openvino_telemetry", None)
_modules.setdefault("openvino.tools.ovc", None)

try:
    ov: Any = importlib.import_module("openvino")
except ModuleNotFoundError:
    raise missing_extra("openvino", "openvino") from None

_TYPES = {
    **{f"INT{bits}": getattr(ov.Type, f"i{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(ov.Type, f"u{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(ov.Type, f"f{bits}") for bits in (16, 32, 64)},
    "BF16": ov.Type.bf16,
    "BOOL": ov.Type.boolean,
    "BYTES": ov.Type.string,
}
_SIDES = ("input", "output")
_SELECTING = {"NonZero", "Unique", "NonMaxSuppression", "MulticlassNms", "MatrixNms", "NMSRotated", "GenerateProposals"}
_HINTS = {"LATENCY": "LATENCY", "THROUGHPUT": "THROUGHPUT", "CUMULATIVE_THROUGHPUT": "THROUGHPUT"}


class OpenVinoBackend(JoinedBackend):
    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        properties, path, core = _properties(config, context), context.model_file(config), _open_core(config)
        has_sequences = "sequence_batching" in config
        written_slots = slots_of(config) if has_sequences else 0
        try:
            model = _with_configured_types(config, core.read_model(path))
            _reshape_inputs(config, model)
            # Where this is not 0, every batch is filled up to that many rows.
            self._padded_rows = _fit_batch(config, model)
            self._inputs, self._outputs = (_declared(config, model, side, self._padded_rows) for side in _SIDES)
            _complete(config, model, self._inputs, self._outputs)
            self._request = core.compile_model(model, "CPU", properties).create_infer_request()
        except RuntimeError as error:
            raise LoadError(f"OpenVINO cannot load {path}: {_reason(error)}") from None
        # Variables hold what earlier inputs have left, so they last for one batch, or for one sequence.
        has_variables = bool(self._request.query_state())
        self.may_keep_state = has_variables and has_sequences
        self._resets_each_batch = has_variables and not has_sequences
        self._resets_each_sequence = self.may_keep_state and slots_of(config) == 1
        if has_variables and written_slots > 1 and not controls_of(config):
            raise ConfigError(
                "sequence_batching",
                f"{written_slots} sequences would share the model's variables; give an instance one slot, "
                "or the model control inputs",
            )
        self._operators = {operation.get_type_name() for operation in model.get_ops()}

    def selecting_operators(self) -> set[str]:
        return self._operators & _SELECTING

    def run(self, batch: Arrays) -> dict[str, Array]:
        rows = len(next(iter(batch.inputs.values()))) if self._padded_rows else 0
        try:
            if self._resets_each_batch:
                self._request.reset_state()
            for index, (name, *_) in enumerate(self._inputs):
                array = batch.inputs[name]
                if array.dtype == object and any(value.endswith(b"\0") for value in array.flat):
                    raise invalid(f"input '{name}' has a string that ends in a zero byte, which OpenVINO would drop")
                if rows < self._padded_rows:
                    # The last row is one that the model accepts, which zeros may not be.
                    array = array[np.minimum(np.arange(self._padded_rows), rows - 1)]
                _write(self._request.get_input_tensor(index), array)
            # With one thread, infer() loses an operation's error and leaves the last caller's outputs in place.
            self._request.start_async()
            self._request.wait()
        except RuntimeError as error:
            raise RuntimeError(_reason(error)) from None
        outputs = {
            name: _read(self._request.get_output_tensor(index), datatype)
            for index, (name, datatype, *_) in enumerate(self._outputs)
            if name in batch.output_names
        }
        return {name: array[:rows] for name, array in outputs.items()} if self._padded_rows else outputs

    def end_sequence(self, sequence_id: int | str, reason: str) -> None:
        if self._resets_each_sequence:
            self._request.reset_state()


def _open_core(config: Config) -> Any:
    core = ov.Core()
    if extension := parameter(config, "CPU_EXTENSION_PATH"):
        try:
            core.add_extension(extension)
        except RuntimeError as error:
            raise ConfigError("parameters.CPU_EXTENSION_PATH", _reason(error)) from None
    return core


def _properties(config: Config, context: Context) -> dict[str, Any]:
    choice(config, "TARGET_DEVICE", {"CPU": None, "AUTO": None}, None)
    # Left alone, it computes in 16 bits wherever the processor can.
    precision = {"INFERENCE_PRECISION_HINT": "bf16"} if switch(config, "HINT_BF16", False) else {}
    return {
        **(precision or {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}),
        "PERFORMANCE_HINT": choice(config, "PERFORMANCE_HINT", _HINTS, "LATENCY"),
        # It uses no more than there are cores, and takes only a 32-bit number.
        "INFERENCE_NUM_THREADS": min(whole_number(config, "INFERENCE_NUM_THREADS") or context.threads, 1 << 16),
        # An instance runs one batch at a time, so a second stream would only keep threads from the first.
        "NUM_STREAMS": "1",
        # Every instance's process would choose the same cores.
        "ENABLE_CPU_PINNING": False,
    }


def _entries(config: Config, side: str) -> dict[str, Config]:
    """By name, all that the configuration says of the model's inputs or outputs."""
    made = targets(config, "batch_input") if side == "input" else {}
    return model_tensors(config, side) | made


def _ports(config: Config, model: Any, side: str) -> list[tuple[str, Any]]:
    """Pairs the model's tensors with names. One can have several, or none, and the configuration may use any."""
    written = _entries(config, side).keys()
    return [
        (min(port.names & written or port.names, default=f"{side}_{index}"), port)
        for index, port in enumerate(model.inputs if side == "input" else model.outputs)
    ]


def _with_configured_types(config: Config, model: Any) -> Any:
    """The model with its configured types. As in Triton, a data_type that is not the model's own is converted."""
    steps = ov.preprocess.PrePostProcessor(model)
    for side in _SIDES:
        entries = _entries(config, side)
        for index, (name, port) in enumerate(_ports(config, model, side)):
            if name in entries and entries[name]["data_type"] != "TYPE_INVALID":
                wanted = _TYPES[datatype_of(entries[name]["data_type"])]
                if ov.Type.string not in (wanted, port.element_type):
                    getattr(steps, side)(index).tensor().set_element_type(wanted)
    return steps.build()


def _reshape_inputs(config: Config, model: Any) -> None:
    """Gives an input its configured dims, if that is asked for or it has no rank, without which it cannot compile."""
    is_asked, entries, shapes = switch(config, "RESHAPE_IO_LAYERS", False), _entries(config, "input"), {}
    for index, (name, port) in enumerate(_ports(config, model, "input")):
        entry, own = entries.get(name, {}), _dims(port)
        if entry.get("dims") and (is_asked or own is None):
            dims = [-1] if entry.get("allow_ragged_batch") else model_dims(config, entry)
            shapes[index] = ov.PartialShape([own[0], *dims[1:]] if own and config["max_batch_size"] else dims)
    try:
        if shapes:
            model.reshape(shapes)
    except RuntimeError as error:
        raise ConfigError("input", f"the model cannot be reshaped to these dims: {_reason(error)}") from None


def _fit_batch(config: Config, model: Any) -> int:
    """Frees a first dimension that is fixed. If it must stay fixed, returns the size that batches are padded to."""
    limit = config["max_batch_size"]
    pads = switch(config, "ENABLE_BATCH_PADDING", False) | switch(config, "SKIP_OV_DYNAMIC_BATCHSIZE", False)
    shapes = [_dims(port) for port in model.inputs]
    if not all(shapes) or ragged_inputs(config) or config["batch_input"]:
        return 0
    firsts = {dims[0] for dims in shapes if dims}
    if firsts == {-1} and not (pads and limit):
        return 0
    if not limit:
        infers = _names_batch(model) and not any(entry["dims"] for side in _SIDES for entry in config[side])
        if infers and may_infer_batching(config) and _takes(config, model, 1, 2, -1):
            _set_rows(model, -1)
        return 0
    if not _takes(config, model, limit):
        raise ConfigError("max_batch_size", f"the model's inputs are {shapes}, and it cannot take a batch of {limit}")
    is_free = limit > 1 and not pads and _takes(config, model, 1, -1)
    _set_rows(model, -1 if is_free else limit)
    return 0 if is_free else limit


def _takes(config: Config, model: Any, *sizes: int) -> bool:
    """Whether the outputs follow the inputs to these batch sizes, which a size that is written in a graph prevents."""
    written = {entry["name"] for entry in config["output"]}
    for rows in sizes:
        try:
            _set_rows(trial := model.clone(), rows)
        except RuntimeError:
            return False
        shapes = [_dims(port) for name, port in _ports(config, trial, "output") if name in written or not written]
        if any(dims is not None and dims[:1] not in ([rows], [-1]) for dims in shapes):
            return False
    return True


def _set_rows(model: Any, rows: int) -> None:
    shapes = [[ov.Dimension(rows), *list(port.partial_shape)[1:]] for port in model.inputs]
    model.reshape(dict(enumerate(map(ov.PartialShape, shapes))))


def _names_batch(model: Any) -> bool:
    """Whether the layout of every tensor says that its first dimension is the batch."""
    layouts = [node.layout for node in (*model.get_parameters(), *model.get_results())]
    return all(layout.has_name("N") and layout.get_index_by_name("N") == 0 for layout in layouts)


def _dims(port: Any) -> list[int] | None:
    shape = port.partial_shape
    return None if shape.rank.is_dynamic else [size.get_length() if size.is_static else -1 for size in shape]


def _declared(config: Config, model: Any, side: str, padded_rows: int) -> list[Declared]:
    declared = []
    for name, port in _ports(config, model, side):
        datatype = next((datatype for datatype, kind in _TYPES.items() if kind == port.element_type), None)
        dims = _dims(port)
        declared.append(Declared(name, datatype, [-1, *dims[1:]] if dims and padded_rows else dims))
    return declared


def _complete(config: Config, model: Any, inputs: list[Declared], outputs: list[Declared]) -> None:
    sides = dict(zip(_SIDES, (inputs, outputs), strict=True))
    if not (config["max_batch_size"] or _names_batch(model)):
        # Triton infers batching from layouts alone. With the tensors listed, none is inferred from their shapes.
        for side, declared in sides.items():
            hidden = _entries(config, side)
            config[side] = config[side] or [blank_tensor(side, t.name) for t in declared if t.name not in hidden]
    complete_config(config, inputs, outputs)
    require_ranks(config, inputs, outputs)


def _write(tensor: Any, array: Array) -> None:
    tensor.shape = ov.Shape(array.shape)
    if array.dtype == object:
        tensor.bytes_data = array.astype(bytes)
    elif array.size:
        # It shows BF16 as FP16.
        tensor.data.view(array.dtype)[...] = array


def _read(tensor: Any, datatype: Any) -> Array:
    """Copies an output, because the next run writes into the same tensor."""
    if datatype == "BYTES":
        return tensor.bytes_data.astype(object).reshape(tuple(tensor.shape))
    return tensor.data.view(dtype_of(datatype)).copy()


def _reason(error: RuntimeError) -> str:
    """An error's message, without the places in OpenVINO's source that it came through."""
    return " ".join(re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", str(error)).split()) or str(error)


BACKEND = OpenVinoBackend
