"""Lets a generate body give a text generator's messages and options as JSON, where its inputs take JSON's text."""

from typing import Any

from ...schemas.errors import invalid
from ...schemas.wire.chat import CHAT_RULES
from ...schemas.wire.limits import DEFAULT_LIMITS
from ...schemas.wire.messages import Body, dump_json, load_json
from ...schemas.wire.sampling import SAMPLING_RULES

Fields = list[tuple[str, Any]]

_OPTIONS = {"sampling_parameters": SAMPLING_RULES, "chat_parameters": CHAT_RULES}
_JSON_INPUTS = ("messages", *_OPTIONS)


def with_json_inputs(fields: Fields) -> Fields:
    """Writes the inputs of JSON as text, and moves into them the options that cannot travel as parameters."""
    for input_name, rules in _OPTIONS.items():
        loose = {name: value for name, value in fields if name in rules}
        has_input = any(name == input_name for name, _ in fields)
        # A request's parameters hold only single values, and are only read where the input is missing.
        if any(has_input or value is None or type(value) in (list, dict) for value in loose.values()):
            rest = [field for field in fields if field[0] not in rules] + ([] if has_input else [(input_name, {})])
            fields = [(name, _merged(name, value, loose) if name == input_name else value) for name, value in rest]
    return [(name, _as_text(value) if name in _JSON_INPUTS else value) for name, value in fields]


def _merged(input_name: str, value: Any, loose: Body) -> Body:
    """An input's options, with those that stand alone. A single value in the input wins, as it does in Triton."""
    if type(options := load_json(_as_text(value).encode(), DEFAULT_LIMITS)) is not dict:
        raise invalid(f"'{input_name}' must be a JSON object")
    options = {name: option for name, option in options.items() if option is not None}
    for name, option in loose.items():
        if type(option) in (list, dict) and options.get(name, option) != option:
            raise invalid(f"'{name}' is also in '{input_name}', with another value")
    return loose | options


def _as_text(value: Any) -> str:
    # A tensor's one element may stand in a list.
    if type(value) is list and len(value) == 1 and type(value[0]) is str:
        return value[0]
    return value if type(value) is str else dump_json(value).decode()
