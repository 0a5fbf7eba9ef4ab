"""Checks a request against a model's inputs and outputs."""

from collections.abc import Hashable
from dataclasses import dataclass

from ..errors import InferenceError, invalid, quoted
from ..wire.messages import Request
from ..wire.tensor import Tensor, TensorWithNulls
from .model_config import Config, caller_dims, datatype_of, fits, takes_any_rows
from .padding import Padding, pads
from .ragged import ragged_inputs
from .sequences import SequenceRule, has_sequences

_REMEMBERED_FORMS = 1024


@dataclass(frozen=True, slots=True, eq=False)
class Fit:
    """How requests of one form (names, datatypes and shapes) go into a batch."""

    rows: int
    # Shared by the forms that it can be joined with.
    key: Hashable
    # None where the size depends on the content.
    input_bytes: int | None


def check_nulls(config: Config, inputs: list[Tensor]) -> None:
    """Refuses nulls, unless the model reads NaN as missing. Another could turn NaN into an answer that looks sound."""
    for tensor in inputs:
        if type(tensor) is TensorWithNulls and config.get("backend") != "fil":
            raise invalid(
                f"tensor {quoted(tensor.name)}: null is a missing value only for tree models of the fil backend. "
                f"If model '{config['name']}' takes NaN, write NaN, without quotes"
            )


class Signature:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._model: str = config["name"]
        self._max_rows: int = config["max_batch_size"]
        self._takes_any_rows = takes_any_rows(config)
        self._inputs = {t["name"]: (datatype_of(t["data_type"]), caller_dims(config, t)) for t in config["input"]}
        self._required = [t["name"] for t in config["input"] if not t.get("optional")]
        self._ragged = ragged_inputs(config)
        self._padding = Padding.of(config) if pads(config) else None
        self.outputs: tuple[str, ...] = tuple(t["name"] for t in config["output"])
        self._sequences = SequenceRule.of(config) if has_sequences(config) else None
        self._fits: dict[Hashable, Fit] = {}

    def check(self, request: Request) -> Fit:
        if self._sequences:
            self._sequences.mark(request.parameters)
        for name in request.outputs:
            if name not in self.outputs:
                raise invalid(
                    f"unexpected inference output {quoted(name)} for model '{self._model}', "
                    f"whose outputs are {list(self.outputs)}"
                )
        # Most traffic has few distinct forms, so each is checked once.
        form = tuple([(t.name, t.datatype, t.shape, type(t)) for t in request.inputs])
        fit = self._fits.get(form)
        if fit is None:
            fit = self._check_inputs(request.inputs)
            if len(self._fits) >= _REMEMBERED_FORMS:
                self._fits.clear()
            self._fits[form] = fit
        return fit

    def _check_inputs(self, inputs: list[Tensor]) -> Fit:
        check_nulls(self._config, inputs)
        names, given = [tensor.name for tensor in inputs], set[str]()
        missing = [name for name in self._required if name not in names]
        # As in Triton, too few inputs is the first thing to be said.
        for tensor in inputs if len(inputs) >= len(self._required) else ():
            self._check_input(tensor)
            if tensor.name in given:
                raise invalid(f"input '{tensor.name}' is given twice")
            given.add(tensor.name)
        if missing:
            raise self._lacks(missing, names)
        key = frozenset((t.name, None if t.name in self._ragged else t.shape[1:]) for t in inputs)
        if self._padding:
            key = self._padding.key_of(inputs)
        size = None if any(t.datatype == "BYTES" for t in inputs) else sum(len(t.data) for t in inputs)
        return Fit(self._count_rows(inputs) if self._max_rows and inputs else 1, key, size)

    def _lacks(self, missing: list[str], given: list[str]) -> InferenceError:
        """In the words that Triton's clients match on."""
        fewest, most = len(self._required), len(self._inputs)
        count = f"{most} inputs" if fewest == most else f"number of inputs between {fewest} and {most}"
        got, lacked = (",".join(map(repr, names)) for names in (given, missing))
        return invalid(
            f"expected {count} but got {len(given)} inputs for model '{self._model}'. Got input(s) [{got}], "
            f"but missing required input(s) [{lacked}]. Please provide all required input(s)."
        )

    def _check_input(self, tensor: Tensor) -> None:
        if tensor.name not in self._inputs:
            raise invalid(
                f"unexpected inference input {quoted(tensor.name)} for model '{self._model}', "
                f"whose inputs are {list(self._inputs)}"
            )
        datatype, dims = self._inputs[tensor.name]
        if tensor.datatype != datatype:
            raise invalid(
                f"inference input '{tensor.name}' data-type is '{tensor.datatype}', "
                f"but model '{self._model}' expects '{datatype}'"
            )
        if not fits(tensor.shape, dims):
            hint = " (the first dimension is the batch)" if self._max_rows else ""
            raise invalid(
                f"unexpected shape for input '{tensor.name}' for model '{self._model}'. "
                f"Expected {dims}{hint}, got {list(tensor.shape)}"
            )

    def _count_rows(self, inputs: list[Tensor]) -> int:
        rows = inputs[0].shape[0]
        for tensor in inputs:
            if tensor.shape[0] != rows:
                raise invalid(
                    f"input '{tensor.name}' has batch size {tensor.shape[0]}, but '{inputs[0].name}' has {rows}"
                )
        if self._sequences and rows != 1:
            raise invalid(
                f"inference request to model '{self._model}' must specify batch-size 1 due to requirements of "
                f"sequence batcher, got {rows}"
            )
        if rows > self._max_rows and not self._takes_any_rows:
            raise invalid(f"inference request batch-size must be <= {self._max_rows} for '{self._model}', got {rows}")
        # A request with no rows still takes a place, or a batch could grow without bound.
        return rows or 1
