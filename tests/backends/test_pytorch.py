"""The PyTorch backend, against PyTorch itself. gpu/test_pytorch.py runs the same on a GPU."""

import collections
import io
import sys

import numpy as np
import psutil
import pytest

from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.wire.arrays import dtype_of
from inferfleet.schemas.wire.tensor import DATATYPES
from support.backends.loading import Loaded, load_error
from support.models import write_model

A, B = np.float32([[1, 2]]), np.float32([[10, 20]])
SUBTRACT = "def forward(self, a, b):\n    return a - b, a * b"


@pytest.fixture
def kind():
    return "CPU"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def models(torch):
    from support.backends import torch_models

    return torch_models


@pytest.fixture
def script(models, tmp_path):
    def write(source, inputs, outputs, more="max_batch_size: 4", **tensor):
        config = more + "\n" + models.tensors("input", *inputs, **tensor) + models.tensors("output", *outputs, **tensor)
        return models.script_model(tmp_path, "m", config, source)

    return write


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def test_a_traced_network_gives_each_request_of_a_batch_its_own_rows(models, tmp_path, kind):
    expected = models.export_small(tmp_path, "m")
    xs = [np.random.default_rng(rows).normal(size=(rows, 4)).astype("f4") for rows in (1, 3, 2)]
    model = Loaded(tmp_path / "m", kind)
    for x, answer in zip(xs, model.batch(*({"x": x} for x in xs)), strict=True):
        np.testing.assert_allclose(answer["y"], expected(x), atol=1e-5)
    assert (len(model.executions), model.config["platform"]) == (1, "pytorch_libtorch")
    assert model.model.overlaps == (kind == "GPU")


@pytest.mark.parametrize(
    ("first", "second", "written"),
    [
        ("a", "b", ["b", "a"]),
        ("INPUT__0", "INPUT__1", ["INPUT__1", "INPUT__0"]),
        ("ids__0", "mask__1", ["mask__1", "ids__0"]),
        ("z", "y", ["z", "y"]),
        # One name that says nothing makes them all go by order.
        ("x__1", "other", ["x__1", "other"]),
    ],
)
def test_inputs_go_by_argument_name_or_index_or_order(script, kind, first, second, written):
    model = Loaded(script(SUBTRACT, written, ["difference"]), kind)
    assert lists(model.infer({first: A, second: B})) == {"difference": [[-9, -18]]}


@pytest.mark.parametrize(
    ("returned", "written", "difference", "product"),
    [
        ("a - b, a * b", ["1634__1", "OUTPUT__0"], "OUTPUT__0", "1634__1"),
        ("a - b, a * b", ["z", "y"], "z", "y"),
        ("[a - b, a * b]", ["OUTPUT__1", "OUTPUT__0"], "OUTPUT__0", "OUTPUT__1"),
        ("{'d': a - b, 'p': a * b}", ["p", "d"], "d", "p"),
        ("{'d': a - b, 'p': a * b}", ["RESULT[p]", "OUTPUT__0"], "OUTPUT__0", "RESULT[p]"),
        ("a - b, {'p': (a, a * b)}", ["1.p.1", "OUTPUT__0"], "OUTPUT__0", "1.p.1"),
    ],
)
def test_outputs_go_by_key_or_index_or_order(script, kind, returned, written, difference, product):
    model = Loaded(script(f"def forward(self, a, b):\n    return {returned}", ["a", "b"], written), kind)
    assert lists(model.infer({"a": A, "b": B})) == {difference: [[-9, -18]], product: [[10, 40]]}
    assert list(model.infer({"a": A, "b": B}, outputs=[product])) == [product]


def test_a_misspelt_key_does_not_fall_on_another_output(script, kind):
    model = Loaded(script("def forward(self, a):\n    return {'logits': a}", ["a"], ["logit"]), kind)
    with pytest.raises(InferenceError, match=r"there is no 'logit'; the model's outputs are \['logits'\]"):
        model.infer({"a": A})


