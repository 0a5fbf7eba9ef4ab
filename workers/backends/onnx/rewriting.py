"""Rewrites, in memory, the nodes of scikit-learn's exports that could not be served as they are."""

import locale
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ....runtime.logs import log
from .operators import operators_in

# The fields of ONNX's messages that are needed here, which spares the onnx package. Protobuf keeps the others as they
# are. Each is read as repeated, which is the same on the wire.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Model": {"ir_version": (1, "int64"), "graph": (7, "Graph"), "opset_import": (8, "Operators")},
    "Operators": {"version": (2, "int64")},
    "Graph": {"node": (1, "Node"), "output": (12, "Value"), "value_info": (13, "Value")},
    "Node": {"output": (2, "bytes"), "op_type": (4, "bytes"), "attribute": (5, "Attribute")},
    "Attribute": {
        "name": (1, "bytes"),
        "f": (2, "float"),
        "s": (4, "bytes"),
        "floats": (7, "float"),
        "ints": (8, "int64"),
        "strings": (9, "bytes"),
        "type": (20, "int64"),
    },
    "Value": {"name": (1, "bytes"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "Tensor")},
    "Tensor": {"elem_type": (1, "int64"), "shape": (2, "Shape")},
    "Shape": {"dim": (1, "Dimension")},
    "Dimension": {"dim_value": (1, "int64")},
}
_FLOAT_TENSOR, _FLOAT_ATTRIBUTE, _STRING_ATTRIBUTE, _FLOATS_ATTRIBUTE = 1, 1, 3, 6
_DEFAULT_LOCALE = "en_US.UTF-8"
_MOST_LOGGED_CLASSES = 100


def rewritten_model(path: Path) -> bytes | None:
    """The model with such nodes rewritten. None for a file that has none."""
    if not operators_in(path, _REWRITES):
        return None
    try:
        model = _model_class().FromString(path.read_bytes())
    except message.DecodeError:
        # It is in the runtime's own format, or the runtime will say what is wrong.
        return None
    for graph in model.graph:
        for node in graph.node:
            if rewrite := _REWRITES.get(b"".join(node.op_type).decode(errors="replace")):
                rewrite(graph, node)
    return model.SerializeToString()


def empty_model() -> bytes:
    """A model that only gives a constant."""
    value = {"name": [b"value_float"], "f": [0], "type": [_FLOAT_ATTRIBUTE]}
    graph = {"node": [{"output": [b"y"], "op_type": [b"Constant"], "attribute": [value]}], "output": [{"name": [b"y"]}]}
    return _model_class()(ir_version=[8], opset_import=[{"version": [17]}], graph=[graph]).SerializeToString()


def _keep_as_tensor(graph: Any, node: Any) -> None:
    """Makes a ZipMap, which gives each row a map from class to probability, pass on its [rows, classes] input."""
    classes = [label for attribute in node.attribute for label in (*attribute.ints, *attribute.strings)]
    # For several targets, skl2onnx lists no classes, and the input is [targets, rows, classes].
    dims = [{}, {"dim_value": [len(classes)]}] if classes else [{}, {}, {}]
    for value in (*graph.output, *graph.value_info):
        if value.name == node.output:
            value.ClearField("type")
            value.type.add(tensor_type=[{"elem_type": [_FLOAT_TENSOR], "shape": [{"dim": dims}]}])
    # onnxmltools declares one label, however many rows there are.
    for tensor in (tensor for value in graph.output for kind in value.type for tensor in kind.tensor_type):
        if [dim.dim_value for shape in tensor.shape for dim in shape.dim] == [[1]]:
            tensor.shape[0].dim[0].Clear()
    # Unlike Identity, Scaler is in ZipMap's own operator set, and gives FP32 for FP64 too.
    node.op_type[:] = [b"Scaler"]
    node.ClearField("attribute")
    for name, number in ((b"offset", 0), (b"scale", 1)):
        node.attribute.add(name=[name], floats=[number], type=[_FLOATS_ATTRIBUTE])
    names = [label.decode(errors="replace") if isinstance(label, bytes) else label for label in classes]
    log.info("a ZipMap's probabilities are served as a tensor", columns=names[:_MOST_LOGGED_CLASSES])


def _use_present_locale(graph: Any, node: Any) -> None:
    """Where the system lacks the default locale, as slim images do, picks C.UTF-8, which changes case alike."""
    written = next((attribute for attribute in node.attribute if attribute.name == [b"locale"]), None)
    if (written is None or b"".join(written.s) in (b"", _DEFAULT_LOCALE.encode())) and not _has_default_locale():
        (written or node.attribute.add(name=[b"locale"], type=[_STRING_ATTRIBUTE])).s[:] = [b"C.UTF-8"]


def _has_default_locale() -> bool:
    current = locale.setlocale(locale.LC_CTYPE)
    try:
        locale.setlocale(locale.LC_CTYPE, _DEFAULT_LOCALE)
    except locale.Error:
        return False
    locale.setlocale(locale.LC_CTYPE, current)
    return True


_REWRITES = {"ZipMap": _keep_as_tensor, "StringNormalizer": _use_present_locale}


@cache
def _model_class() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(name="onnx.proto")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=field, number=number, label="LABEL_REPEATED", **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
