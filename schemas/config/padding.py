"""Mixed lengths: which inputs a model lets be padded, with what, and which outputs are cut back."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import ConfigError, InferenceError, invalid, quoted
from ..wire.generation import generates_text
from ..wire.tensor import Tensor, make_tensor
from .model_config import Config, caller_dims, datatype_of, is_decoupled, is_ensemble, model_dims, parameter
from .ragged import ragged_inputs

# Entries in `parameters`.
PAD_INPUTS, CUT_OUTPUTS, MAX_TOKENS = "inferfleet_pad_inputs", "inferfleet_cut_outputs", "inferfleet_max_batch_tokens"
_DEFAULT_MAX_TOKENS = 16384
_NAME_AND_AXES = re.compile(r"(.*?)((?:\[[0-9]{1,2}\])*)\Z", re.DOTALL)


class Axes(NamedTuple):
    """Where a tensor has the request's length, the batch being axis 0. The two differ where there is a `reshape`."""

    for_caller: tuple[int, ...]
    for_model: tuple[int, ...]


class _Entry(NamedTuple):
    """One parsed entry of a padding parameter: `mask[0][1]=0` is ("mask", [0, 1], "0")."""

    name: str
    places: list[int]
    value: str | None


def pads(config: Config) -> bool:
    return PAD_INPUTS in config.get("parameters", ())


@dataclass(frozen=True)
class Padding:
    inputs: dict[str, Axes]
    # One element for each input.
    values: dict[str, Tensor]
    outputs: dict[str, Axes]
    max_tokens: int

    @classmethod
    def of(cls, config: Config) -> "Padding":
        """Reads a model's padding, without the tensors that its backend has yet to describe. Raises ConfigError."""
        inputs, values = dict[str, Axes](), dict[str, Tensor]()
        for entry in _entries(config, PAD_INPUTS):
            if entry.value is None:
                raise _mistake(PAD_INPUTS, f'{quoted(entry.name)} needs a pad value, as in "ids=0, mask=0"')
            if tensor := _find(config, "input", entry.name, PAD_INPUTS):
                inputs[entry.name] = _axes(config, tensor, entry.places, PAD_INPUTS)
                if tensor["data_type"] != "TYPE_INVALID":
                    values[entry.name] = _element(entry.name, datatype_of(tensor["data_type"]), entry.value)
        return cls(inputs, values, dict(_cut_outputs(config)), _max_tokens(config))

    def key_of(self, inputs: Sequence[Tensor]) -> Hashable:
        """A key shared by requests that differ only in rows and length. Refuses inputs that disagree on the length."""
        lengths = {(t.shape[axis], t.name) for t in inputs for axis in self.inputs.get(t.name, _NONE).for_caller}
        (shortest, one), (longest, other) = min(lengths, default=(0, "")), max(lengths, default=(0, ""))
        if shortest != longest:
            raise invalid(f"padded inputs must have one length, but '{one}' has {shortest} and '{other}' has {longest}")
        forms = frozenset((t.name, resized(t.shape, self.inputs.get(t.name, _NONE).for_caller, -1)[1:]) for t in inputs)
        # An empty request is not padded: what a model makes of padding alone is not what it makes of nothing.
        return forms, longest > 0

    def length_of(self, inputs: Sequence[Tensor]) -> int:
        """The length of inputs in the model's shapes; 0 where only optional inputs are padded and none is given."""
        for tensor in inputs:
            if axes := self.inputs.get(tensor.name):
                return tensor.shape[axes.for_model[0]]
        return 0


_NONE = Axes((), ())


def resized(shape: Sequence[int], axes: Sequence[int], length: int) -> tuple[int, ...]:
    return tuple([length if axis in axes else size for axis, size in enumerate(shape)])


