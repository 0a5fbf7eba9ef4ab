"""TensorRT: runs a plan, or an engine that it builds from ONNX."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from ....schemas.config.model_config import Config
from ....schemas.errors import LoadError
from ....schemas.wire.arrays import Array
from ....schemas.wire.messages import Request
from ...cuda.feeder import DeviceArray, Feeder, Flight
from ..base import Context
from ..joined import Arrays, JoinedBackend
from ..on_gpu import GpuBackend
from ..onnx.operators import selecting_operators_in
from .config import complete_from_engine, filename_for, profiles_by_group
from .engine import Engine
from .lane import Lane
from .profiles import Piece, choose_profile, cut_batch

# One for each batch in flight, so that the next is queued while this one computes.
_LANES_PER_PROFILE = 2


class _Run(Flight):
    def __init__(self, feeder: Feeder, arrays: Arrays, profile: int) -> None:
        super().__init__(feeder, *arrays)
        self.profile = profile


class _Batch(NamedTuple):
    runs: list[_Run]
    # One for each run, or none if the batch runs as it is.
    pieces: list[Piece]


class TensorRtBackend(GpuBackend):
    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        try:
            self._load(config, context)
        except MemoryError as error:
            raise LoadError(f"GPU {self.gpu.index} has too little free memory for this model: {error}") from None

    def _load(self, config: Config, context: Context) -> None:
        path = context.model_file(
            config | {"default_model_filename": filename_for(config, self.gpu.compute_capability)}
        )
        # A model with external weights is a folder.
        engine = Engine(path / "model.onnx" if path.is_dir() else path, config, self.gpu)
        self._source = path if engine.is_built_here else None
        default = list(range(engine.profile_count)) if engine.is_built_here else [0]
        groups = profiles_by_group(config, engine.profile_count, default)
        in_use = {number: engine.profile(number) for numbers in groups.values() for number in numbers}
        complete_from_engine(config, engine.inputs, engine.outputs, list(in_use.values()))
        numbers = groups.get(context.slot.name.rpartition("_")[0]) or sorted(in_use)
        self._profiles = [in_use[number] for number in numbers]
        self._shape_tensors = {port.name for port in engine.inputs if port.is_shape_tensor}
        self._has_plain_rows = self.takes_any_rows and bool(engine.inputs)
        # All lanes run on one stream, and so never need their activations at the same time.
        size = max(map(engine.native.get_device_memory_size_for_profile_v2, numbers))
        scratch = self.feeder.device_array((size,), np.dtype(np.uint8))
        self._lanes = {
            number: deque(Lane(engine, number, self.feeder, scratch) for _ in range(_LANES_PER_PROFILE))
            for number in numbers
        }

    def selecting_operators(self) -> set[str]:
        return selecting_operators_in(self._source) if self._source else set()

    def gather(self, requests: list[Request]) -> _Batch:
        self.gpu.enter()
        batch = self._plan(JoinedBackend.gather(self, requests))
        for run in batch.runs:
            run.send()
        return batch

    def _plan(self, arrays: Arrays) -> _Batch:
        sizes = {
            name: tuple(array.ravel().tolist()) if name in self._shape_tensors else array.shape
            for name, array in arrays.inputs.items()
        }
        if not self._has_plain_rows:
            return _Batch([_Run(self.feeder, arrays, choose_profile(self._profiles, sizes))], [])
        pieces = cut_batch(self._profiles, sizes)
        if len(pieces) == 1 and pieces[0].rows == pieces[0].stop:
            return _Batch([_Run(self.feeder, arrays, pieces[0].profile)], [])
        runs = []
        for piece in pieces:
            inputs = {name: self._rows_for(piece, array) for name, array in arrays.inputs.items()}
            runs.append(_Run(self.feeder, Arrays(inputs, arrays.output_names), piece.profile))
        return _Batch(runs, pieces)

    def _rows_for(self, piece: Piece, array: Array) -> Array:
        rows = array[piece.start : piece.stop]
        if len(rows) == piece.rows:
            return rows
        filled = self.feeder.pinned_array((piece.rows, *array.shape[1:]), array.dtype)
        filled[: len(rows)] = rows
        # A real row, since the model may not be able to take zeros.
        filled[len(rows) :] = rows[-1] if len(rows) else 0
        return filled

    def run(self, batch: _Batch) -> _Batch:
        for run in batch.runs:
            super().run(run)
        return batch

    def launch(self, flight: Flight) -> dict[str, DeviceArray | Array]:
        assert isinstance(flight, _Run)
        lanes = self._lanes[flight.profile]
        lanes.rotate()
        return lanes[0].launch(flight)

    def wait(self, produced: Any) -> dict[str, Array]:
        landed = [run.land() for run in produced.runs]
        if not produced.pieces:
            return landed[0]
        return {name: _joined(name, [arrays[name] for arrays in landed], produced.pieces) for name in landed[0]}

    def close(self) -> None:
        self.gpu.enter()
        self.gpu.compute.wait()
        self._lanes.clear()


def _joined(name: str, arrays: list[Array], pieces: list[Piece]) -> Array:
    kept = []
    for array, piece in zip(arrays, pieces, strict=True):
        if array.shape[:1] != (piece.rows,):
            raise ValueError(f"output '{name}' has shape {list(array.shape)} for a batch of {piece.rows}")
        kept.append(array[: piece.stop - piece.start])
    return np.concatenate(kept)
