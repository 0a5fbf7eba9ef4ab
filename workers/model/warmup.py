"""Builds the requests of a `model_warmup` sample."""

from math import prod
from pathlib import Path

import numpy as np

from ...schemas.config.model_config import Config, datatype_of
from ...schemas.config.ragged import targets
from ...schemas.errors import invalid
from ...schemas.wire.arrays import dtype_of
from ...schemas.wire.messages import Request
from ...schemas.wire.tensor import DATATYPES, join_strings, parse_tensors


def warmup_batch(config: Config, sample: Config, model_folder: Path) -> list[Request]:
    """As in Triton, a sample describes one row, and `batch_size` requests of that row make the batch."""
    count, limit = sample["batch_size"] or 1, config["max_batch_size"] or 1
    if count > limit:
        raise invalid(f"batch_size is {count}, and the model takes at most {limit}")
    entries = [
        {
            "name": name,
            "datatype": datatype_of(source["data_type"]),
            "shape": [1, *source["dims"]] if config["max_batch_size"] else source["dims"],
            "data": _data(source, model_folder),
        }
        for name, source in sample["inputs"].items()
        # These are made from the batch, as for any other.
        if name not in targets(config, "batch_input")
    ]
    return [Request(parse_tensors(entries)) for _ in range(count)]


def _data(source: Config, model_folder: Path) -> bytes:
    datatype, count = datatype_of(source["data_type"]), prod(source["dims"])
    size = DATATYPES[datatype].size
    if "input_data_file" in source:
        data = (model_folder / "warmup" / source["input_data_file"]).read_bytes()
        return data[: count * size] if size else data
    if size is None:
        return join_strings([b""] * count)
    if not source.get("random_data"):
        return bytes(count * size)
    # Random bytes would be NaNs and wild indices; these values are valid for nearly every model.
    values = np.random.default_rng(0).random(count)
    return (values if "F" in datatype else values.round()).astype(dtype_of(datatype)).tobytes()
