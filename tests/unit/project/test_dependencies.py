"""What pyproject.toml lets a user install, beside what these tests are running on."""

import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE = [Requirement(text) for text in PROJECT["dependencies"]]
EXTRAS = {name: [Requirement(text) for text in texts] for name, texts in PROJECT["optional-dependencies"].items()}
DECLARED = [one for group in (CORE, *EXTRAS.values()) for one in group if one.name != "inferfleet"]
BOUNDS = {one.name: one.specifier for one in DECLARED}
CORE_EXTRAS, OTHER_EXTRAS = (
    re.findall(r"--editable \.\[(.+)]", (ROOT / f"requirements-{name}.txt").read_text())[0].split(",")
    for name in ("dev", "all")
)
TESTED_EXTRAS = CORE_EXTRAS + OTHER_EXTRAS
# Builds of one project, of which an environment holds only one.
TWINS = [("onnxruntime", "onnxruntime-gpu"), ("tensorflow-cpu", "tensorflow"), ("xgboost-cpu", "xgboost")]


def brought_by(extra):
    """What an extra installs on this machine, with what the extras that it names do."""
    for one in EXTRAS[extra]:
        if not one.marker or one.marker.evaluate():
            yield from (more for name in one.extras for more in brought_by(name)) if one.name == "inferfleet" else [one]


def is_one_minor_release(specifier):
    return [(bound.operator, len(Version(bound.version).release)) for bound in specifier] == [("~=", 3)]


def test_only_dependencies_whose_private_parts_are_used_are_held_to_one_minor_release():
    assert {one.name for one in CORE if is_one_minor_release(one.specifier)} == {"hpack", "nats-py"}
    assert [one for one in CORE if version(one.name) not in one.specifier] == []


@pytest.mark.parametrize("extra", TESTED_EXTRAS)
def test_an_extra_admits_only_the_minor_release_that_is_installed(extra, pytestconfig):
    if extra in OTHER_EXTRAS and pytestconfig.getoption("core"):
        pytest.skip("only `make test-all` installs it")
    for needed in brought_by(extra):
        assert version(needed.name) in needed.specifier, f"{needed} is not what the tests run on"
        assert is_one_minor_release(needed.specifier)


def test_every_extra_is_tested_itself_or_as_another_build_of_the_same_release():
    assert all(BOUNDS[one] == BOUNDS[other] for one, other in TWINS)
    tested = {one.name for extra in TESTED_EXTRAS for one in brought_by(extra)} | {one.name for one in CORE}
    tested |= {name for twins in TWINS if tested & set(twins) for name in twins}
    assert {one.name for extra in EXTRAS for one in brought_by(extra)} - tested == {"tensorrt-cu13"}


def test_tensorrt_is_the_major_release_that_onnx_runtime_loads_and_for_the_same_cuda():
    # Read from the wheels of these releases: libcudart.so.13 and libnvinfer.so.10, and cuda-toolkit 13.0.
    assert (BOUNDS["onnxruntime-gpu"], BOUNDS["torch"]) == ("~=1.32.0", "~=2.13.0"), "read the new wheels' needs"
    assert list(BOUNDS["tensorrt-cu13"].filter(["9.3", "10.16", "11.0"])) == ["10.16"]
    assert list(BOUNDS["cuda-bindings"].filter(["12.9", "13.5.1", "14.0"])) == ["13.5.1"]
