import itertools
import random

import pytest

from inferfleet.schemas.wire.generation import Progress
from inferfleet.workers.backends.llm.chat.calls import CallFormat
from inferfleet.workers.backends.llm.chat.parser import AnswerParser, Expected
from inferfleet.workers.backends.llm.chat.plain_tools import PLAIN_FORMAT, as_plain_messages
from inferfleet.workers.backends.llm.chat.template import ThinkingTags

THINKS = Expected(ThinkingTags("<think>", "</think>"))
CALLS = Expected(calls=PLAIN_FORMAT, names=("get", "get_all"))
BARE = CALLS._replace(calls=CallFormat('{"name": "', '", "parameters": ', "}", None, "<|python_tag|>"))
NAMED = CALLS._replace(calls=CallFormat("[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]"))
HARD = r'{"a": "}\"{ \\", "b": {"c": "</tool_call>\n<tool_call>é"}}'


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("expected", "text", "reasoning", "content", "calls"),
    [
        (Expected(), " <think>a</think> ", "", " <think>a</think> ", []),
        (THINKS, "\n<think>\nWell,\n so.\n</think>\n\nYes <think> ", "Well,\n so.", "Yes <think> ", []),
        (THINKS, "<think>a</think><think>b", "a", "<think>b", []),
        (THINKS, " <thin", "", " <thin", []),
        (THINKS, " No </think>", "", " No </think>", []),
        (THINKS, "<think>cut </thi", "cut </thi", "", []),
        (THINKS._replace(starts_thinking=True), "\nSo</think>Yes", "So", "Yes", []),
        (CALLS, "1 < 2 <tool ", "", "1 < 2 <tool ", []),
        (CALLS, f"I look.\n\n{call('get', HARD)}", "", "I look.", [("get", HARD)]),
        (CALLS, f"\n{call('get_all', '{}')}\n{call('get', HARD)}", "", "", [("get_all", "{}"), ("get", HARD)]),
        (CALLS, call("get", '{"a": 1')[:-14], "", "", [("get", '{"a": 1')]),
        (CALLS, 'So <tool_call>\n{"name": "ge', "", "So", []),
        (CALLS._replace(is_strict=True), ' {"a": "<tool_call>"}', "", '{"a": "<tool_call>"}', []),
        (Expected(is_strict=True, is_verbatim=True), " a ", "", " a ", []),
        (BARE, '{"name": "Ann", "parameters": {}}', "", '{"name": "Ann", "parameters": {}}', []),
        (BARE, '{"name": "get", "parameters": {"a": 1}}', "", "", [("get", '{"a": 1}')]),
        (BARE, '<|python_tag|>{"name": "get_all", "parameters": {}}', "", "", [("get_all", "{}")]),
        (NAMED, "[a][TOOL_CALLS]get_all[ARGS]{}[TOOL_CALLS]get[ARGS]{}", "", "[a]", [("get_all", "{}"), ("get", "{}")]),
    ],
)
def test_an_answer_reads_the_same_however_it_is_cut(expected, text, reasoning, content, calls):
    dice = random.Random(0)
    for count in (0, 1, 2, 3, 5, 8, len(text)):
        parser, whole = AnswerParser(expected), Progress()
        cuts = [0, *sorted(dice.sample(range(len(text)), min(count, len(text)))), len(text)]
        for start, stop in itertools.pairwise(cuts):
            whole.add(parser.add(text[start:stop]))
        whole.add(parser.finish())
        assert (whole.reasoning, whole.text) == (reasoning, content)
        assert [(one["function"]["name"], one["function"]["arguments"]) for one in whole.tool_calls] == calls
        assert [one["index"] for one in whole.tool_calls] == list(range(len(calls)))
        assert len({one["id"] for one in whole.tool_calls}) == len(calls)


def test_content_and_arguments_are_not_held_back():
    parser = AnswerParser(CALLS)
    assert parser.add("Let me <").text == "Let me"
    assert parser.add('tool_call>\n{"name": "get", "arguments": {"a').tool_calls[0]["function"]["arguments"] == '{"a'
    assert parser.add('": 1').tool_calls == [{"index": 0, "function": {"arguments": '": 1'}}]


@pytest.mark.parametrize("has_system_role", [True, False])
def test_plain_messages_take_turns_and_lose_nothing(has_system_role):
    calls = [{"id": name, "function": {"name": name, "arguments": {"city": "Köln"}}} for name in ("one", "two")]
    results = [{"role": "tool", "tool_call_id": name, "content": f"result {name}"} for name in ("one", "two")]
    chat = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    tools = [{"function": {"name": "described"}}]
    plain = as_plain_messages([*chat, {"role": "user", "content": "And?"}], tools, has_system_role)
    assert [message["role"] for message in plain] == ["system"] * has_system_role + ["user", "assistant", "user"]
    assert "described" in plain[0]["content"] and plain[-3]["content"].endswith("Ask")
    assert plain[-2]["content"] == "\n".join(call(name, '{"city": "Köln"}') for name in ("one", "two"))
    assert all(text in plain[-1]["content"] for text in ("result one", "result two", "And?"))
