"""Packages import only those before them, no modules import each other, and what decides does no I/O."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ORDER = ["schemas", "runtime", "client", "scheduler", "workers", "gateway", "cli"]
POLICIES = {"scheduler.policy", "scheduler.sequences.step_queues", "scheduler.sequences.steps"}
# What schemas and policies may import. A list of what they may not would miss the next way to do I/O.
WITHOUT_IO = {
    *("bisect", "codecs", "collections", "contextlib", "dataclasses", "enum", "functools", "hashlib", "heapq"),
    *("itertools", "json", "math", "re", "struct", "typing", "pathlib.PurePosixPath", "urllib.parse"),
    "gc.get_referents",
    *("google.protobuf", "ml_dtypes", "msgpack", "msgspec", "numpy", "orjson", "webencodings"),
}
# It loads Triton's schema from an installed package.
EXCEPTIONS = {"schemas.protos": {"importlib", "sys", "threading"}}


def imports_in(module, source):
    """Line, full name, and whether it is written as a relative import."""
    package = f"inferfleet.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{origin}.{alias.name}", node.level > 0) for alias in node.names)


def is_under(name, parents):
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def fault_in(module, name, is_relative):
    home, pure = module.partition(".")[0], {"schemas", *POLICIES}
    if is_relative:
        name = name.removeprefix("inferfleet.")
        target = name.partition(".")[0]
        if ORDER.index(target) > ORDER.index(home) or (home, target) == ("gateway", "workers"):
            return f"{home} may not import {target}"
    elif is_under(name, ["inferfleet", *ORDER]):
        return "must be a relative import"
    if is_under(module, pure) and not is_under(name, pure | WITHOUT_IO | EXCEPTIONS.get(module, set())):
        return "may do I/O"
    return None


def faults_in(module, source):
    return [
        f"{module}:{line}: {name}: {fault}"
        for line, name, is_relative in imports_in(module, source)
        if (fault := fault_in(module, name, is_relative))
    ]


def modules_in(*packages):
    files = sorted(file for package in packages for file in (ROOT / package).rglob("*.py"))
    return {".".join(file.relative_to(ROOT).with_suffix("").parts): file.read_bytes() for file in files}


def circle_in(modules):
    """Modules that import each other, or none. Imports in functions and those only for type checkers count."""

    def home_of(name):
        while name and not (found := {name, f"{name}.__init__"} & modules.keys()):
            name = name.rpartition(".")[0]
        return found if name else set()

    graph = graphlib.TopologicalSorter()
    for module, source in modules.items():
        for _, name, is_relative in imports_in(module, source):
            if is_relative:
                graph.add(module, *home_of(name.removeprefix("inferfleet.")) - {module})
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def test_no_modules_import_each_other():
    assert circle_in(modules_in(*ORDER)) == set()


@pytest.mark.parametrize(
    "modules",
    [
        {"cli.a": "from .b import B", "cli.b": "if TYPE_CHECKING:\n from .a import A"},
        {"cli.a": "from . import b", "cli.b": "from .c import C", "cli.c": "def late():\n from . import a"},
        {"cli.up.__init__": "from .a import A", "cli.up.a": "from . import LIMIT"},
    ],
)
def test_a_planted_circle_is_caught(modules):
    assert circle_in(modules | {"cli.other": "from .a import A"}) == modules.keys()


@pytest.mark.parametrize("package", ORDER)
def test_the_source_keeps_the_import_order(package):
    modules = modules_in(package)
    assert modules
    assert [fault for module, source in modules.items() for fault in faults_in(module, source)] == []


def test_every_package_and_policy_that_is_checked_exists_and_no_package_is_left_out():
    assert {file.parent.name for file in ROOT.glob("*/__init__.py")} - {"tests"} == set(ORDER)
    assert all(any(ROOT.glob(f"{policy.replace('.', '/')}*")) for policy in POLICIES)


@pytest.mark.parametrize(
    ("module", "source", "fault"),
    [
        ("runtime.bus", "from ..client.api import Client", "runtime may not import client"),
        ("client.__init__", "from .. import cli", "client may not import cli"),
        ("workers.backends.onnx", "def late():\n from ...gateway import core", "workers may not import gateway"),
        ("gateway.core", "from ..workers.model import Model", "gateway may not import workers"),
        ("cli.main", "import inferfleet.schemas", "must be a relative import"),
        ("cli.main", "from schemas import tensor", "must be a relative import"),
        ("schemas.tensor", "import socket", "may do I/O"),
        ("schemas.config_rules", "from pathlib import Path", "may do I/O"),
        ("scheduler.policy.batching", "from time import monotonic", "may do I/O"),
        ("scheduler.policy.pulling", "from ...runtime.logs import log", "may do I/O"),
        ("scheduler.policy.pulling", "from .. import sweeper", "may do I/O"),
    ],
)
def test_a_planted_violation_is_caught(module, source, fault):
    [found] = faults_in(module, source)
    assert found.startswith(module) and found.endswith(fault)
