"""Opens PyTorch's files, each as a function from named inputs to named outputs."""

import contextlib
import importlib
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ....runtime.logs import log
from ....schemas.config.model_config import Config
from ....schemas.errors import ConfigError, LoadError, invalid, missing_extra
from ..declared import Declared, complete_config
from .arguments import TENSOR_TYPES, UNDESCRIBED, binder
from .dependencies import with_dependencies
from .names import Path as ValuePath
from .names import Place, bracketed, configured, leaves, match, result_places

try:
    # By name, so that the type checker does not read all of PyTorch.
    torch: Any = importlib.import_module("torch")
except ModuleNotFoundError:
    raise missing_extra("torch", "torch") from None

Call = Callable[[dict[str, Any]], dict[str, Any]]


class Program(NamedTuple):
    call: Call
    # The operators whose output's size depends on the values, where the file tells.
    selecting_operators: frozenset[str] = frozenset()
    weights: tuple[Any, ...] = ()


DATATYPES = {
    **{
        getattr(torch, f"{sign}int{bits}"): f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)
    },
    **{getattr(torch, f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
}
_SHAPE_GUARDS = ("Guard failed", "Expected input at")
_PER_IMAGE = "List[Dict[str, Tensor]]"
_UNEVEN = "the model's results for different images can differ in size, and so cannot form a batch"


def open_program(path: Path, config: Config, device: Any) -> Program:
    """Opens a model's file. With no `device`, everything stays where the file has it."""
    entries = _entries_of(path)
    if any("/data/aotinductor/" in entry for entry in entries):
        opener = _open_compiled
    elif any(entry.endswith(("/archive_format", "/serialized_exported_program.json")) for entry in entries):
        opener = _open_exported
    elif any(entry.endswith("/constants.pkl") for entry in entries):
        opener = _open_script
    else:
        raise LoadError(f"{path} holds weights or a pickle, not a program; save it with torch.jit or torch.export")
    try:
        with warnings.catch_warnings(action="ignore"):
            return opener(path, config, device)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise LoadError(f"PyTorch {torch.__version__} cannot load {path}: {str(error).strip()}") from None


def _entries_of(path: Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        # The end of a file that was cut short can be that of an archive within it.
        if any(entry.header_offset == 0 for entry in archive.infolist()):
            return [f"/{name}" for name in archive.namelist()]
    raise LoadError(f"{path} is not a whole TorchScript or torch.export file")


def _open_script(path: Path, config: Config, device: Any) -> Program:
    module = with_dependencies(lambda: torch.jit.load(path, map_location=device)).eval()
    if not module._c._has_method("forward"):
        raise LoadError(f"{path} has no forward method")
    schema = module.forward.schema
    arguments, returned = schema.arguments[1:], schema.returns[0].type
    name_results = _namer_of_results(config)
    if (results := _example_of(returned)) is not None:
        name_results(results)
    bind = binder(config, arguments)

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        return name_results(module.forward(**bind(inputs)))

    is_detector = [str(a.type) for a in arguments[:1]] == ["List[Tensor]"] and _PER_IMAGE in str(returned)
    if not (is_detector and config["max_batch_size"] and len(configured(config, "input")) == 1):
        return Program(call, weights=tuple(module.parameters()))
    if config["max_batch_size"] > 1 and "dynamic_batching" in config:
        raise ConfigError("dynamic_batching", f"must be removed: {_UNEVEN}")
    return Program(partial(_call_by_rows, call), weights=tuple(module.parameters()))


def _call_by_rows(call: Call, inputs: dict[str, Any]) -> dict[str, Any]:
    """Runs a detector, which takes images without a batch dimension, on each row, and stacks the results."""
    ((name, images),) = inputs.items()
    results = [call({name: image}) for image in images]
    if not results or any(one[key].shape != results[0][key].shape for one in results for key in one):
        raise invalid(f"send one image in each request: {_UNEVEN}")
    return {key: torch.stack([one[key] for one in results]) for key in results[0]}


def _example_of(kind: Any) -> Any:
    """A value of this TorchScript type, if the type fixes how many tensors that holds."""
    if str(kind) in TENSOR_TYPES:
        return 0
    if isinstance(kind, torch.TupleType) and str(kind).startswith("Tuple["):
        members = tuple(map(_example_of, kind.elements()))
        return None if None in members else members
    return None


def _namer_of_results(config: Config) -> Callable[[Any], dict[str, Any]]:
    known: dict[tuple[ValuePath, ...], dict[str, int]] = {}

    def name_results(results: Any) -> dict[str, Any]:
        found = dict(leaves(results))
        if (chosen := known.get(paths := tuple(found))) is None:
            known.clear()
            chosen = known[paths] = match(config, "output", result_places(paths))
        return {name: found[paths[index]] for name, index in chosen.items()}

    return name_results


def _read_exported(path: Path) -> Any:
    if not any(entry.endswith("/archive_format") for entry in _entries_of(path)):
        return torch.export.load(path)
    # torch.export.load calls this, but only logs why it fails.
    programs = importlib.import_module("torch.export.pt2_archive._package").load_pt2(path).exported_programs
    if "model" not in programs:
        raise LoadError(f"{path} holds the programs {list(programs)}; write one with torch.export.save")
    return programs["model"]


def _open_exported(path: Path, config: Config, device: Any) -> Program:
    program = with_dependencies(lambda: _read_exported(path))
    if device is not None:
        program = importlib.import_module("torch.export.passes").move_to_device_pass(program, device)
    signature, values = program.graph_signature, {node.name: node.meta.get("val") for node in program.graph.nodes}
    taken, given = (
        [spec.arg for spec in specs if spec.kind.name.startswith("USER_") and "MUTATION" not in spec.kind.name]
        for specs in (signature.input_specs, signature.output_specs)
    )
    in_spec, out_spec = program.call_spec
    sides = {
        "input": (_argument_places(in_spec, [a.name for a in taken]), taken),
        "output": (_results(out_spec), given),
    }
    declared: dict[str, list[Declared]] = {}
    chosen: dict[str, dict[str, int]] = {}
    for side, (places, arguments) in sides.items():
        tensors = {i: values[a.name] for i, a in enumerate(arguments) if isinstance(values.get(a.name), torch.Tensor)}
        named = match(config, side, places) if config[side] else {}
        chosen[side] = named | {places[index].names[0]: index for index in tensors if index not in named.values()}
        declared[side] = [_declared(name, tensors.get(index)) for name, index in chosen[side].items()]
    is_written = bool(config["max_batch_size"])
    complete_config(config, declared["input"], declared["output"])
    if config["max_batch_size"]:
        shapes = [values[taken[index].name].shape for index in chosen["input"].values()]
        _limit_batches(config, [program.range_constraints.get(_symbol(shape[0])) for shape in shapes], is_written)
    if any("dropout" in str(node.target) and node.args[2:3] == (True,) for node in program.graph.nodes):
        log.warning("the program was exported without .eval(), so its dropout makes the answers random")
    # An argument that was no tensor at the export is part of the program, and must be given again.
    constants = [getattr(argument, "value", None) for argument in taken]
    # The export notes each size that depends on values, and not only on shapes.
    selecting = frozenset(str(node.target) for node in program.graph.nodes if node.meta.get("unbacked_bindings"))
    call = _flat_caller(module := program.module(), in_spec, constants, chosen["input"], chosen["output"])
    return Program(call, selecting, tuple(module.parameters()))


def _symbol(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else None


def _limit_batches(config: Config, ranges: list[Any], is_written: bool) -> None:
    most = min((int(bounds.upper) for bounds in ranges if bounds and bounds.upper < 1 << 31), default=1 << 31)
    if most < config["max_batch_size"]:
        if is_written:
            raise ConfigError("max_batch_size", f"must be at most {most}, the bound that the program was exported with")
        config["max_batch_size"] = most
        if batching := config.get("dynamic_batching"):
            batching["preferred_batch_size"] = sorted({min(size, most) for size in batching["preferred_batch_size"]})


def _open_compiled(path: Path, config: Config, device: Any) -> Program:
    """Opens a package that AOTInductor has compiled."""
    if not (config["input"] and config["output"]):
        raise ConfigError("output" if config["input"] else "input", UNDESCRIBED)
    index = {} if device is None or device.index is None else {"device_index": device.index}
    compiled = importlib.import_module("torch._inductor").aoti_load_package(str(path), **index)
    if device is not None and (built_for := compiled.get_metadata()["AOTI_DEVICE_KEY"]) != device.type:
        raise LoadError(f"{path} was compiled for {built_for}, and instance_group puts it on {device.type}")
    in_spec, out_spec = with_dependencies(
        lambda: [torch.utils._pytree.treespec_loads(spec) for spec in compiled.loader.get_call_spec()]
    )
    arguments = _argument_places(in_spec, [""] * in_spec.num_leaves)
    inputs = match(config, "input", arguments)
    if missing := [place.names[0] for index, place in enumerate(arguments) if index not in inputs.values()]:
        raise ConfigError("input", f"the model also needs {missing}")
    outputs = match(config, "output", _results(out_spec))
    return Program(_flat_caller(compiled, in_spec, [None] * len(arguments), inputs, outputs))


def _flat_caller(
    function: Any, in_spec: Any, constants: list[Any], inputs: dict[str, int], outputs: dict[str, int]
) -> Call:
    def call(given: dict[str, Any]) -> dict[str, Any]:
        flat = constants.copy()
        for name, value in given.items():
            flat[inputs[name]] = value
        arguments, keywords = in_spec.unflatten(flat)
        try:
            results = torch.utils._pytree.tree_leaves(function(*arguments, **keywords))
        except (AssertionError, RuntimeError) as error:
            if str(error).startswith(_SHAPE_GUARDS):
                raise invalid(f"the program was not exported for these shapes: {error}") from None
            raise
        return {name: results[index] for name, index in outputs.items()}

    return call


def _paths_in(spec: Any) -> list[ValuePath]:
    return [path for path, _ in leaves(spec.unflatten(range(spec.num_leaves))) if spec.num_leaves]


def _argument_places(spec: Any, own_names: list[str]) -> list[Place]:
    places = []
    for index, (((group, _), *path), own) in enumerate(zip(_paths_in(spec), own_names, strict=True)):
        names = (own, f"INPUT__{index}", bracketed("KWARGS" if group else "ARGS", tuple(path)))
        places.append(Place(tuple(filter(None, names))))
    return places


def _results(spec: Any) -> list[Place]:
    return result_places(_paths_in(spec))


def _declared(name: str, value: Any) -> Declared:
    if value is None:
        return Declared(name, None, None)
    return Declared(name, DATATYPES.get(value.dtype), [size if type(size) is int else -1 for size in value.shape])
