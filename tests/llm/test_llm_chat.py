"""Tools and reasoning in the llm backend, for each family's format."""

import json

import jsonschema
import pytest

from inferfleet.schemas.errors import InferenceError
from support.llm.chat_models import FAMILIES, chat_model
from support.llm.harness import (  # noqa: F401
    Bench,
    intercept,
    kind,
    torch,
    transformers,
)
from support.llm.llm_models import END

# Fixtures are imported.
# ruff: noqa: F811

ASK = [{"role": "user", "content": "Weather?"}]
PLACE = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 6}}, "required": ["city"]}
TOOLS = [{"function": {"name": "get", "parameters": PLACE}}, {"function": {"name": "get_time"}}]
AS_PLACE = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
ONE, OTHER = '{"city": "Köln}"}', "{}"
TAGGED = '<tool_call>\n{"name": "get", "arguments": %s}\n</tool_call>' % ONE  # noqa: UP031
BOTH = [("get", ONE), ("get_time", OTHER)]


@pytest.fixture(scope="module")
def benches(transformers, tmp_path_factory):
    return {}


@pytest.fixture
def model(benches, tmp_path_factory, kind, intercept):
    def load(family, wants=None):
        """With `wants`, the model says that for as long as it is allowed to."""
        if family not in benches:
            folder = tmp_path_factory.mktemp(family)
            tokenizer = chat_model(folder / "1", family)
            benches[family] = Bench(folder, kind, kv_cache_tokens=16384)
            benches[family].tokenizer = tokenizer
        tokens = benches[family].tokenizer.encode(wants) if wants else []

        def around(spans, forward):
            logits = forward()
            for row, sequence in enumerate(span.sequence for span in spans if span.is_last):
                if (said := sequence.tokens[sequence.prompt_length :]) == tokens[: len(said)] != tokens:
                    logits[row, tokens[len(said)]] = 1000
            return logits

        intercept(around)
        return benches[family]

    return load


def calls_of(answer):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in answer.tool_calls]


def prompt_of(bench, messages=ASK, **chat):
    return bench.tokenizer.decode(bench.prepare(messages, chat=chat).tokens)


@pytest.mark.parametrize(
    ("family", "says", "content", "calls"),
    [
        ("plain", f"I look.\n{TAGGED}", "I look.", BOTH[:1]),
        ("qwen", TAGGED + '\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>', "", BOTH),
        ("qwen", "No <tool> is needed: 日本", "No <tool> is needed: 日本", []),
        ("llama", f'{{"name": "get", "parameters": {ONE}}}', "", BOTH[:1]),
        ("llama", f'<|python_tag|>{{"name": "get", "parameters": {ONE}}}', "", BOTH[:1]),
        ("llama", '{"name": "Ann"}', '{"name": "Ann"}', []),
        (
            "mistral",
            f'[TOOL_CALLS] [{{"name": "get", "arguments": {ONE}}}, {{"name": "get_time", "arguments": {{}}}}]',
            "",
            BOTH,
        ),
        ("magistral", f"So.[TOOL_CALLS]get[ARGS]{ONE}[TOOL_CALLS]get_time[ARGS]{{}}", "So.", BOTH),
    ],
)
def test_calls_are_read_in_the_format_of_the_models_template(model, family, says, content, calls):
    answer = model(family, says + END).generate(ASK, 200, chat={"tools": TOOLS})
    assert (answer.text, calls_of(answer), answer.finish) == (content, calls, "tool_calls" if calls else "stop")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "get"}}], ids=["any", "named"]
)
def test_a_required_call_fits_its_schema_with_random_weights(model, family, choice):
    bench = model(family, "hm</think>" if family == "r1" else None)
    chat = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    # Magistral's template cannot turn thinking off, and random weights would not stop.
    bias = {str(bench.tokenizer.convert_tokens_to_ids("[THINK]")): -100} if family == "magistral" else None
    runs = [bench.start(ASK, 300, chat=chat, temperature=1, seed=seed, logit_bias=bias) for seed in range(4)]
    for answer in map(bench.answer, runs):
        ((name, arguments),) = calls_of(answer)
        assert (answer.text, answer.finish) == ("", "tool_calls") and (name == "get" or choice == "required")
        jsonschema.validate(json.loads(arguments), PLACE if name == "get" else {"const": {}})


def test_a_call_that_the_model_begins_is_held_to_the_tools_and_their_schemas(model):
    bench = model("qwen", '<tool_call>\n{"name": "get", "arguments": {"town"')
    answer = bench.generate(ASK, 300, chat={"tools": TOOLS, "parallel_tool_calls": False})
    assert answer.finish == "tool_calls" and list(json.loads(calls_of(answer)[0][1])) == ["city"]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert calls_of(bench.generate(ASK, 300, chat={"tools": TOOLS, "tool_choice": only}))[0][0] == "get_time"


