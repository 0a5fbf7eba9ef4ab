"""The TensorFlow backend, on models that TensorFlow 1, TensorFlow 2 and Keras have exported."""

import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import structlog

from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.arrays import dtype_of
from inferfleet.workers.backends.joined import Arrays
from inferfleet.workers.placement import Slot
from support.backends.loading import Loaded, load_error
from support.backends.tensorflow_models import export_small, framework, saved_model
from support.models import write_model

X = np.random.default_rng(1).normal(size=(3, 4)).astype("f4")


def parameters(**values):
    return "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in values.items())


def signature(name):
    return parameters(TF_SIGNATURE_DEF=name)


@pytest.fixture(scope="module")
def tf():
    return framework()


@pytest.fixture(scope="module")
def exported(tmp_path_factory, tf):
    """Exporting is slow, so the tests share a few models and each writes its own configuration."""
    repository = tmp_path_factory.mktemp("exported")
    return repository, export_small(repository, "small")


@pytest.fixture(scope="module")
def first_style(exported, tf):
    """A graph of TensorFlow 1, with a signature for each case."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
        x, anything = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.float32)
        index, scalar, text = (
            v1.placeholder(tf.int32, [None]),
            v1.placeholder(tf.float32, []),
            v1.placeholder(tf.string, []),
        )
        halves = {kind: v1.placeholder(kind, [None]) for kind in ("float16", "bfloat16")}
        weights = v1.Variable(X[0], use_resource=False)
        held = v1.Variable(np.zeros(1 << 15, "f4"), use_resource=True)
        large, sparse = v1.placeholder(tf.float32, held.shape), v1.sparse_placeholder(tf.float32)
        v1.assign(weights, X[1], name="other_weights")
        with tf.device("/gpu:3"):
            product = x * weights
        signatures = {
            "serving_default": ({"x": x}, {"y": product}),
            "pick": ({"index": index}, {"picked": tf.gather(weights, index), "next": index + 1}),
            "scalars": ({"number": scalar, "text": text}, {"twice": scalar * 2, "joined": text + text}),
            "unranked": ({"x": anything}, {"y": -anything}),
            "halves": (halves, {f"twice_{kind}": half + half for kind, half in halves.items()}),
            "complex": ({"x": x}, {"y": tf.complex(x, x)}),
            "sparse": ({"x": sparse}, {"y": sparse.values}),
            "store": ({"x": large}, {"y": held.assign(large).value()}),
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(exported[0] / "first/1/model.savedmodel"))
        definitions = {key: v1.saved_model.predict_signature_def(*pair) for key, pair in signatures.items()}
        builder.add_meta_graph_and_variables(session, ["serve"], definitions)
        builder.add_meta_graph(["other", "gpu"], {"only": definitions["pick"]})
        builder.save()


@pytest.fixture
def configured(exported, first_style, tmp_path):
    def configure(config="", name="first"):
        shutil.copytree(exported[0] / name, tmp_path / name, dirs_exist_ok=True)
        return write_model(tmp_path, name, config, {})

    return configure


def test_a_model_without_a_configuration_matches_tensorflow(exported):
    repository, reference = exported
    model = Loaded(repository / "small")
    assert (model.config["platform"], model.config["max_batch_size"]) == ("tensorflow_savedmodel", 4)
    assert [(t["name"], t["data_type"], t["dims"]) for t in model.config["input"]] == [("x", "TYPE_FP32", [4])]
    first, second = model.batch({"x": X[:1]}, {"x": X[1:]})
    np.testing.assert_allclose(np.concatenate([first["y"], second["y"]]), reference(X), atol=1e-5)
    assert len(model.executions) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("writer", ["keras", "tensorflow"])
def test_a_keras_export(tmp_path, tf, writer):
    layers = tf.keras.layers
    network = tf.keras.Sequential([layers.Input([4], name="x"), layers.Dense(3), layers.BatchNormalization()])
    folder = write_model(tmp_path, "m", None, {})
    if writer == "keras":
        network.export(str(folder / "1/model.savedmodel"), format="tf_saved_model", verbose=False)
    else:
        tf.saved_model.save(network, str(folder / "1/model.savedmodel"))
    served = Loaded(folder).infer({"x" if writer == "keras" else "inputs": X})
    np.testing.assert_allclose(served["output_0"], network(X).numpy(), atol=1e-5)


@pytest.mark.parametrize(("file", "way_out"), [("model.keras", "model.export()"), ("saved_model.pb", "move saved_")])
def test_a_file_in_place_of_the_folder_is_told_the_way_out(tmp_path, tf, file, way_out):
    assert way_out in load_error(write_model(tmp_path, "m", 'backend: "tensorflow"', {file: ""}))


def test_strings_are_looked_up_in_a_table_that_an_asset_fills(tmp_path, tf):
    (words := tmp_path / "words").write_text("one\ntwo\n")
    index = tf.lookup.TextFileIndex
    source = tf.lookup.TextFileInitializer(str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    table = tf.lookup.StaticHashTable(source, -1)
    look_up = (lambda word: {"id": table.lookup(word), "same": word}, tf.TensorSpec([None], tf.string, "word"))
    folder = saved_model(tmp_path, "m", {"its_only_signature": look_up}, table=table)
    words.unlink()
    outcome = Loaded(folder).infer({"word": np.array([[b"two"], [b"\xff\0"]], object)})
    assert (outcome["id"].tolist(), outcome["same"].tolist()) == ([[1], [-1]], [[b"two"], [b"\xff\0"]])


def test_a_first_style_graph_that_names_a_device_which_is_not_here(configured):
    np.testing.assert_array_equal(Loaded(configured()).infer({"x": X})["y"], X * X[0])


def test_tags_choose_the_graph(configured):
    assert Loaded(configured(parameters(TF_GRAPH_TAG="gpu,other"))).config["input"][0]["name"] == "index"


def test_a_failing_request_fails_alone_and_only_wanted_outputs_are_computed(configured):
    model = Loaded(configured(signature("pick")))
    good, bad = ({"index": np.array([[index]], "i4")} for index in (2, 9))
    answer, error = model.batch(good, bad)
    assert answer["picked"] == X[0, 2]
    assert isinstance(error, InferenceError)
    assert "9 is not in [0, 4)" in error.message
    assert ".py" not in error.message
    assert model.infer(bad, outputs=["next"]) == {"next": 10}


def test_scalars_with_and_without_dims_and_inputs_listed_in_part(configured):
    model = Loaded(configured(signature("scalars") + 'input { name: "number" dims: 1 }'))
    outcome = model.infer({"number": np.array([2], "f4"), "text": np.array(b"a\0", object)})
    assert {name: array.tolist() for name, array in outcome.items()} == {"twice": 4, "joined": b"a\0a\0"}


def test_an_unknown_rank_needs_dims(configured):
    assert "unknown rank" in load_error(configured(signature("unranked")))
    config = 'max_batch_size: 4 input { name: "x" dims: 4 } output { name: "y" dims: 4 }'
    np.testing.assert_array_equal(Loaded(configured(signature("unranked") + config)).infer({"x": X})["y"], -X)


def test_half_precision(configured):
    inputs = {"float16": np.array([[1.5]], dtype_of("FP16")), "bfloat16": np.array([[1.5]], dtype_of("BF16"))}
    outcome = Loaded(configured(signature("halves"))).infer(inputs)
    for kind, array in inputs.items():
        assert (outcome[f"twice_{kind}"].dtype, outcome[f"twice_{kind}"].tolist()) == (array.dtype, [[3]])


def test_a_variable_shares_no_memory_with_a_request_or_an_answer(configured):
    model = Loaded(configured(signature("store") + "sequence_batching {}")).model
    assert not model.may_run_again
    # TensorFlow takes an array without a copy only if it is aligned to 64 bytes.
    memory = np.ones((1 << 15) + 16, "f4")
    x = memory[-memory.ctypes.data % 64 // 4 :][: 1 << 15]
    backend = model.backend
    first = backend.run(Arrays({"x": x}, ["y"]))["y"]
    x[:] = 2
    assert (backend._session.run("Variable_1/Read/ReadVariableOp:0") == 1).all()
    backend.run(Arrays({"x": x}, ["y"]))
    assert (first == 1).all()


def test_init_ops(configured):
    folder = configured(parameters(TF_INIT_OPS_FILE="init.json"))
    (folder / "init.json").write_text('{"init_ops": ["absent"]}')
    assert "absent" in load_error(folder)
    (folder / "1/init.json").write_text('{"init_ops": ["other_weights"]}')
    np.testing.assert_array_equal(Loaded(folder).infer({"x": X})["y"], X * X[1])
    (folder / "1/init.json").write_text("[]")
    assert "must hold" in load_error(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (signature("absent"), "no signature 'absent', only ['complex', 'halves',"),
        (signature("complex"), "no tensor can carry"),
        (signature("sparse"), "no tensor can carry"),
        (parameters(TF_GRAPH_TAG="train"), "TF_GRAPH_TAG"),
        (parameters(TF_NUM_INTRA_THREADS="many"), "TF_NUM_INTRA_THREADS"),
        (parameters(TF_NUM_INTER_THREADS="99999999999"), "at most 1024"),
        (parameters(TF_INIT_OPS_FILE="absent.json"), "absent.json"),
        ('input { name: "Placeholder:0" }', "only ['x']"),
    ],
)
def test_a_bad_configuration(configured, config, cause):
    assert cause in load_error(configured(config))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("saved_model.pb", None, "is not a SavedModel"),
        ("saved_model.pb", b"", "is empty"),
        ("saved_model.pb", b"\xff" * 9, "Cannot parse"),
        ("variables/variables.index", None, "variables"),
        ("variables/variables.data-00000-of-00001", b"12", "cannot load"),
    ],
)
def test_a_damaged_file(configured, file, content, cause):
    folder = configured(name="small")
    (path := folder / "1/model.savedmodel" / file).unlink()
    if content is not None:
        path.write_bytes(content)
    error = load_error(folder)
    assert cause in error
    assert len(error) < 700


def test_falling_back_to_the_cpu_is_never_silent(configured, tf, monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    assert "does not see GPU 0" in load_error(configured(), kind="GPU", may_use_cpu=False)
    with structlog.testing.capture_logs() as lines:
        Loaded(configured(), kind="GPU")
    assert [line["event"][:18] for line in lines if line["log_level"] == "warning"] == ["running on the CPU"]


@pytest.mark.parametrize(("kind", "visible", "counts"), [("GPU", "1", {}), ("CPU", "", {"GPU": 0}), ("MODEL", "", {})])
def test_devices_and_threads(tf, monkeypatch, kind, visible, counts):
    from inferfleet.workers.backends.tensorflow import _session_options

    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["first", "second"])
    config = {"parameters": {"TF_NUM_INTER_THREADS": {"string_value": "5"}}}
    options = _session_options(config, SimpleNamespace(slot=Slot("test", kind, 1), threads=3))
    assert (options.gpu_options.visible_device_list, dict(options.device_count)) == (visible, counts)
    assert options.gpu_options.allow_growth
    assert (options.intra_op_parallelism_threads, options.inter_op_parallelism_threads) == (3, 5)


def test_look_ups_are_off_before_the_import_and_a_missing_library_names_the_extra(configured, monkeypatch):
    folder, wanted = configured(), {"NO_GCE_CHECK": "true", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
    for name in wanted:
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.delitem(sys.modules, "inferfleet.workers.backends.tensorflow")
    assert "inferfleet[tensorflow]" in load_error(folder)
    assert {name: os.environ.get(name) for name in wanted} == wanted


def test_batching_is_not_inferred_where_rows_meet_and_the_test_leaves_no_trace_in_a_variable(tmp_path, tf):
    spec, total = tf.TensorSpec([None, 2], name="x"), tf.Variable(0.0)
    counts = saved_model(tmp_path, "a", {"s": (lambda x: {"y": x + total.assign_add(1.0)}, spec)}, total=total)
    assert (model := Loaded(counts)).config["max_batch_size"] == 0
    assert model.infer({"x": np.zeros((5, 2), "f4")})["y"].tolist() == [[1, 1]] * 5
    drops = saved_model(tmp_path, "b", {"s": (lambda x: {"y": tf.boolean_mask(x, x[:, 0] < 1e6)}, spec)})
    assert "its graph has Where" in Loaded(drops).model.batching.reason
