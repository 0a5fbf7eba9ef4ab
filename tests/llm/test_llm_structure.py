"""Constrained decoding in the llm backend, with random weights."""

import json
import re

import jsonschema
import pytest

from inferfleet.schemas.errors import Code, InferenceError
from support.llm.harness import (  # noqa: F401
    Bench,
    bench,
    dictate,
    folder,
    greedy,
    intercept,
    kind,
    reference,
    torch,
    transformers,
)
from support.llm.llm_models import END, END_ID, byte_tokenizer, tiny_model

# Fixtures are imported.
# ruff: noqa: F811

NAME = {"type": "string", "minLength": 1, "maxLength": 5}
CAT, DOG = ({"properties": {"kind": {"const": tag}}, "required": ["kind"], "type": "object"} for tag in ("猫", "dog"))
SCHEMAS = [
    {"type": "object", "properties": {"näme": NAME, "ok": {"type": "boolean"}}, "required": ["näme"]},
    {"type": "array", "items": {"type": "integer", "minimum": -7, "maximum": 300}, "minItems": 2, "maxItems": 4},
    {"enum": ["日本語", 'a"b\\', "a/b", "a\nb", "😀", "<|end|>", None, 1.5]},
    {"type": "string", "pattern": "^[ж-я]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "exclusiveMinimum": 10, "maximum": 9999, "multipleOf": 7},
    {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}], "$defs": {"cat": CAT, "dog": DOG}},
    {"oneOf": [CAT | {"required": []}, DOG | {"required": []}]},
    {"allOf": [CAT, {"properties": {"name": NAME}, "required": ["name"], "maxProperties": 2}]},
    {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]},
]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.fixture(scope="module")
def engine(folder):
    return Bench(folder, "CPU", kv_cache_tokens=16384)


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_an_answer_that_stops_is_valid(engine, schema):
    # Neither a stop string nor a token that ends answers may cut it short.
    stops = {"stop": ('"', "1"), "stop_token_ids": tuple(byte_tokenizer().encode(",3"))}
    runs = [engine.start("x", 300, temperature=1.5, seed=seed, **stops, **with_schema(schema)) for seed in range(12)]
    stopped = [answer.text for answer in map(engine.answer, runs) if answer.finish == "stop"]
    assert len(stopped) >= 10 and len(set(stopped)) > 1
    for text in stopped:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_json_object_is_any_object(engine):
    bias = {str(token): 6 for token in byte_tokenizer().encode('"}')}
    options = {"temperature": 1, "response_format": {"type": "json_object"}, "logit_bias": bias}
    answers = [engine.answer(run) for run in [engine.start("x", 200, seed=seed, **options) for seed in range(12)]]
    values = [json.loads(answer.text) for answer in answers if answer.finish == "stop"]
    assert any(values) and {type(value) for value in values} == {dict}


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"regex": " é[a-c]{3}"}, " é[a-c]{3}"),
        ({"regex": r"\d{3}/"}, "[0-9]{3}/"),
        ({"choice": ["ja", "ja/nein", 'ná "b"\n']}, 'ja|ja/nein|ná "b"\n'),
        ({"grammar": 'root ::= "a" [0-9]'}, "a[0-9]"),
        ({"grammar": 'start: "b" /[0-9]/'}, "b[0-9]"),
        ({"json": json.dumps({"const": 5})}, "5"),
    ],
)
def test_vllms_structured_outputs(engine, given, pattern):
    for seed in range(4):
        answer = engine.generate("x", 50, temperature=1, seed=seed, structured_outputs=given)
        assert answer.finish == "stop" and re.fullmatch(pattern, answer.text)


