"""Completes a configuration from the tensors that a model file declares, and checks it against them."""

from typing import NamedTuple

from ...runtime.logs import log
from ...schemas.config.model_config import (
    Config,
    add_first_dimension,
    blank_batching,
    blank_tensor,
    data_type_of,
    datatype_of,
    default_batch_size,
    dims_agree,
    fill_batching_defaults,
    limit_preferred_sizes,
    may_infer_batching,
    model_dims,
)
from ...schemas.config.ragged import batch_input_rank, targets
from ...schemas.config.sequences import model_tensors, server_tensors
from ...schemas.errors import ConfigError, LoadError

# Triton's default-max-batch-size.
INFERRED_MAX_BATCH_SIZE = 4


class Declared(NamedTuple):
    name: str
    # None for a type that no tensor can carry.
    datatype: str | None
    # -1 is any size; None is an unknown rank.
    dims: list[int] | None
    is_optional: bool = False


def complete_config(config: Config, inputs: list[Declared], outputs: list[Declared]) -> None:
    """Completes `config` from the declared tensors. Inferred batching is only proposed: `batching.py` tests it."""
    inputs = _without_batch_inputs(config, inputs)
    if not (config["input"] and config["output"]):
        _infer_batching(config, [t for t in (*inputs, *_servable(outputs)) if not t.is_optional])
    if not config["output"] and len(_servable(outputs)) < len(outputs):
        log.warning(
            "outputs that no tensor can carry are left out", outputs=[t.name for t in outputs if not t.datatype]
        )
    for side, declared in (("input", inputs), ("output", outputs)):
        from_server = server_tensors(config, side)
        if not config[side]:
            hidden = {entry["name"] for entry in from_server.values()}
            offered = _servable(declared) if side == "output" else declared
            config[side] = [blank_tensor(side, t.name) for t in offered if not t.is_optional and t.name not in hidden]
        by_name = {tensor.name: tensor for tensor in declared}
        entries = {f"{side}[{index}]": entry for index, entry in enumerate(config[side])} | from_server
        for path, entry in entries.items():
            if entry["name"] not in by_name:
                raise ConfigError(f"{path}.name", f"the model has no {entry['name']!r}, only {list(by_name)}")
            _complete_type(path, entry, by_name[entry["name"]])
            if entry.get("allow_ragged_batch") or (
                side == "output" and entry["name"] in targets(config, "batch_output")
            ):
                _check_ragged_dims(path, entry, by_name[entry["name"]])
            else:
                _complete_dims(config, path, entry, by_name[entry["name"]])
    configured = model_tensors(config, "input")
    if missing := [t.name for t in inputs if not t.is_optional and t.name not in configured]:
        raise ConfigError("input", f"the model also needs {missing}")


def _servable(outputs: list[Declared]) -> list[Declared]:
    """The outputs that are tensors. If none is, all of them, so that the load fails on the first."""
    return [tensor for tensor in outputs if tensor.datatype] or outputs


def require_ranks(config: Config, inputs: list[Declared], outputs: list[Declared]) -> None:
    """Requires written dims for tensors of unknown rank, where a backend can tell. Call it on a complete config."""
    for side, declared in (("input", inputs), ("output", outputs)):
        unranked = {tensor.name for tensor in declared if tensor.dims is None}
        for index, entry in enumerate(config[side]):
            if entry["name"] in unranked and not entry["dims"]:
                raise ConfigError(f"{side}[{index}].dims", f"must be written: {entry['name']!r} has an unknown rank")


def written_dims(entry: Config) -> list[int] | None:
    """What the model sees of one item, or None if the entry leaves that to the model."""
    return entry["reshape"]["shape"] if "reshape" in entry else entry["dims"] or None


def _is_written_unbatched(config: Config, ranks: dict[str, int]) -> bool:
    """Whether the written dims have the model's whole rank, and so were meant for a model without batching."""
    entries = (*model_tensors(config, "input").values(), *config["output"])
    return any((dims := written_dims(entry)) is not None and len(dims) == ranks.get(entry["name"]) for entry in entries)


