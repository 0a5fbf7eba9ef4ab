"""What each kind of model's adapter does."""

import abc

from ....schemas.config.model_config import (
    Config,
    is_decoupled,
    is_ensemble,
    runs_python,
)
from ....schemas.config.predict import takes_json
from ....schemas.config.ragged import has_plain_rows
from ....schemas.wire.messages import Answer, Parameters
from ....schemas.wire.tensor import Tensor
from ..columns import Columns
from ..reading import Record


class Adapter(abc.ABC):
    # The fields that every result has, with the datatype of those that are tensors.
    fields: dict[str, str]
    parameters: Parameters

    def __init__(self, config: Config, columns: Columns) -> None:
        self.config, self._columns, self.parameters = config, columns, {}

    @property
    def most_rows(self) -> int:
        """The most rows that a request can hold."""
        return self.config["max_batch_size"] if has_plain_rows(self.config) and not is_decoupled(self.config) else 1

    @property
    def may_join(self) -> bool:
        """Whether the fleet would join separate rows into one tensor anyway, so that doing it here changes nothing.

        A Python model gets each request by itself, and may compute over all of its rows. So may an ensemble's step.
        """
        is_by_request = is_ensemble(self.config) or (runs_python(self.config) and not takes_json(self.config))
        return "dynamic_batching" in self.config and not is_by_request

    @abc.abstractmethod
    def inputs(self, record: Record, number: int) -> list[Tensor]:
        """Raises ValueError or InferenceError for a row that the model cannot take. Rows are numbered from 1."""

    @abc.abstractmethod
    def results(self, answers: list[Answer], rows: int) -> list[Record]:
        """Raises ValueError for an answer that does not have that many rows."""
