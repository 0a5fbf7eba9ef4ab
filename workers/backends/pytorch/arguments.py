"""Puts a request's tensors into the arguments of a TorchScript `forward`: tensors, and tuples and lists of them."""

from collections.abc import Callable
from typing import Any

from ....schemas.config.model_config import Config
from ....schemas.errors import ConfigError
from .names import Place, configured, match

_DICT, _LIST = "Dict[str, Tensor]", "List[Tensor]"
TENSOR_TYPES = ("Tensor", "Optional[Tensor]", "List[str]", "Optional[List[str]]")
UNDESCRIBED = "must be written, with data_type and dims, since this kind of file does not describe its tensors"

# From the inputs, by name, to `forward`'s keyword arguments.
Binder = Callable[[dict[str, Any]], dict[str, Any]]


def binder(config: Config, arguments: list[Any]) -> Binder:
    """Matches the configured inputs to the arguments of `forward`'s schema, or raises a ConfigError."""
    fields = configured(config, "input")
    # A lone dict takes every input, under its own name.
    if arguments and str(arguments[0].type) == _DICT and all(map(_has_own_value, arguments[1:])):
        return lambda inputs: {arguments[0].name: inputs}
    # The type of each place for an input, by its dotted path, such as `state.1`.
    kinds = {path: kind for a in arguments for path, kind in _members(a.name, a.type).items()}
    lists = [path for path, kind in kinds.items() if kind == _LIST]
    # One list can take the inputs that the other places leave over.
    others = sum(kind in TENSOR_TYPES for kind in kinds.values())
    length = max(1, len(fields) - others) if len(lists) == 1 else 1
    lengths = {path: max(length, sum(name.startswith(f"{path}.") for name in fields)) for path in lists}
    places = [place for path in kinds for place in _places(path, lengths.get(path))]
    paths = {name: places[index].names[-1] for name, index in match(config, "input", places).items()}
    for name, path in paths.items():
        if (kind := kinds.get(path, "Tensor")) not in TENSOR_TYPES:
            problem = f"{name!r} means the argument {path!r}, which takes {kind} and not a tensor"
            raise ConfigError(fields[name], f"{problem}; wrap the model in a module that takes tensors")

    optional = {entry["name"] for entry in config["input"] if entry["optional"]}
    always = {path for name, path in paths.items() if name not in optional}
    used = {path.partition(".")[0] for path in paths.values()}
    # An argument with a default may be left out, but not in part.
    defaults = {a.name for a in arguments if a.has_default_value() and (a.name in kinds or a.name not in used)}
    needed = [
        path
        for path, kind in kinds.items()
        if not (path in always or f"{path}.0" in always or kind.startswith("Optional"))
        and path.partition(".")[0] not in defaults
    ]
    if needed:
        raise ConfigError("input", f"the model cannot run without {needed}" if paths else UNDESCRIBED)
    nothing = dict.fromkeys(a.name for a in arguments if not a.has_default_value())
    builders = {a.name: _builder(a.name, a.type, lengths) for a in arguments if a.name in used or a.name in nothing}

    def bind(inputs: dict[str, Any]) -> dict[str, Any]:
        given = {paths[name]: value for name, value in inputs.items()}
        return nothing | {name: value for name, build in builders.items() if (value := build(given)) is not None}

    return bind


def _has_own_value(argument: Any) -> bool:
    return argument.has_default_value() and str(argument.type) not in TENSOR_TYPES


def _members(path: str, kind: Any) -> dict[str, str]:
    if kind.kind() != "TupleType":
        return {path: str(kind)}
    return {
        p: k for index, member in enumerate(kind.elements()) for p, k in _members(f"{path}.{index}", member).items()
    }


def _places(path: str, length: int | None) -> list[Place]:
    """A list's own name means its first item."""
    if length is None:
        return [Place((path,))]
    return [Place((path, f"{path}.0")), *(Place((f"{path}.{index}",)) for index in range(1, length))]


def _builder(path: str, kind: Any, lengths: dict[str, int]) -> Callable[[dict[str, Any]], Any]:
    """Returns a function from the tensors, by path, to this argument's value. That is None if none is given."""
    if path in lengths:
        items = [f"{path}.{index}" for index in range(lengths[path])]
        return lambda given: [given[item] for item in items if item in given] or None
    if kind.kind() == "TupleType":
        members = [_builder(f"{path}.{index}", member, lengths) for index, member in enumerate(kind.elements())]
        return lambda given: tuple([build(given) for build in members])
    return lambda given: given.get(path)