def test_a_model_that_takes_a_dict_gets_every_input_by_name(script, kind):
    source = "def forward(self, d: Dict[str, Tensor]):\n    return d['left'] - d['right']"
    assert lists(Loaded(script(source, ["right", "left"], ["y"]), kind).infer({"left": A, "right": B})) == {
        "y": [[-9, -18]]
    }


@pytest.mark.parametrize(
    ("arguments", "returned", "inputs"),
    [
        ("xs: List[Tensor]", "xs[0] - xs[1]", ["INPUT__0", "INPUT__1"]),
        ("xs: List[Tensor], k: int = 1", "xs[0] - k * xs[1]", ["left", "right"]),
        ("xs: List[Tensor], b: Optional[Tensor] = None", "xs[0] - xs[1]", ["xs.0", "xs.1"]),
        ("xs: List[Tensor], b", "xs[-1] - b", ["xs", "b"]),
        ("xs: List[Tensor], ys: List[Tensor]", "xs[-1] - ys[0]", ["INPUT__0", "INPUT__1"]),
        ("pair: Tuple[Tensor, Tensor]", "pair[0] - pair[1]", ["INPUT__0", "INPUT__1"]),
        ("pair: Tuple[Tensor, List[Tensor]]", "pair[0] - pair[1][0]", ["pair.0", "pair.1"]),
        ("d: Dict[str, Tensor], k: int = 1", "d['a'] - k * d['b']", ["a", "b"]),
    ],
)
def test_inputs_fill_lists_and_tuples(script, kind, arguments, returned, inputs):
    model = Loaded(script(f"def forward(self, {arguments}):\n    return {returned}", inputs, ["y"]), kind)
    assert lists(model.infer({inputs[1]: B, inputs[0]: A})) == {"y": [[-9, -18]]}


# The signature of torchvision's detectors. It finds the values above 1.
DETECTOR = """
def forward(self, images: List[Tensor], targets: Optional[List[Dict[str, Tensor]]] = None):
    losses: Dict[str, Tensor] = {}
    for image in images:
        assert image.dim() == 1
    return losses, [{'boxes': image[image > 1], 'scores': -image[image > 1]} for image in images]
"""


@pytest.mark.parametrize("names", [("boxes", "scores"), ("OUTPUT__0", "OUTPUT__1"), ("1.0.boxes", "1.0.scores")])
def test_a_detector_gets_a_list_of_one_image_and_its_results_go_by_key(script, kind, names):
    model = Loaded(script(DETECTOR, ["images"], names[::-1], ""), kind)
    assert lists(model.infer({"images": B[0]})) == {names[0]: [10, 20], names[1]: [-10, -20]}
    assert lists(model.infer({"images": -B[0]})) == {names[0]: [], names[1]: []}


def test_with_a_batch_dimension_each_row_is_one_of_a_detectors_images(script, kind):
    model = Loaded(script(DETECTOR, ["images"], ["boxes"]), kind)
    assert lists(model.infer({"images": np.concatenate([B, 2 * B])})) == {"boxes": [[10, 20], [20, 40]]}
    with pytest.raises(InferenceError, match="INVALID_ARGUMENT: send one image in each request"):
        model.infer({"images": np.concatenate([A, B])})
    joined = script(DETECTOR, ["images"], ["boxes"], "max_batch_size: 4 dynamic_batching {}")
    assert "dynamic_batching: must be removed" in load_error(joined, kind=kind)


def test_a_key_that_two_results_have_means_neither(script, kind):
    model = Loaded(script(DETECTOR, ["INPUT__0", "INPUT__1"], ["boxes"], ""), kind)
    with pytest.raises(InferenceError, match=r"there is no 'boxes'; the model's outputs are \['1.0.boxes',"):
        model.infer({"INPUT__0": A[0], "INPUT__1": B[0]})


