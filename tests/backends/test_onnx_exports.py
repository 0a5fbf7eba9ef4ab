"""ONNX graphs in the forms that skl2onnx and onnxmltools write by default."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, helper
from structlog.testing import capture_logs

from support.backends.loading import Loaded, load_error
from support.models import onnx_model, write_model

X = np.float32([[3, 0], [0, 3], [-3, -3], [1, 2], [0.5, 0]])


def save(tmp_path, nodes, inputs, outputs, constants=(), config=None, **options):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(helper.make_graph(nodes, "g", inputs, outputs, constants), opset_imports=opsets)
    model.ir_version = 8
    folder = write_model(tmp_path, "m", config, {})
    onnx.save(model, folder / "1/model.onnx", **options)
    return folder


def classifier(tmp_path, classes, label_rows=None, **options):
    is_text = isinstance(classes[0], str)
    kind = TensorProto.STRING if is_text else TensorProto.INT64
    ml = {"domain": "ai.onnx.ml"}
    linear = {"coefficients": [1.0, 0, 0, 1, -1, -1], "intercepts": [0.0] * 3, "post_transform": "SOFTMAX"}
    linear["classlabels_strings" if is_text else "classlabels_ints"] = classes
    keys = {"classlabels_strings" if is_text else "classlabels_int64s": classes}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["scaled"]),
        helper.make_node("LinearClassifier", ["scaled"], ["label", "p"], **ml, **linear),
        helper.make_node("ZipMap", ["p"], ["probability"], **ml, **keys),
    ]
    maps = helper.make_map_type_proto(kind, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [
        helper.make_tensor_value_info("label", kind, [label_rows]),
        helper.make_value_info("probability", helper.make_sequence_type_proto(maps)),
    ]
    weights = [onnx.numpy_helper.from_array(np.eye(2, dtype="f4") / 2, "w")]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 2])]
    return save(tmp_path, nodes, inputs, outputs, weights, **options)


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        ([30, -5, 7], {}),
        (["pear", "äpple", "fig"], {}),
        ([0, 1, 2], {"label_rows": 1}),
        ([0, 1, 2], {"save_as_external_data": True, "size_threshold": 0}),
    ],
)
def test_a_zipmap_is_a_tensor_with_a_column_for_each_class_in_the_files_order(tmp_path, classes, options):
    folder = classifier(tmp_path, classes, **options)
    labels, maps = ort.InferenceSession(folder / "1/model.onnx").run(None, {"x": X})
    with capture_logs() as logs:
        model = Loaded(folder)
    assert [entry["columns"] for entry in logs if "columns" in entry] == [classes]
    assert [(t["name"], t["dims"]) for t in model.config["output"]] == [("label", [1]), ("probability", [3])]
    answers = model.batch({"x": X[:1]}, {"x": X[1:]})
    served = {name: np.concatenate([answer[name] for answer in answers]) for name in answers[0]}
    assert [v.decode() if isinstance(v, bytes) else v for v in served["label"].ravel()] == labels.tolist()
    assert_allclose(served["probability"], [[row[name] for name in classes] for row in maps], rtol=1e-6)
    assert len(set(labels)) == 3 and model.model.batching.joins


def test_a_configuration_may_list_a_zipmaps_output_or_leave_it_out(tmp_path):
    listed = 'max_batch_size: 0 output { name: "probability" data_type: TYPE_FP32 dims: [ -1, 3 ] }'
    model = Loaded(classifier(tmp_path, [0, 1, 2], config=listed))
    assert [model.infer({"x": x})["probability"].shape for x in (X, X[:0])] == [(5, 3), (0, 3)]
    model = Loaded(classifier(tmp_path, [0, 1, 2], config='output { name: "label" }'))
    assert {name: array.tolist() for name, array in model.infer({"x": X[:2]}).items()} == {"label": [[0], [1]]}


def test_a_text_pipeline_changes_case_whichever_locales_the_system_has(tmp_path):
    node = helper.make_node("StringNormalizer", ["text"], ["lower"], case_change_action="LOWER")
    text, lower = (helper.make_tensor_value_info(name, TensorProto.STRING, [2]) for name in ("text", "lower"))
    answer = Loaded(save(tmp_path, [node], [text], [lower])).infer({"text": np.array(["GOOD", "ÉTÉ"], object)})
    assert answer["lower"].tolist() == [b"good", "été".encode()]


def test_an_output_that_is_no_tensor_is_left_out_unless_it_is_listed_or_alone(tmp_path):
    both = "g (float[N, 2] x) => (float[N, 2] y, seq(float[N, 2]) all) { y = Neg (x) all = SequenceConstruct (x, y) }"
    with capture_logs() as logs:
        model = Loaded(onnx_model(tmp_path, "both", both))
    assert {name: array.tolist() for name, array in model.infer({"x": X}).items()} == {"y": (-X).tolist()}
    assert [entry["outputs"] for entry in logs if "outputs" in entry] == [["all"]]
    listed = onnx_model(tmp_path, "listed", both, 'output { name: "all" }')
    alone = onnx_model(tmp_path, "alone", both.replace("float[N, 2] y, ", ""))
    for folder in (listed, alone):
        assert "'all' is a sequence" in (error := load_error(folder)) and "from a Python model" in error


@pytest.mark.parametrize("content", [b"", b"\x22\x06ZipMap\xff\xff"])
def test_a_damaged_file_is_named(tmp_path, content):
    assert "ONNX Runtime cannot load" in load_error(write_model(tmp_path, "m", None, {"model.onnx": content}))