def test_required_calls_end_before_the_first_that_repeats_another(model):
    bench = model("plain", "\n".join([TAGGED] * 3) + END)
    answer = bench.generate(ASK, 400, chat={"tools": TOOLS, "tool_choice": "required"})
    assert (calls_of(answer), answer.finish) == (BOTH[:1], "tool_calls")
    assert calls_of(bench.generate(ASK, 400, chat={"tools": TOOLS})) == BOTH[:1] * 3
    bench = model("plain", f"{TAGGED}\n{TAGGED.replace('ln', 'll')}{END}")
    answer = bench.generate(ASK, 400, chat={"tools": TOOLS, "tool_choice": "required"})
    assert calls_of(answer) == [("get", ONE), ("get", ONE.replace("ln", "ll"))]


def test_with_the_choice_none_the_model_sees_no_tools_and_calls_none(model):
    bench, chat = model("qwen", TAGGED + END), {"tools": TOOLS, "tool_choice": "none"}
    assert "get_time" in prompt_of(bench, tools=TOOLS) and "get_time" not in prompt_of(bench, **chat)
    assert not bench.generate(ASK, 200, chat=chat).tool_calls


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral"])
def test_with_a_schema_and_tools_the_answer_is_either(model, family):
    options = {"chat": {"tools": TOOLS}, "response_format": AS_PLACE}
    assert model(family, ONE + END).generate(ASK, 200, **options).text == ONE
    says = f'[TOOL_CALLS] [{{"name": "get", "arguments": {ONE}}}]' if family == "mistral" else TAGGED
    assert calls_of(model(family, says + END).generate(ASK, 200, **options)) == BOTH[:1]


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_the_caller_insists(model):
    bench, schema = model("qwen", TAGGED + END), PLACE | {"not": {"required": ["town"]}}
    tools = [TOOLS[1], {"function": {"name": "get", "parameters": schema}}]
    assert calls_of(bench.generate(ASK, 200, chat={"tools": tools})) == BOTH[:1]
    strict = [tools[0], {"function": tools[1]["function"] | {"strict": True}}]
    for chat in ({"tools": tools, "tool_choice": "required"}, {"tools": strict}):
        with pytest.raises(InferenceError, match=r"""'tools\[1\].function.parameters' .* keyword "not"$"""):
            bench.prepare(ASK, chat=chat)


@pytest.mark.parametrize("family", FAMILIES)
def test_earlier_calls_and_their_results_reach_the_prompt(model, family):
    call = {"id": "call_abcdef0123456789", "function": {"name": "get", "arguments": ONE}}
    history = [*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": call["id"], "content": "It rains"})
    prompt = prompt_of(model(family), history, tools=TOOLS)
    assert prompt.index("get_time") < prompt.index(ONE) < prompt.index("It rains") and "None" not in prompt
    call["function"]["arguments"] = ONE[:-1]
    with pytest.raises(InferenceError, match=r"'messages\[1\].tool_calls\[0\].function.arguments' must be"):
        prompt_of(model(family), history)


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("qwen", "<think>\nA <tool_call>?\n</think>"),
        ("r1", "A <tool_call>?</think>"),
        ("magistral", "[THINK]A <tool_call>?[/THINK]"),
    ],
)
def test_reasoning_is_apart_from_the_answer_and_free_of_its_rules(model, family, thought):
    answer = model(family, f"{thought}\n\nYes?{END}").generate(ASK, 200, stop=("?",))
    assert (answer.reasoning, answer.text, answer.finish) == ("A <tool_call>?", "Yes", "stop")
    answer = model(family, f"{thought}\n\n{ONE}").generate(ASK, 200, response_format=AS_PLACE)
    assert (answer.reasoning, answer.text, answer.finish) == ("A <tool_call>?", ONE, "stop")
    call = f"[TOOL_CALLS]get[ARGS]{ONE}" if family == "magistral" else TAGGED
    answer = model(family, f"{thought}\n\n{call}{END}").generate(ASK, 200, chat={"tools": TOOLS})
    assert (answer.reasoning, answer.text, calls_of(answer)) == ("A <tool_call>?", "", BOTH[:1])


def test_an_answer_with_a_schema_cannot_end_in_its_reasoning(model):
    assert model("r1", f"Hm{END}").generate(ASK, 5).finish == "stop"
    assert model("r1", f"Hm{END}").generate(ASK, 5, response_format=AS_PLACE).finish == "length"


def test_the_options_reach_the_template(model):
    bench = model("qwen", "<think>a")
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert prompt_of(bench, **off).rstrip().endswith("</think>")
        assert bench.generate(ASK, 2, chat=off).text == "<think>a"
    assert prompt_of(bench, add_generation_prompt=False).endswith(END)
    assert prompt_of(bench, [*ASK, {"role": "assistant", "content": "It is"}], continue_final_message=True).endswith(
        "It is"
    )


def test_an_image_is_refused(model):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
    with pytest.raises(InferenceError, match="takes only text"):
        model("plain").prepare([image])