def test_a_model_with_torchvisions_operators_asks_for_it(torch, models, tmp_path, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    source = "def forward(self, a):\n    return torch.ops.torchvision.made_up(a)"
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        library.define("made_up(Tensor a) -> Tensor")
        folder = models.script_model(
            tmp_path, "m", models.tensors("input", "a") + models.tensors("output", "y"), source
        )
    assert "this model needs torchvision's operators" in load_error(folder, kind=kind)


@pytest.mark.parametrize("context", [["sum", "negated"], [["sum", "negated"], ["loss"]]])
def test_an_exported_program_needs_no_class_for_its_results(torch, models, tmp_path, kind, context):
    """The contexts are those of Transformers' outputs and of a dataclass."""

    class Results(list):
        pass

    pytree, name = torch.utils._pytree, f"absent.{tmp_path.name}"
    pytree.register_pytree_node(
        Results, lambda r: (list(r), context), lambda r, _: Results(r), serialized_type_name=name
    )
    module = type("Model", (torch.nn.Module,), {"forward": lambda _, x: Results([x + x, -x])})()
    folder = models.exported_model(tmp_path, "m", None, module, torch.ones(1, 2))
    del pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]
    assert lists(Loaded(folder, kind).infer({"x": A})) == {"sum": [[2, 4]], "negated": [[-1, -2]]}


def test_an_optional_input_that_is_left_out_is_none_and_other_arguments_keep_their_defaults(script, kind):
    source = "def forward(self, a, b: Optional[Tensor], k: int = 3):\n    return a * k if b is None else a + b"
    optional = 'max_batch_size: 4 input { name: "b" data_type: TYPE_FP32 dims: -1 optional: true }'
    model = Loaded(script(source, ["a"], ["y"], optional), kind)
    assert [model.infer(inputs)["y"].tolist() for inputs in ({"a": A}, {"a": A, "b": B})] == [[[3, 6]], [[11, 22]]]


def test_strings_are_lists_of_text(script, kind):
    source = "def forward(self, words: List[str]):\n    return [word + '!' for word in words]"
    model = Loaded(script(source, ["words"], ["loud"], kind="STRING", dims=1), kind)
    good, bad = model.batch(*({"words": np.array(words, object)} for words in ([["ñ"], ["b"]], [[b"\xff"]])))
    assert good["loud"].tolist() == [["ñ!".encode()], [b"b!"]]
    assert bad.code is Code.INVALID_ARGUMENT and "not UTF-8" in bad.message


@pytest.mark.parametrize("datatype", sorted(set(DATATYPES) - {"BYTES"}))
def test_every_datatype_comes_back_from_a_transposed_view(script, kind, datatype):
    model = Loaded(
        script("def forward(self, a):\n    return a.t()", ["a"], ["y"], "", kind=datatype, dims="-1, -1"), kind
    )
    for shape in ((2, 3), (0, 3)):
        x = (np.arange(shape[0] * 3) % 4).reshape(shape).astype(dtype_of(datatype))
        y = model.infer({"a": x})["y"]
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.T.shape, x.T.tobytes())


def test_a_model_may_write_to_its_input_and_a_retry_gets_the_original(script, kind):
    source = "def forward(self, a):\n    a.add_(1)\n    assert bool(a.max() < 9), 'too large'\n    return a"
    good, bad = Loaded(script(source, ["a"], ["y"]), kind).batch({"a": A}, {"a": B})
    assert good["y"].tolist() == [[2, 3]] and bad.message.endswith("RuntimeError: AssertionError: too large")


def test_an_output_of_another_type_than_configured_is_an_error(script, kind):
    with pytest.raises(InferenceError, match="output 'y' is TYPE_INT64, but the configuration says TYPE_FP32"):
        Loaded(script("def forward(self, a):\n    return a.long()", ["a"], ["y"]), kind).infer({"a": A})


