"""The tensors that a step gets from the server and not from its caller: control inputs and implicit state."""

from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

from ....schemas.config.model_config import Config, datatype_of, fits
from ....schemas.config.sequences import Mark, controls_of, id_in
from ....schemas.errors import Code, ConfigError, InferenceError
from ....schemas.wire.messages import Request
from ....schemas.wire.tensor import DATATYPES, Tensor, join_strings, make_tensor
from .owned import OrderedStep


def _zeros(name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
    size, count = DATATYPES[datatype].size, prod(shape)
    return Tensor(name, datatype, shape, bytes(size * count) if size else join_strings([b""] * count))


def _tensor(name: str, datatype: str, shape: tuple[int, ...], data: Any) -> Tensor:
    return make_tensor(name, datatype, shape, data)


@lru_cache(64)
def _joined(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second))


class SequenceTensors:
    def __init__(self, config: Config, model_folder: Path) -> None:
        self._batch = (1,) if config["max_batch_size"] else ()
        self._states: list[Config] = config["sequence_batching"]["state"]
        self.state_outputs = tuple(state["output_name"] for state in self._states)
        self.initial_state = [self._initial(index, model_folder) for index in range(len(self._states))]
        controls = controls_of(config)
        self._id_control = next((control for control in controls if control.kind == "CORRID"), None)

        def flags(**truths: bool) -> list[Tensor]:
            shape = (*self._batch, 1)
            return [
                _tensor(c.name, c.datatype, shape, [c.false_true[truths[c.kind]]]) for c in controls if c.false_true
            ]

        self._flags = {(s, e): flags(START=s, END=e, READY=True) for s in (False, True) for e in (False, True)}
        self._not_ready = {tensor.name: tensor for tensor in flags(START=False, END=False, READY=False)}
        self.input_names = {control.name for control in controls} | {state["input_name"] for state in self._states}

    def _initial(self, index: int, model_folder: Path) -> Tensor:
        state = self._states[index]
        source = state["initial_state"][0] if state["initial_state"] else state
        # As in Triton, a variable size starts at 1.
        shape = (*self._batch, *(1 if dim == -1 else dim for dim in source["dims"]))
        zeros = _zeros(state["input_name"], datatype_of(state["data_type"]), shape)
        if not source.get("data_file"):
            return zeros
        try:
            data = (model_folder / "initial_state" / source["data_file"]).read_bytes()
            return _tensor(
                zeros.name, zeros.datatype, shape, data if zeros.datatype == "BYTES" else data[: len(zeros.data)]
            )
        except (OSError, InferenceError) as error:
            problem = error.message if isinstance(error, InferenceError) else str(error)
            raise ConfigError(f"sequence_batching.state[{index}].initial_state[0].data_file", problem) from None

    def id_tensors(self, key: str) -> list[Tensor]:
        control = self._id_control
        return [_tensor(control.name, control.datatype, (*self._batch, 1), [id_in(key)])] if control else []

    def dress(self, request: Request, mark: Mark | OrderedStep, id_tensors: list[Tensor], state: list[Tensor]) -> None:
        request.inputs = [*request.inputs, *self._flags[mark.is_start, mark.is_end], *id_tensors, *state]
        if self.state_outputs:
            request.outputs = _joined(request.outputs, self.state_outputs)

    def filler(self, like: Request) -> Request:
        """Stands in a slot that has no step, so that the other slots keep their places in the batch."""
        inputs = [self._not_ready.get(t.name) or _zeros(t.name, t.datatype, t.shape) for t in like.inputs]
        return Request(inputs, outputs=like.outputs)

    def fits(self, state: list[Tensor]) -> bool:
        return len(state) == len(self._states) and all(
            (tensor.name, tensor.datatype) == (entry["input_name"], datatype_of(entry["data_type"]))
            and fits(tensor.shape, (*self._batch, *entry["dims"]))
            for tensor, entry in zip(state, self._states, strict=True)
        )

    def next_state(self, state: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """A state that the model leaves out stays as it was."""
        given = {tensor.name: tensor for tensor in outputs}
        updated, is_alike = [], True
        for old, name in zip(state, self.state_outputs, strict=True):
            new = given.get(name, old)
            updated.append(Tensor(old.name, new.datatype, new.shape, new.data))
            is_alike = is_alike and new.shape == old.shape and new.datatype == old.datatype
        if not is_alike and not self.fits(updated):
            found = [
                f"{name} {t.datatype} {list(t.shape)}" for name, t in zip(self.state_outputs, updated, strict=True)
            ]
            raise InferenceError(Code.INTERNAL, f"the model's state does not fit its config: {', '.join(found)}")
        return updated
