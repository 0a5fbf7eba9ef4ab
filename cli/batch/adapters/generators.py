"""Rows for text generators."""

from ....schemas.config.model_config import Config
from ....schemas.wire.chat import CHAT_RULES
from ....schemas.wire.generation import parse_progress
from ....schemas.wire.messages import Answer, Body, dump_json
from ....schemas.wire.rules import Rule
from ....schemas.wire.sampling import SAMPLING_RULES
from ....schemas.wire.tensor import Tensor, make_tensor
from ..cells import CellKind
from ..columns import Columns, InputSource
from ..reading import Record
from .base import Adapter


class GeneratorAdapter(Adapter):
    def __init__(self, config: Config, columns: Columns) -> None:
        super().__init__(config, columns)
        self.fields = {"text": "BYTES", "finish_reason": "BYTES", "prompt_tokens": "", "completion_tokens": ""}
        prompts = [
            columns.take("text_input", CellKind.TEXT, "prompt"),
            columns.take("messages", CellKind.JSON),
            columns.take("input_ids", CellKind.JSON),
        ]
        self._prompts = list(filter(None, prompts))
        self._options = {
            group: [
                source for name, rule in rules.items() if (source := columns.take(name, _kind_of_option(name, rule)))
            ]
            for group, rules in (("sampling_parameters", SAMPLING_RULES), ("chat_parameters", CHAT_RULES))
        }
        columns.finish(["prompt", "messages", "input_ids", *SAMPLING_RULES, *CHAT_RULES])
        if not self._prompts:
            raise columns.missing("prompt", ", nor for 'messages'")

    def inputs(self, record: Record, number: int) -> list[Tensor]:
        tensors = [Tensor("exclude_input_in_output", "BOOL", (1,), b"\1")]
        for name, value in self._given(record, self._prompts).items():
            if name == "input_ids":
                tensors.append(make_tensor(name, "INT32", [len(value) if type(value) is list else 1], value))
            else:
                tensors.append(make_tensor(name, "BYTES", [1], [dump_json(value) if name == "messages" else value]))
        for group, sources in self._options.items():
            # With a seed of its own, a row gets the same answer whenever it runs.
            seed = {"seed": number} if group == "sampling_parameters" else {}
            if options := seed | self._given(record, sources):
                tensors.append(make_tensor(group, "BYTES", [1], [dump_json(options)]))
        return tensors

    def _given(self, record: Record, sources: list[InputSource]) -> Body:
        values = {source.name: self._columns.value(record, source, is_optional=True) for source in sources}
        return {name: value for name, value in values.items() if value is not None}

    def results(self, answers: list[Answer], rows: int) -> list[Record]:
        whole, *later = (parse_progress(answer.outputs, answer.parameters) for answer in answers)
        for piece in later:
            whole.add(piece)
        result: Record = {"text": whole.text, "finish_reason": whole.finish and whole.finish.value}
        if whole.usage:
            result |= {"prompt_tokens": whole.usage.prompt_tokens, "completion_tokens": whole.usage.completion_tokens}
        extras = ("reasoning", "tool_calls", "logprobs", "prompt_logprobs")
        return [result | {name: value for name in extras if (value := getattr(whole, name))}]


def _kind_of_option(name: str, rule: Rule) -> CellKind:
    """The model converts options that come as text, but knows no decimal comma, and would take a list for one stop."""
    return CellKind.ANY if name == "stop" else CellKind.NUMBER if rule.kind is float else CellKind.TEXT
