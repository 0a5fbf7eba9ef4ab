"""The tensors that an ensemble's requests have so far. They are renamed on their way, and never decoded."""

from dataclasses import dataclass

from ....schemas.config.model_config import Config, fits, model_dims
from ....schemas.config.steps import Step
from ....schemas.wire.messages import Answer, Parameters, Request
from ....schemas.wire.tensor import Tensor
from ...instance.record import Record
from ...model.nested_calls import Callee
from ...model.outcomes import Result


@dataclass(slots=True)
class Values:
    """For requests that ask for the same outputs. The names are the ensemble's."""

    # An optional tensor that was not given is None.
    of: dict[Record, dict[str, Tensor | None]]
    # Whether a tensor's first dimension is a batch.
    is_batched: dict[str, bool]

    @classmethod
    def given(cls, config: Config, records: list[Record]) -> "Values":
        absent = dict.fromkeys([tensor["name"] for tensor in config["input"]])
        tensors = {record: absent | {tensor.name: tensor for tensor in record.request.inputs} for record in records}
        return cls(tensors, dict.fromkeys(absent, bool(config["max_batch_size"])))

    def copy(self) -> "Values":
        return Values({record: own.copy() for record, own in self.of.items()}, self.is_batched.copy())

    def requests(self, step: Step, callee: Callee, records: list[Record]) -> list[Request]:
        """What each asks of a step."""
        batches, dims, outputs = bool(callee.config["max_batch_size"]), callee.input_dims, tuple(step.outputs)
        self.is_batched |= dict.fromkeys(step.outputs.values(), batches)
        columns = [self._column(records, name, own, dims.get(own), batches) for own, name in step.inputs.items()]
        return [
            Request([*filter(None, inputs)], record.request.id, outputs, record.request.parameters)
            for record, *inputs in zip(records, *columns, strict=True)
        ]

    def add(self, step: Step, answers: dict[Record, Answer]) -> None:
        names, absent = step.outputs, dict.fromkeys(step.outputs.values())
        for record, answer in answers.items():
            (own := self.of[record]).update(absent)
            for tensor in answer.outputs:
                if name := names.get(tensor.name):
                    own[name] = tensor

    def take_results(self, config: Config, records: list[Record]) -> list[Result]:
        batches, wanted = bool(config["max_batch_size"]), records[0].request.outputs
        dims = {tensor["name"]: model_dims(config, tensor)[batches:] for tensor in config["output"]}
        columns = [self._column(records, name, name, dims[name], batches) for name in wanted]
        for record in records:
            del self.of[record]
        return [
            Result([*filter(None, outputs)], _sequence_in(record.request.parameters))
            for record, *outputs in zip(records, *columns, strict=True)
        ]

    def _column(
        self, records: list[Record], name: str, new_name: str, dims: list[int] | None, batches: bool
    ) -> list[Tensor | None]:
        """One tensor of each request, as a model with these `dims` takes it."""
        of = self.of
        column = [(t := of[record][name]) and Tensor(new_name, t.datatype, t.shape, t.data) for record in records]
        if dims is not None and batches != self.is_batched[name]:
            # Between a model that batches and one that does not, a batch of one row is added or taken off.
            for tensor in filter(None, column):
                if batches and fits(tensor.shape, dims):
                    tensor.shape = (1, *tensor.shape)
                elif not batches and not fits(tensor.shape, dims) and tensor.shape[:1] == (1,):
                    tensor.shape = tensor.shape[1:]
        return column


def _sequence_in(parameters: Parameters) -> Parameters | None:
    """As in Triton, an answer names its sequence."""
    if not parameters.get("sequence_id"):
        return None
    return {name: parameters.get(name, False) for name in ("sequence_id", "sequence_start", "sequence_end")}