def propose_batching(config: Config, tensors: list[Declared], size: int) -> None:
    """Proposes batching where tensors' first dimension could be the batch. `size` is the default max_batch_size."""
    ranks = {tensor.name: len(tensor.dims or ()) for tensor in tensors}
    if not config["max_batch_size"] and not _is_written_unbatched(config, ranks):
        config["max_batch_size"] = size
        if not size:
            _write_out_rows(config, tensors)
        limit_preferred_sizes(config)
    if config["max_batch_size"] > 1 and "sequence_batching" not in config and may_infer_batching(config):
        config.setdefault("dynamic_batching", blank_batching())
    fill_batching_defaults(config)


def _write_out_rows(config: Config, tensors: list[Declared]) -> None:
    """Adds the batch dimension to written dims, so that they mean the same shapes in a model without batching."""
    first_sizes = {tensor.name: tensor.dims[0] for tensor in tensors if tensor.dims}
    for entry in (*config["input"], *config["output"]):
        if written_dims(entry) is not None and entry["name"] in first_sizes:
            add_first_dimension(entry, first_sizes[entry["name"]])


def _without_batch_inputs(config: Config, inputs: list[Declared]) -> list[Declared]:
    """Checks the inputs that the server makes, and returns the others."""
    others = {tensor.name: tensor for tensor in inputs}
    for index, entry in enumerate(config["batch_input"]):
        path, rank = f"batch_input[{index}]", batch_input_rank(entry["kind"])
        for name in entry["target_name"]:
            if (declared := others.pop(name, None)) is None:
                raise ConfigError(f"{path}.target_name", f"the model has no {name!r}, only {[t.name for t in inputs]}")
            _complete_type(path, entry, declared)
            if declared.dims is not None and len(declared.dims) != rank:
                raise ConfigError(f"{path}.kind", f"gives {name!r} rank {rank}, but the model has {declared.dims}")
    return list(others.values())


def _check_ragged_dims(path: str, entry: Config, declared: Declared) -> None:
    if not entry["dims"]:
        raise ConfigError(f"{path}.dims", f"must be written: the model does not show one request's {declared.name!r}")
    if entry.get("allow_ragged_batch") and declared.dims not in (None, [-1]):
        raise ConfigError(
            f"{path}.allow_ragged_batch", f"gives the model shape [-1], but its {declared.name!r} has {declared.dims}"
        )


def _infer_batching(config: Config, tensors: list[Declared]) -> None:
    if all(tensor.dims and tensor.dims[0] == -1 for tensor in tensors):
        size = default_batch_size(config, INFERRED_MAX_BATCH_SIZE)
        preferred = config.get("dynamic_batching", {}).get("preferred_batch_size", [])
        propose_batching(config, tensors, size and max([size, *preferred]))


def _complete_type(path: str, entry: Config, declared: Declared) -> None:
    if declared.datatype is None:
        raise LoadError(
            f"{declared.name!r} is a sequence, a map or another type that no tensor can carry; "
            "export the model with plain tensors there, or serve it from a Python model"
        )
    if entry["data_type"] == "TYPE_INVALID":
        entry["data_type"] = data_type_of(declared.datatype)
    elif datatype_of(entry["data_type"]) != declared.datatype:
        raise ConfigError(
            f"{path}.data_type", f"is {entry['data_type']}, but the model has {data_type_of(declared.datatype)}"
        )
    if entry.get("optional") and not declared.is_optional:
        raise ConfigError(f"{path}.optional", f"the model cannot run without {declared.name!r}")


def _complete_dims(config: Config, path: str, entry: Config, declared: Declared) -> None:
    if declared.dims is None:
        return
    batches = bool(config["max_batch_size"])
    if batches and declared.dims[:1] != [-1] and (declared.dims[:1], config["max_batch_size"]) != ([1], 1):
        raise ConfigError(
            "max_batch_size", f"must be 0: {declared.name!r} has no variable first dimension, {declared.dims}"
        )
    if not entry["dims"] and "reshape" not in entry:
        entry["dims"] = declared.dims[batches:]
        if batches and not entry["dims"]:
            entry["dims"], entry["reshape"] = [1], {"shape": []}
    dims = model_dims(config, entry)
    if not dims_agree(dims, declared.dims):
        batch = " with the batch dimension" if batches else ""
        raise ConfigError(f"{path}.dims", f"gives shape {dims}{batch}, but the model has {declared.dims}")
    if "reshape" not in entry:
        # A size that the model fixes is checked on arrival, where a wrong one is the caller's error.
        sizes = zip(entry["dims"], declared.dims[batches:], strict=True)
        entry["dims"] = [max(written, fixed) for written, fixed in sizes]