def check_padding(config: Config) -> None:
    """Checks a model's padding parameters. Raises ConfigError."""
    if not pads(config):
        for name in (CUT_OUTPUTS, MAX_TOKENS):
            if name in config["parameters"]:
                raise _mistake(name, f"needs {PAD_INPUTS}")
        return
    obstacles = {
        "an ensemble; set it on the models of its steps": is_ensemble(config),
        "a model that generates text, which batches by itself": generates_text(config),
        "sequence_batching": "sequence_batching" in config,
        "a decoupled model": is_decoupled(config),
        "allow_ragged_batch": ragged_inputs(config),
        "batch_input": config["batch_input"],
        "batch_output": config["batch_output"],
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise _mistake(PAD_INPUTS, f"cannot be combined with {obstacle}")
    if not config["max_batch_size"] or "dynamic_batching" not in config:
        raise _mistake(PAD_INPUTS, "needs dynamic_batching, and a max_batch_size above 0")
    if not _entries(config, PAD_INPUTS):
        raise _mistake(PAD_INPUTS, 'must name an input and its pad value, as in "ids=0, mask=0"')
    Padding.of(config)


def check_described(config: Config) -> None:
    """Checks padding once the backend has completed the configuration, when empty dims mean a scalar."""
    padding = Padding.of(config)
    for key, described in ((PAD_INPUTS, padding.inputs), (CUT_OUTPUTS, padding.outputs)):
        if scalars := [entry.name for entry in _entries(config, key) if entry.name not in described]:
            raise _mistake(key, f"{scalars[0]!r} has no variable dimension: its dims are []")


def _mistake(key: str, problem: str) -> ConfigError:
    return ConfigError(f"parameters.{key}", problem)


def _entries(config: Config, key: str) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    for item in filter(str.strip, (parameter(config, key) or "").split(",")):
        target, equals, value = item.partition("=")
        name, places = _NAME_AND_AXES.findall(target.strip())[0]
        if name in entries:
            raise _mistake(key, f"names {quoted(name)} twice")
        entries[name] = _Entry(name, [*map(int, re.findall("[0-9]+", places))], value.strip() if equals else None)
    return list(entries.values())


def _find(config: Config, side: str, name: str, key: str) -> Config | None:
    """Finds a tensor's entry. None where the backend may still say what its shape is."""
    tensors = {tensor["name"]: tensor for tensor in config[side]}
    if tensors and name not in tensors:
        raise _mistake(key, f"the model has no {side} {quoted(name)}, only {list(tensors)}")
    return tensors[name] if tensors and tensors[name]["dims"] else None


def _axes(config: Config, tensor: Config, places: list[int], key: str) -> Axes:
    """The axes of a tensor's length. `places` count in `dims`; with none, its only variable dimension is meant."""
    name, dims = tensor["name"], tensor["dims"]
    variable = [place for place, size in enumerate(dims) if size == -1]
    if not variable:
        raise _mistake(key, f"{name!r} has no variable dimension: its dims are {dims}")
    if not places and len(variable) > 1:
        example = f"{name}[{variable[0]}]"
        raise _mistake(key, f"{name!r} has dims {dims}, so say which of them is the length, as in {example!r}")
    if fixed := [place for place in places if place not in variable]:
        raise _mistake(key, f"{name!r} has dims {dims}, of which [{fixed[0]}] is not a variable one")
    # A reshape keeps the variable sizes in order, and the batch is the first of them.
    ranks = sorted({1 + variable.index(place) for place in places or variable})

    def among(sizes: list[int]) -> tuple[int, ...]:
        axes = [axis for axis, size in enumerate(sizes) if size == -1]
        return tuple(axes[rank] for rank in ranks)

    return Axes(among(caller_dims(config, tensor)), among(model_dims(config, tensor)))


def _element(name: str, datatype: str, text: str) -> Tensor:
    try:
        value: Any = text
        if datatype == "BOOL":
            value = {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        elif datatype != "BYTES":
            value = int(text) if "INT" in datatype else float(text)
        return make_tensor(name, datatype, [1], [value])
    except (KeyError, ValueError, InferenceError):
        raise _mistake(PAD_INPUTS, f"{name!r} is {datatype}, so its pad value cannot be {quoted(text)}") from None


def _cut_outputs(config: Config) -> Iterator[tuple[str, Axes]]:
    entries = _entries(config, CUT_OUTPUTS)
    if CUT_OUTPUTS not in config["parameters"]:
        entries = [_Entry(tensor["name"], [], None) for tensor in config["output"] if -1 in tensor["dims"]]
    for entry in entries:
        if entry.value is not None:
            raise _mistake(CUT_OUTPUTS, f"{quoted(entry.name)} is an output, and takes no pad value")
        if tensor := _find(config, "output", entry.name, CUT_OUTPUTS):
            yield entry.name, _axes(config, tensor, entry.places, CUT_OUTPUTS)


def _max_tokens(config: Config) -> int:
    if (text := parameter(config, MAX_TOKENS)) is None:
        return _DEFAULT_MAX_TOKENS
    if not (text.isascii() and text.isdecimal() and len(text) < 16 and int(text)):
        raise _mistake(MAX_TOKENS, f"must be a whole number above 0, not {quoted(text)}")
    return int(text)
