"""Writes llguidance's grammar for what follows an answer's reasoning: its content, its tool calls, or either."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .....schemas.errors import InferenceError, invalid
from .....schemas.wire.chat import Chat
from .....schemas.wire.messages import Body
from .....schemas.wire.sampling import Structure
from ...huggingface.libraries import llguidance
from ..chat.calls import CallFormat
from .schemas import enforceable
from .trial import problems_in

# Models begin with these, after their reasoning or as a part of their first token.
_SPACE = r"/[ \n]{1,2}/?"
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_ANY_ARGUMENTS = enforceable({"type": "object"}, is_one_line=True)


class _Wanted(NamedTuple):
    schema: Body
    path: str
    # Otherwise it is enforced only as far as it can be.
    is_binding: bool
    # As templates write a call's arguments.
    is_one_line: bool = False


def write_grammar(structure: Structure | None, chat: Chat, form: CallFormat | None) -> str:
    """The grammar. Without `form` it has no calls, and without `structure` its content is free text."""
    if structure and structure.kind != "json" and not chat.must_call:
        if form:
            raise invalid(f"'{structure.path}' cannot be given together with tools that may be called")
        return _from_text(structure)
    wanted: dict[str, _Wanted] = {}
    starts, rules = [f"{_SPACE} call"] if form and (structure or chat.must_call) else [], []
    if structure and not chat.must_call:
        wanted["content"] = _Wanted(structure.value, structure.path, is_binding=True)
        starts.append(f"{_SPACE} @content")
    if form:
        names = [function["name"] for function in chat.callable_functions]
        for place, function in enumerate(tool["function"] for tool in chat.tools):
            if function["name"] in names:
                path, is_binding = f"tools[{place}].function.parameters", chat.must_call or function.get("strict")
                wanted[f"arguments{names.index(function['name'])}"] = _arguments(function, path, bool(is_binding))
        rules = _call_rules(form, names, chat.may_call_several)
        if not starts:
            starts, more = _free_text_rules(form, names)
            rules += more
    schemas = dict(zip(wanted, _enforceable(list(wanted.values())), strict=True))
    lark = "\n".join([f"start: {' | '.join(starts)}", *rules])
    parts = [{"name": name, "json_schema": schema} for name, schema in schemas.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _call_rules(form: CallFormat, names: list[str], may_call_several: bool) -> list[str]:
    named = " | ".join(f"{_literal(name + form.middle)} @arguments{number}" for number, name in enumerate(names))
    more = f"({_literal(form.between)} named)*" if form.between and may_call_several else ""
    lead = f"{_literal(form.lead)}?" if form.lead else ""
    return [
        f"call: {lead} {_literal(form.opening)} named rest",
        f"named: {named}",
        f"rest: {more} {_literal(form.closing)}",
    ]


def _free_text_rules(form: CallFormat, names: list[str]) -> tuple[list[str], list[str]]:
    """The alternatives and rules for free text, which the first trigger turns into calls."""
    if form.tag:
        follows = [f"{_literal(form.opening.removeprefix(form.tag))} named"]
    else:
        follows = [f"{_literal(form.opening)} named"] * bool(form.lead) + [f"@arguments{n}" for n in range(len(names))]
    triggers = form.triggers(names)
    starts = [f"text{number} {after} rest" for number, after in enumerate(follows)]
    rules = [f"text{number}[lazy]: TEXT {_literal(trigger)}" for number, trigger in enumerate(triggers)]
    return ["TEXT", *starts], ["TEXT: /(?s:.*)/", *rules]


def _arguments(function: Body, path: str, is_binding: bool) -> _Wanted:
    schema = function.get("parameters") or _NO_PARAMETERS
    if schema.get("type", "object") != "object":
        raise invalid(f"'{path}.type' must be 'object'")
    if schema.get("properties") == {} and schema.keys() <= {"type", "properties", "title", "description"}:
        schema = _NO_PARAMETERS
    return _Wanted(schema | {"type": "object"}, path, is_binding, is_one_line=True)


def _enforceable(wanted: list[_Wanted]) -> list[Body]:
    schemas = []
    for schema, path, is_binding, is_one_line in wanted:
        try:
            schemas.append(enforceable(schema, not is_binding, is_one_line))
        except ValueError as error:
            if is_binding:
                raise refusal(path, str(error)) from None
            schemas.append(_ANY_ARGUMENTS)
    with _refusing(wanted[0].path if len(wanted) == 1 else "tools"):
        problems = problems_in([json.dumps({"grammars": [{"json_schema": schema}]}) for schema in schemas])
    for place, (one, problem) in enumerate(zip(wanted, problems, strict=True)):
        if problem and one.is_binding:
            raise refusal(one.path, problem)
        if problem:
            schemas[place] = _ANY_ARGUMENTS
    return schemas


def _from_text(structure: Structure) -> str:
    value: Any = structure.value
    with _refusing(structure.path):
        if structure.kind == "choice":
            grammar = llguidance.grammar_from("lark", f"start: ANY\nANY: {' | '.join(map(_literal, value))}")
        elif structure.kind == "regex":
            # With ASCII digits, as in a schema's pattern.
            grammar = llguidance.grammar_from("lark", f"start: /{llguidance.regex_to_lark(value, 'd')}/")
        else:
            grammar = llguidance.grammar_from(structure.kind, value)
        if problem := problems_in([grammar])[0]:
            raise ValueError(problem)
    return grammar


@contextlib.contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise refusal(path, str(error)) from None


# llguidance's words, and ours where its own name no keyword or give advice that a caller cannot take.
_REWORDED = {
    r"\n<non-verbose/>[\s\S]*": "",
    r"^NoExtension\w*": "no answer can satisfy it",
    r"Unimplemented keys: \[(.*)\]": r"it uses the keyword \1",
    r"Failed to generate regex for \w+ range[\s\S]*": 'its "minimum" or "maximum" is too large',
    r"Unknown format: (\S*)": r'its "format" is "\1"',
    r"oneOf constraints are not supported.*": 'the alternatives of its "oneOf" may overlap; use "anyOf"',
    r"^regex parse error:[\s\S]*error: ": 'its "pattern" or regular expression is at fault: ',
    r"Resource '(.*)' is not present in a registry.*": r'its "$ref" points outside it, to \1',
    r"(Pointer '.*' does not exist)": r'its "$ref" is at fault: \1',
}


def refusal(path: str, problem: str) -> InferenceError:
    for theirs, ours in _REWORDED.items():
        problem = re.sub(theirs, ours, problem[:4000])
    return invalid(f"'{path}' cannot be enforced: {' '.join(problem.split())[:400]}")