def test_constrained_and_free_requests_share_steps_and_survive_preemption(bench, engine, greedy, intercept):
    alone = engine.generate([1, 2], 40, **with_schema(SCHEMAS[0]))
    small, sizes = bench(block_size=4, kv_cache_tokens=48), []
    intercept(lambda spans, forward: (sizes.append(len(spans)), forward())[1])
    free, bound = small.start([1, 2], 40, ignore_eos=True), small.start([1, 2], 40, **with_schema(SCHEMAS[0]))
    assert small.answer(free).token_ids == greedy([1, 2], 40, eos_token_id=None)
    assert small.answer(bound).token_ids == alone.token_ids and 2 in sizes and small.backend.load().preemptions


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"type": "null"}}}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"if": {"type": "null"}, "then": False}, '"if"'),
        ({"type": "string", "format": "zip"}, '"format"'),
        ({"type": "string", "pattern": "(?=a)"}, '"pattern"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, '"oneOf"'),
        ({"items": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"oneOf": [{"type": "object", "properties": {n: {}}, "required": [n]} for n in "ab"]}, '"oneOf"'),
        ({"enum": [{"id": 1234567890123456789}]}, '"enum"'),
        ({"const": "a\x01b"}, '"const"'),
        ({"type": "string", "pattern": r"^[^\x00]\x01$"}, '"pattern"'),
        ({"$ref": "#/$defs/none"}, '"$ref"'),
        ({"$ref": "other.json"}, '"$ref"'),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"type": "string", "minLength": "3"}, "minLength"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(engine, schema, keyword):
    with pytest.raises(InferenceError) as caught:
        engine.prepare("x", **with_schema(schema))
    assert caught.value.code is Code.INVALID_ARGUMENT and keyword in caught.value.message
    assert caught.value.message.startswith("'response_format.json_schema.schema' cannot be enforced")


def test_a_grammar_that_would_crash_or_hold_the_compiler_is_refused(engine):
    chain = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(15000)}}
    with pytest.raises(InferenceError, match="nested too deep"):
        engine.prepare("x", **with_schema(chain))
    with pytest.raises(InferenceError, match="takes over 3 s"):
        engine.prepare("x", **with_schema({"patternProperties": {f"^a{n}b$": {} for n in range(10000)}}))


@pytest.mark.parametrize("says", [r'{"\u0061": "x"}', r'{"a\/": "x"}', '{"a": 1, "a": "x"}', "{" + " " * 50])
def test_no_spelling_gets_round_a_schema(engine, dictate, says):
    properties = {name: {"type": "integer"} for name in ("a", "a/")}
    dictate(says)
    schema = {"type": "object", "properties": properties, "additionalProperties": True}
    assert engine.generate("x", len(says), **with_schema(schema)).text != says


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"type": "string", "format": "date-time"}, '"0999-12-31T23:59:59Z"', '"2024-01-01T10:00:60Z"'),
        ({"type": "string", "format": "time"}, '"10:00:59Z"', '"10:00:60Z"'),
        ({"type": "string", "pattern": r"\A[^\x00-\x1f]$"}, '"a"', '""'),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**63 - 1}, f"{2**60}", f"{2**53}"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64}, f"{-(2**62)}", f"{2**65}"),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, "1.5", "-1"),
        ({"type": "array", "uniqueItems": False}, "[1,1]", "1"),
    ],
)
def test_formats_and_bounds_hold_at_their_edges(engine, dictate, schema, valid, invalid):
    for says in (valid, invalid):
        dictate(says + END)
        answer = engine.generate("x", len(says) + 1, **with_schema(schema))
        assert ((answer.text, answer.finish) == (says, "stop")) is (says == valid)


def test_a_grammar_is_compiled_once_for_each_tenant(engine, monkeypatch):
    from inferfleet.workers.backends.llm import planning

    written, write = [], planning.write_grammar
    monkeypatch.setattr(planning, "write_grammar", lambda *arguments: (written.append(1), write(*arguments))[1])
    texts = [engine.generate("x", tenant=tenant, **with_schema({"const": 42})).text for tenant in "aab"]
    assert (texts, len(written)) == (["42"] * 3, 2)


def test_a_request_whose_rules_allow_no_token_fails_alone(engine):
    stuck, free = (
        engine.start("x", allowed_token_ids=(END_ID,), **with_schema(NAME)),
        engine.start("x", ignore_eos=True),
    )
    assert engine.answer(stuck).code is Code.INVALID_ARGUMENT and engine.answer(free).finish == "length"


def test_sentencepiece_with_byte_fallback_spells_what_the_grammar_wants(transformers, tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", "▁", "a", "▁a", "{", "▁{", '"']
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a"), ("▁", "{")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tiny_model(tmp_path / "1", vocab_size=len(pieces))
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template
    ).save_pretrained(tmp_path / "1")
    engine, ask = Bench(tmp_path, "CPU", kv_cache_tokens=1024), [{"role": "user", "content": "a"}]
    for text in ("a a", " a", "é {"):
        assert engine.generate(ask, 20, structured_outputs={"choice": [text]}).text == text
    assert json.loads(engine.generate(ask, 200, **with_schema({"const": {"a": "a é"}})).text) == {"a": "a é"}
