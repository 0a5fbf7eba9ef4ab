"""Reads what a configuration says about an engine, and completes it from the engine. Nothing here needs TensorRT."""

from typing import NamedTuple

from ....schemas.config.model_config import Config, default_batch_size, leaves_its_folder, model_dims
from ....schemas.config.ragged import has_plain_rows
from ....schemas.errors import ConfigError, quoted
from ..declared import Declared, complete_config, propose_batching
from .profiles import Profile, Sizes


class Port(NamedTuple):
    """One of an engine's inputs or outputs."""

    name: str
    datatype: str
    # -1 is any size.
    dims: Sizes
    # Its values are sizes, from which TensorRT works out other shapes.
    is_shape_tensor: bool = False
    is_on_host: bool = False


def filename_for(config: Config, compute_capability: str) -> str:
    if not (name := config["cc_model_filenames"].get(compute_capability)):
        return config["default_model_filename"]
    if leaves_its_folder(name):
        raise ConfigError("cc_model_filenames", f"{quoted(name)} must be inside the version's folder")
    return name


def profiles_by_group(config: Config, count: int, default: list[int]) -> dict[str, list[int]]:
    """The numbers of the profiles that each instance group uses, of the `count` that the engine has."""
    known = {str(number): number for number in range(count)}
    chosen: dict[str, list[int]] = {}
    for index, group in enumerate(config["instance_group"]):
        if unknown := [name for name in group["profile"] if name not in known]:
            raise ConfigError(
                f"instance_group[{index}].profile", f"the engine has no profile {quoted(unknown[0])}, only {[*known]}"
            )
        numbers = [known[name] for name in group["profile"]] or default
        chosen[group["name"]] = sorted({*chosen.get(group["name"], ()), *numbers})
    return chosen


def complete_from_engine(config: Config, inputs: list[Port], outputs: list[Port], profiles: list[Profile]) -> None:
    """Completes `config` from an engine. `profiles` are every group's, so all instances get one configuration."""
    ports = [*inputs, *outputs]
    first_sizes = {port.dims[0] if port.dims else 0 for port in ports}
    shape_tensors = [port.name for port in ports if port.is_shape_tensor]
    if shape_tensors and config["max_batch_size"]:
        raise ConfigError("max_batch_size", f"must be 0: shape tensors cannot be batched, and {shape_tensors} are such")
    may_batch = bool(inputs) and not shape_tensors and first_sizes in ({-1}, {1})
    if may_batch or config["max_batch_size"]:
        most = max(profile.most_rows for profile in profiles) if inputs else 0
        propose_batching(config, [_declared(port, False) for port in ports], default_batch_size(config, most))
    # An engine for one batch size takes any other too, cut or filled up.
    frees_rows = bool(config["max_batch_size"]) and has_plain_rows(config) and len(first_sizes - {-1}) == 1
    complete_config(config, *([_declared(port, frees_rows) for port in side] for side in (inputs, outputs)))
    for side in ("input", "output"):
        for index, entry in enumerate(config[side]):
            if entry["is_shape_tensor"] and entry["name"] not in shape_tensors:
                raise ConfigError(f"{side}[{index}].is_shape_tensor", f"the engine's {entry['name']!r} is not one")
            entry["is_shape_tensor"] = entry["name"] in shape_tensors
    _check_reachable(config, profiles)


def _declared(port: Port, frees_rows: bool) -> Declared:
    return Declared(port.name, port.datatype, [-1, *port.dims[1:]] if frees_rows and port.dims else list(port.dims))


def _check_reachable(config: Config, profiles: list[Profile]) -> None:
    """Checks that the profiles accept the configured shapes, or the model would load and refuse every request."""
    for index, entry in enumerate(config["input"]):
        if entry["is_shape_tensor"] or entry["allow_ragged_batch"]:
            continue
        dims, ranges = model_dims(config, entry), [profile.ranges[entry["name"]] for profile in profiles]
        if not any(
            all(size == -1 or low <= size <= high for size, low, high in zip(dims, span.least, span.most, strict=True))
            for span in ranges
        ):
            spans = " or ".join(map(str, ranges))
            raise ConfigError(f"input[{index}].dims", f"gives shape {dims}, but the profiles in use take {spans}")
