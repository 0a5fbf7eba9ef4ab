"""Tree models under the fil backend, against the predictions of the libraries that trained them."""

import codecs
import functools
import json
import pickle
import re
import struct
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from structlog.testing import capture_logs
from threadpoolctl import threadpool_limits

from inferfleet.schemas.errors import InferenceError
from support.backends.loading import Loaded, load_error
from support.backends.tree_models import Trained, export_small, fil_config, rows
from support.models import write_model

X = rows(60, seed=1)
both = pytest.mark.parametrize("library", ["xgboost", "lightgbm"])


@functools.cache
def trained(library, task="regression"):
    if task == "binary":
        return Trained(library, lambda y: y > 0, objective="binary:logistic" if library == "xgboost" else "binary")
    if task == "multiclass":
        objective = "multi:softprob" if library == "xgboost" else "multiclass"
        return Trained(library, three_classes, objective=objective, num_class=3)
    return Trained(library)


def three_classes(y):
    return np.digitize(y, [-1, 1])


def shap_output(dims):
    return f'output {{ name: "treeshap_output" data_type: TYPE_FP32 dims: [ {dims} ] }}'


@pytest.fixture
def write(tmp_path_factory):
    def write(model, *arguments, **parameters):
        files = model if isinstance(model, dict) else {model.filename: model.data}
        return write_model(tmp_path_factory.mktemp("fil"), "trees", fil_config(*arguments, **parameters), files)

    return write


def predict(folder, x=X):
    return Loaded(folder).infer({"input__0": x})["output__0"]


def assert_same(served, expected):
    assert (served.dtype, served.shape) == (np.float32, expected.shape)
    assert_allclose(served, expected, rtol=1e-5, atol=1e-6)


@both
def test_a_batch_of_requests_with_missing_values_gets_one_number_for_each_row(tmp_path, library):
    own = export_small(tmp_path, "trees", library)
    parts = [X[:1], X[1:8], X[8:]]
    outcomes = Loaded(tmp_path / "trees").batch(*({"input__0": part} for part in parts))
    for part, outcome in zip(parts, outcomes, strict=True):
        assert_same(outcome["output__0"], own(part))
    assert not np.allclose(own(X), own(np.nan_to_num(X)))


@both
def test_a_binary_classifier_gives_classes_or_one_or_two_probabilities(write, library):
    model = trained(library, "binary")
    p = model.predict(X)
    assert_same(predict(write(model, is_classifier="true")), p > 0.5)
    assert_same(predict(write(model, output_class="true", is_classifier="false", threshold="0.8")), p > 0.8)
    assert ((p > 0.5) != (p > 0.8)).any()
    assert_same(predict(write(model, is_classifier="false")), p)
    assert_same(predict(write(model, is_classifier="true", predict_proba="true")), p)
    assert_same(predict(write(model, "2", is_classifier="true", predict_proba="true")), np.stack([1 - p, p], 1))


def test_a_score_equal_to_the_threshold_is_class_0(write):
    model = trained("xgboost", "binary")
    assert predict(write(model, is_classifier="true", threshold=model.predict(X)[0]))[0] == 0


@both
def test_a_multiclass_model_gives_classes_or_probabilities(write, library):
    model = trained(library, "multiclass")
    assert_same(predict(write(model, is_classifier="true")), model.predict(X).argmax(1))
    assert_same(predict(write(model, "3", is_classifier="true", predict_proba="true")), model.predict(X))


def test_a_model_trained_to_give_only_classes_has_probabilities_too(write):
    model = Trained("xgboost", three_classes, objective="multi:softmax", num_class=3)
    assert_same(predict(write(model, is_classifier="true")), model.predict(X))
    served = predict(write(model, "3", is_classifier="true", predict_proba="true"))
    assert_same(served, trained("xgboost", "multiclass").predict(X))


def test_several_targets(write):
    model = Trained("xgboost", lambda y: np.stack([y, y * y], 1), multi_strategy="multi_output_tree")
    assert_same(predict(write(model, "2")), model.predict(X))
    model = Trained("xgboost", lambda y: np.stack([y > 0, y > 1], 1), objective="binary:logistic")
    assert_same(predict(write(model, "2", is_classifier="true")), model.predict(X) > 0.5)


