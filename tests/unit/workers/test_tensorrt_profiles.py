"""Profile choice, and what a configuration says about an engine."""

import pytest

from inferfleet.scheduler.repository.model_folder import read_model
from inferfleet.schemas.errors import ConfigError, InferenceError
from inferfleet.workers.backends.tensorrt.config import Port, complete_from_engine, filename_for, profiles_by_group
from inferfleet.workers.backends.tensorrt.profiles import Profile, Range, choose_profile, cut_batch
from inferfleet.workers.backends.tensorrt.recipe import Recipe
from support.models import write_model

SHORT = Profile(0, {"x": Range((4, 1), (8, 8), (8, 16))})
LONG = Profile(1, {"x": Range((1, 1), (2, 64), (4, 64))})


@pytest.fixture
def configure(tmp_path):
    def configure(text="", **shapes):
        for key, value in shapes.items():
            text += f' parameters {{ key: "trt_profile_{key}_shapes" value {{ string_value: "{value}" }} }}'
        spec = read_model(write_model(tmp_path, "m", f'backend: "tensorrt" {text}', {"model.plan": b"x"}), 60)
        assert not spec.error
        return spec.config

    return configure


def test_the_nearest_profile_that_fits_is_chosen():
    wide = Profile(2, {"x": Range((1, 1), (4, 16), (8, 64))})
    assert [choose_profile([SHORT, LONG, wide], {"x": x}) for x in [(8, 8), (4, 15), (2, 60), (8, 60)]] == [0, 2, 1, 2]


@pytest.mark.parametrize(
    ("profiles", "shape", "pieces"),
    [
        ([SHORT], (6, 8), [(0, 0, 6, 6)]),
        ([SHORT], (1, 8), [(0, 0, 1, 4)]),
        ([SHORT], (0, 8), [(0, 0, 0, 4)]),
        ([SHORT], (10, 8), [(0, 0, 8, 8), (0, 8, 10, 4)]),
        ([SHORT, LONG], (10, 8), [(0, 0, 8, 8), (1, 8, 10, 2)]),
        ([SHORT, LONG], (8, 17), [(1, 0, 4, 4), (1, 4, 8, 4)]),
    ],
)
def test_a_batch_is_cut_or_filled_to_fit(profiles, shape, pieces):
    assert cut_batch(profiles, {"x": shape}) == pieces


@pytest.mark.parametrize("choose", [choose_profile, cut_batch])
def test_a_shape_that_fits_no_profile_is_told_the_ranges(choose):
    with pytest.raises(InferenceError) as raised:
        choose([SHORT, LONG], {"x": (4, 65)})
    assert str(raised.value) == (
        "INVALID_ARGUMENT: no optimization profile in use takes 'x' [4, 65]: "
        "profile 0 takes 'x' [4..8, 1..16]; profile 1 takes 'x' [1..4, 1..64]"
    )


def test_each_group_has_its_profiles(configure):
    config = configure('instance_group [{ name: "a" profile: ["2", "1"] }, { name: "b" }]')
    assert profiles_by_group(config, 3, [0]) == {"a": [1, 2], "b": [0]}
    with pytest.raises(ConfigError, match=r"instance_group\[0\].profile: the engine has no profile '2'"):
        profiles_by_group(config, 2, [0])


def test_a_plan_for_a_compute_capability_stays_inside_the_folder(configure):
    config = configure() | {"cc_model_filenames": {"8.0": "../a.plan"}}
    assert filename_for(config, "9.0") == "model.plan"
    with pytest.raises(ConfigError, match="inside"):
        filename_for(config, "8.0")


def complete(config, dims, profiles=None, is_shape_tensor=False):
    profiles = profiles or [Profile(0, {"x": Range(dims, dims, dims)})]
    complete_from_engine(config, [Port("x", "FP32", dims, is_shape_tensor)], [Port("y", "FP32", dims)], profiles)
    return config["max_batch_size"], config["input"][0]["dims"]


@pytest.mark.parametrize(
    ("text", "dims", "completed"),
    [
        ("", (-1, -1), (8, [-1])),
        ("max_batch_size: 2", (-1, -1), (2, [-1])),
        ('input { name: "x" dims: [-1, -1] }', (-1, -1), (0, [-1, -1])),
        ('input { name: "x" dims: 8 } output { name: "y" dims: 8 }', (-1, -1), (8, [8])),
        ("", (1, 3), (1, [3])),
        ("", (4, 3), (0, [4, 3])),
        ("max_batch_size: 2", (4, 3), (2, [3])),
    ],
)
def test_batching_comes_from_the_profiles(configure, text, dims, completed):
    assert complete(configure(text), dims, [LONG, SHORT] if -1 in dims else None) == completed


def test_a_configuration_that_the_engine_contradicts(configure):
    with pytest.raises(ConfigError, match=r"gives shape \[-1, 17\], but the profiles in use take \[4..8, 1..16\]"):
        complete(configure('input { name: "x" dims: 17 }'), (-1, -1), [SHORT])
    with pytest.raises(ConfigError, match=r"must be 0: shape tensors cannot be batched, and \['x'\]"):
        complete(configure("max_batch_size: 2"), (2,), is_shape_tensor=True)
    with pytest.raises(ConfigError, match="is_shape_tensor: the engine's 'x' is not one"):
        complete(configure('input { name: "x" is_shape_tensor: true }'), (2,))


@pytest.mark.parametrize(
    ("text", "shapes", "ranges"),
    [
        ('input { name: "x" dims: 3 }', {}, [((1, 3), (4, 3), (4, 3))]),
        ('max_batch_size: 16 input { name: "x" dims: 3 }', {}, [((1, 3), (16, 3), (16, 3))]),
        ("", {"max": "x:8x64"}, [((1, 1), (8, 64), (8, 64))]),
        ("", {"min": "x:2x2", "max": "x:8x4, x:2x64"}, [((2, 2), (8, 4), (8, 4)), ((2, 2), (2, 64), (2, 64))]),
    ],
)
def test_profiles_to_build(configure, text, shapes, ranges):
    assert [p.ranges["x"] for p in Recipe.of(configure(text, **shapes)).profiles({"x": (-1, -1)})] == ranges


@pytest.mark.parametrize(
    ("shapes", "told"),
    [
        ({}, "must give the largest shape of 'x:0', as \"x:0:4x3xN\""),
        ({"max": "x:0:8by3"}, "must be like"),
        ({"max": "w:8x3x2"}, "no input 'w'"),
        ({"max": "x:0:8x4x2"}, r"gives 'x:0' \[8, 4, 2\], but the model has \[-1, 3, -1\]"),
        ({"max": "x:0:8x3x2", "opt": "x:0:9x3x2"}, "must not shrink"),
    ],
)
def test_shapes_that_cannot_be_built(configure, shapes, told):
    with pytest.raises(ConfigError, match=told):
        Recipe.of(configure(**shapes)).profiles({"x:0": (-1, 3, -1)})