@pytest.mark.parametrize(
    ("source", "inputs", "outputs", "error"),
    [
        (SUBTRACT, ["a"], ["y"], "input: the model cannot run without ['b']"),
        (SUBTRACT, ["INPUT__0", "INPUT__2"], ["y"], "input[1]: 'INPUT__2' means input 2, counting from 0, but"),
        (SUBTRACT, ["b", "aa"], ["y"], "input[1]: there is no 'aa', and by order 'b' would not be the model's 'b'"),
        (SUBTRACT, ["a", "x__0"], ["y"], "input[1]: 'x__0' and 'a' both mean 'a'"),
        (SUBTRACT, ["a", "b"], ["OUTPUT__2"], "output[0]: 'OUTPUT__2' means output 2"),
        ("def forward(self, a, k: int):\n    return a * k", ["a", "k"], ["y"], "which takes int and not a tensor"),
        ("def forward(self, p: Tuple[Tensor, Tensor]):\n    return p[1]", ["p.0"], ["y"], "cannot run without ['p.1']"),
        (SUBTRACT, [], [], "input: must be written, with data_type and dims"),
        ("def other(self, a):\n    return a", ["a"], ["y"], "has no forward method"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused_at_the_load(script, kind, source, inputs, outputs, error):
    assert error in load_error(script(source, inputs, outputs), kind=kind)


def test_a_file_that_is_no_program_says_what_it_is(torch, models, tmp_path, kind):
    torch.save(models.perceptron().state_dict(), weights := io.BytesIO())
    for content, error in ((weights.getvalue(), "holds weights or a pickle"), (weights.getvalue()[:99], "not a whole")):
        assert error in load_error(write_model(tmp_path, "m", None, {"model.pt": content}), kind=kind)


def test_a_bad_parameter_is_named(script, kind):
    parameter = 'parameters { key: "INFERENCE_MODE" value { string_value: "maybe" } }'
    assert "parameters.INFERENCE_MODE: must be one of true" in load_error(
        script(SUBTRACT, "ab", "y", parameter), kind=kind
    )


def test_a_model_gets_its_share_of_the_cores_and_tritons_switches(torch, script, kind):
    source = "def forward(self, a):\n    return a"
    switch = 'parameters { key: "DISABLE_CUDNN" value { string_value: "true" } }'
    Loaded(script(source, ["a"], ["y"], switch), kind, threads=2)
    assert (torch.get_num_threads(), torch.backends.cudnn.enabled) == (2, False)
    Loaded(
        script(source, ["a"], ["y"], 'parameters { key: "INTRA_OP_THREAD_COUNT" value { string_value: "1" } }'),
        kind,
        threads=2,
    )
    assert (torch.get_num_threads(), torch.backends.cudnn.enabled) == (1, True)


def test_an_exported_program_describes_itself_and_takes_every_kind_of_name(torch, models, tmp_path, kind):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = models.perceptron()

        def forward(self, features, scale, *, bias):
            scores = self.net(features) * scale + bias + torch.arange(4)
            return collections.OrderedDict(scores=scores, best=scores.argmax(1))

    tagger, rows = Tagger(), {0: torch.export.Dim("rows")}
    options = {"kwargs": {"bias": torch.ones(2, 1)}, "dynamic_shapes": {"features": rows, "scale": None, "bias": rows}}
    folder = models.exported_model(tmp_path, "m", None, tagger, torch.ones(2, 4), 3, **options)
    x, bias = np.random.default_rng(0).normal(size=(3, 4)).astype("f4"), np.float32([[1], [2], [3]])
    expected = tagger(torch.tensor(x), 3, bias=torch.tensor(bias))

    model = Loaded(folder, kind)
    described = [(t["name"], t["data_type"], t["dims"]) for t in (*model.config["input"], *model.config["output"])]
    assert described == [
        ("features", "TYPE_FP32", [4]),
        ("bias", "TYPE_FP32", [1]),
        ("scores", "TYPE_FP32", [4]),
        ("best", "TYPE_INT64", [1]),
    ]
    assert (model.config["max_batch_size"], model.config["default_model_filename"]) == (4, "model.pt2")
    for count in (3, 1):
        answer = model.infer({"features": x[:count], "bias": bias[:count]})
        np.testing.assert_allclose(answer["scores"], expected["scores"].detach()[:count], atol=1e-5)
        assert answer["best"].ravel().tolist() == expected["best"].tolist()[:count]

    config = folder / "config.pbtxt"
    for features, offset, scores in (
        ("INPUT__0", "INPUT__2", "OUTPUT__0"),
        ("ARGS[0]", "KWARGS[bias]", "RESULT[scores]"),
    ):
        config.write_text(f'input [ {{ name: "{offset}" }}, {{ name: "{features}" }} ] output {{ name: "{scores}" }}')
        model = Loaded(folder, kind)
        answer = model.infer({features: x, offset: bias})
        np.testing.assert_allclose(answer[scores], expected["scores"].detach(), atol=1e-5)
    config.write_text('input { name: "features" } output { name: "scores" }')
    assert "the model also needs ['bias']" in load_error(folder, kind=kind)


def test_the_bounds_of_an_exported_dimension_hold_and_a_file_that_is_cut_short_says_so(torch, models, tmp_path, kind):
    sizes = {0: torch.export.Dim("rows", max=3), 1: torch.export.Dim("length", max=16)}
    folder = models.exported_model(tmp_path, "m", None, torch.nn.ReLU(), torch.ones(2, 4), dynamic_shapes=(sizes,))
    model = Loaded(folder, kind)
    assert (model.config["max_batch_size"], model.config["dynamic_batching"]["preferred_batch_size"]) == (3, [3])
    with pytest.raises(InferenceError, match="INVALID_ARGUMENT: the program was not exported for these shapes"):
        model.infer({"input": np.ones((1, 17), "f4")})
    (folder / "config.pbtxt").write_text("max_batch_size: 8")
    assert "max_batch_size: must be at most 3" in load_error(folder, kind=kind)
    (file := folder / "1/model.pt2").write_bytes(file.read_bytes()[:-200])
    assert "is not a whole" in load_error(folder, kind=kind)


def test_an_exported_program_is_joined_only_if_its_rows_are_independent(tmp_path):
    import torch

    from support.backends.torch_models import exported_model

    def load(name, forward):
        module = type("Model", (torch.nn.Module,), {"forward": forward})()
        shapes = ({0: torch.export.Dim("rows")},)
        return Loaded(exported_model(tmp_path, name, None, module, torch.ones(3, 2), dynamic_shapes=shapes))

    model = load("sums", lambda _, x: x.cumsum(0))
    assert model.config["max_batch_size"] == 0
    assert model.infer({"x": np.ones((5, 2), "f4")})["OUTPUT__0"][:, 0].tolist() == [1, 2, 3, 4, 5]
    assert "its graph has aten.index" in load("drops", lambda _, x: x[x[:, 0] < 1e6]).model.batching.reason


def test_a_module_that_is_served_as_a_function_is_not_left_in_training_mode(cluster):
    source = """import torch
class Net(torch.nn.Dropout):
    def forward(self, x: list[float]):
        return super().forward(torch.tensor(x))
"""
    (cluster.folder / "net.py").write_text(source)
    cluster.up("--model=net.py:Net")
    assert cluster.request("POST", "/v2/models/Net/predict", {"x": [1, 2]}).json == [1, 2]


@pytest.mark.parametrize("writer", ["traced_model", "exported_model"])
def test_instances_map_one_copy_of_the_weights_which_overwriting_leaves_alone(tmp_path, monkeypatch, torch, writer):
    from support.backends import torch_models

    def load(weight):
        torch.nn.init.constant_((layer := torch.nn.Linear(2048, 1024, bias=False)).weight, weight / 2048)
        config = torch_models.tensors("input", "x", dims=2048) + torch_models.tensors("output", "y", dims=1024)
        return Loaded(getattr(torch_models, writer)(tmp_path, "m", config, layer, torch.ones(2048)), has_peers=True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    models = [load(3), load(5)]
    assert [model.infer({"x": np.ones(2048, np.float32)})["y"][0] for model in models] == [3, 5]
    maps = psutil.Process().memory_maps()
    assert [entry.rss >> 20 for entry in maps if entry.path.startswith(str(tmp_path / "cache"))] == [8, 8]