@pytest.mark.parametrize(
    ("labels", "training", "dims"),
    [
        (lambda y: y, {}, "1"),
        (lambda y: y > 0, {"objective": "binary:logistic"}, "1"),
        (three_classes, {"objective": "multi:softprob", "num_class": 3}, "3"),
        (lambda y: np.stack([y, -2 * y], 1), {}, "2"),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s).*are not used")
def test_a_linear_booster(write, labels, training, dims):
    model = Trained("xgboost", labels, booster="gblinear", **training)
    served = Loaded(write(model, dims, shap_output(""))).infer({"input__0": X})
    assert_same(served["output__0"], model.predict(X))
    assert_same(served["treeshap_output"], model.predict(X, explain=True))


def test_the_trees_after_an_early_stop_are_used_with_a_warning(write):
    model = Trained("xgboost")
    model.booster.best_iteration = 2
    with capture_logs() as logs:
        assert_same(predict(write({"xgboost.json": model.booster.save_raw("json")})), model.predict(X))
    assert sum("save booster[:3]" in entry["event"] for entry in logs) == 1


@both
def test_categories_known_and_unknown(write, library):
    model, x = Trained(library, categorical=True), X.copy()
    assert re.search(rb'cat_threshold=|"categories_nodes":\[\d', model.data)
    x[:2, 3] = 40, np.nan
    served = Loaded(write(model, more=shap_output(5))).infer({"input__0": x})
    assert_same(served["output__0"], model.predict(x))
    assert_same(served["treeshap_output"], model.predict(x, explain=True))


@pytest.mark.parametrize(
    ("library", "parameters"),
    [
        ("xgboost", {"booster": "dart", "rate_drop": 0.5}),
        ("xgboost", {"objective": "count:poisson"}),
        ("lightgbm", {"linear_tree": True}),
        ("lightgbm", {"zero_as_missing": True}),
        ("lightgbm", {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}),
    ],
)
def test_other_kinds_of_forest(write, library, parameters):
    model = Trained(library, np.abs, **parameters)
    assert_same(predict(write(model)), model.predict(X))


@both
@pytest.mark.parametrize(("dims", "shape"), [("3, 5", (60, 3, 5)), ("15", (60, 15)), ("", (60, 3, 5))])
def test_shapley_values_of_each_class(write, library, dims, shape):
    model = trained(library, "multiclass")
    loaded = Loaded(write(model, more=shap_output(dims), is_classifier="true"))
    assert_same(loaded.infer({"input__0": X})["treeshap_output"], model.predict(X, explain=True).reshape(shape))
    assert list(loaded.infer({"input__0": X}, outputs=["output__0"])) == ["output__0"]


@both
def test_infinities_are_very_large_numbers(write, library):
    loaded = Loaded(write(trained(library), more=shap_output(5)))
    infinite, large = (loaded.infer({"input__0": np.float32([[n, -n, n, 1]])}) for n in (np.inf, 1e30))
    for name in ("output__0", "treeshap_output"):
        assert_array_equal(infinite[name], large[name])


@both
def test_tensors_that_are_left_out_come_from_the_model(write, library):
    loaded = Loaded(write(trained(library, "multiclass"), None, predict_proba="true"))
    tensors = [(t["name"], t["data_type"], t["dims"]) for t in loaded.config["input"] + loaded.config["output"]]
    assert tensors == [("input__0", "TYPE_FP32", [4]), ("output__0", "TYPE_FP32", [3])]
    assert loaded.config["max_batch_size"] == 4096 and "dynamic_batching" in loaded.config
    with pytest.raises(InferenceError, match=r"INVALID_ARGUMENT.*input__0"):
        loaded.infer({"input__0": X[:, :3]})


@pytest.mark.parametrize("shape", ["", "1"])
def test_a_reshape_keeps_the_dimension_of_1(write, shape):
    model = trained("lightgbm")
    output = f'output {{ name: "output__0" data_type: TYPE_FP32 dims: [ 1 ] reshape {{ shape: [ {shape} ] }} }}'
    assert_same(predict(write(model, None, f"max_batch_size: 64 {output}")), model.predict(X)[:, None])


@both
@pytest.mark.parametrize("dims", ["-1", "-1, 1"])
def test_without_batching_there_may_be_any_number_of_rows(write, library, dims):
    tensors = f'input {{ name: "input__0" dims: [ -1, 4 ] }} output {{ name: "output__0" dims: [ {dims} ] }}'
    folder = write(trained(library), None, tensors)
    assert_same(predict(folder), trained(library).predict(X))
    assert predict(folder, X[:0]).shape == (0,)


def test_model_type_chooses_among_several_files(write):
    import treelite

    as_json, as_ubj, text = trained("xgboost"), trained("xgboost", "binary"), trained("lightgbm")
    checkpoint = trained("lightgbm", "binary")
    files = {
        "xgboost.json": as_json.data,
        "xgboost.ubj": as_ubj.booster.save_raw("ubj"),
        "model.txt": text.data,
        "checkpoint.tl": treelite.frontend.from_lightgbm(checkpoint.booster).serialize_bytes(),
    }
    types = {"xgboost_json": as_json, "xgboost_ubj": as_ubj, "lightgbm": text, "treelite_checkpoint": checkpoint}
    for model_type, model in types.items():
        assert_same(predict(write(files, model_type=model_type)), model.predict(X))
    named = write(files | {"mine": checkpoint.data}, more='default_model_filename: "mine"', model_type="lightgbm")
    assert_same(predict(named), checkpoint.predict(X))


def test_a_multiclass_checkpoint_has_classes_but_no_shapley_values(write):
    import treelite

    model = trained("xgboost", "multiclass")
    files = {"checkpoint.tl": treelite.frontend.from_xgboost(model.booster).serialize_bytes()}
    assert_same(predict(write(files, is_classifier="true")), model.predict(X).argmax(1))
    assert "treeshap_output needs a LightGBM model" in load_error(write(files, "3", shap_output(15)))


@pytest.mark.parametrize("setting", [{}, {"cpu_nthread": "2"}])
def test_a_checkpoint_is_served_when_other_models_have_taken_cores(write, setting):
    import treelite

    model = trained("xgboost")
    files = {"checkpoint.tl": treelite.frontend.from_xgboost(model.booster).serialize_bytes()}
    loaded = Loaded(write(files, **setting), threads=2)
    with threadpool_limits(1):
        assert_same(loaded.infer({"input__0": X})["output__0"], model.predict(X))


def as_old_binary(model):
    """A regressor in the format of XGBoost 1, which XGBoost no longer writes."""
    learner = json.loads(model.data)["learner"]
    trees = learner["gradient_booster"]["model"]["trees"]
    base_score = float(learner["learner_model_param"]["base_score"].strip("[]"))
    data = b"binf" + struct.pack("<fIiiiII108x", base_score, 4, 0, 0, 0, 1, 5)
    data += b"".join(struct.pack("<Q", len(name)) + name for name in (b"reg:squarederror", b"gbtree"))
    data += struct.pack("<ii152x", len(trees), 1)
    for tree in trees:
        fields = "parents left_children right_children split_indices default_left split_conditions"
        nodes = list(zip(*(tree[field] for field in fields.split()), strict=True))
        data += struct.pack("<5i128x", 1, len(nodes), 0, 0, 4)
        for parent, left, right, feature, goes_left, value in nodes:
            data += struct.pack("<iiiIf", parent, left, right, feature | goes_left << 31, value)
        data += bytes(16 * len(nodes))
    return data + bytes(4 * len(trees))


def test_xgboost_model_may_be_the_old_binary_or_what_xgboost_writes_now(write):
    model = trained("xgboost")
    for data in (as_old_binary(model), model.booster.save_raw("ubj")):
        assert_same(predict(write({"xgboost.model": data}, model_type="xgboost")), model.predict(X))


@both
def test_text_files_that_went_through_windows(write, library):
    model = trained(library)
    data = json.dumps(json.loads(model.data), indent=1).encode() if library == "xgboost" else model.data
    assert_same(predict(write({model.filename: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n")})), model.predict(X))


@pytest.mark.parametrize("filename", ["xgboost.json", "xgboost.ubj", "xgboost.model", "model.txt", "checkpoint.tl"])
def test_a_damaged_file_is_named(write, filename):
    import treelite

    model = trained("xgboost")
    whole = {
        "xgboost.json": model.data,
        "xgboost.ubj": model.booster.save_raw("ubj"),
        "xgboost.model": as_old_binary(model),
        "model.txt": trained("lightgbm").data,
        "checkpoint.tl": treelite.frontend.from_xgboost(model.booster).serialize_bytes(),
    }[filename]
    damaged = {b"": "is empty", pickle.dumps({}): "is a pickle", b"<html>" * 99: "", bytes(whole[:1000]): ""}
    for data, reason in damaged.items():
        error = load_error(write({filename: data}))
        assert filename in error and reason in error and "Stack trace" not in error


def test_a_damaged_lightgbm_tree_does_not_abort_the_process(write):
    data = trained("lightgbm").data.replace(b"\nleaf_value=", b"\nleaf_vague=")
    assert "leaf_value" in load_error(write({"model.txt": data}))
    data = trained("lightgbm").data.replace(b"\nTree=5", b"\nTrie=5")
    assert "only 5 of its 8 trees can be read" in load_error(write({"model.txt": data}))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model_type": "catboost"}, "model_type: must be one of xgboost, xgboost_json"),
        ({"model_type": "xgboost_json"}, "model.txt holds a model of lightgbm"),
        ({"is_classifier": "maybe"}, "is_classifier: must be one of"),
        ({"is_classifier": "true", "threshold": "half"}, "threshold: must be a number, not 'half'"),
        ({"is_classifier": "true", "threshold": "nan"}, "threshold: must be a number"),
        ({"cpu_nthread": "all"}, "cpu_nthread: must be a whole number"),
        ({"dims": "2"}, "but the model has [-1, 1]"),
        ({"dims": None, "more": 'input { name: "x" }'}, "the model has no 'x', only ['input__0']"),
        ({"dims": None, "more": 'input { name: "input__0" dims: [ 5 ] }'}, "but the model has [-1, 4]"),
        ({"dims": None, "more": 'input { name: "input__0" data_type: TYPE_FP64 }'}, "the model has TYPE_FP32"),
    ],
)
def test_a_wrong_configuration_is_named(write, options, expected):
    assert expected in load_error(write(trained("lightgbm"), **options))


@both
def test_a_missing_library_names_the_extra(write, monkeypatch, library):
    folder = write(trained(library))
    monkeypatch.setitem(sys.modules, library, None)
    assert f"needs {library}. Install it with: pip install 'inferfleet[fil]'" in load_error(folder)
