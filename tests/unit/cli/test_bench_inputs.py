"""What `inferfleet bench` sends, and where to."""

import base64
import json
import struct

import pytest

from inferfleet.cli.bench.input_files import read_requests
from inferfleet.cli.bench.inputs import Recipe, make_requests, parse_shapes, parse_values
from inferfleet.cli.bench.target import target_of
from inferfleet.cli.options import build_parser
from inferfleet.runtime.process import StartError
from inferfleet.schemas.config.model_config import data_type_of
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.signature import Signature
from inferfleet.schemas.wire.generation import describe_tensors, parse_generation
from inferfleet.schemas.wire.messages import decode, pack, tensors_as_bytes
from inferfleet.schemas.wire.requests import parse_request
from inferfleet.schemas.wire.tensor import DATATYPES


def config_of(max_batch_size=4, **inputs):
    """Each input is its datatype, its dims and any other fields."""
    entries = [(name, *text.split(" ", 1)) for name, text in inputs.items()]
    text = "".join(f'input {{ name: "{n}" data_type: {data_type_of(t)} dims: {rest} }}' for n, t, rest in entries)
    return parse_config(f"max_batch_size: {max_batch_size} {text}".encode(), "")[0]


def values_of(request):
    return {tensor.name: tensor.values() for tensor in request.inputs}


def options_of(*flags):
    return build_parser().parse_args(["bench", "model", *map(str, flags)])


@pytest.mark.parametrize(("max_batch_size", "rows"), [(0, 1), (4, 3)])
def test_made_requests_are_valid_in_every_datatype(max_batch_size, rows):
    config = config_of(max_batch_size, **{datatype: f"{datatype} [2, -1]" for datatype in DATATYPES})
    requests = make_requests(config, Recipe(rows, length=(3, 3)))
    sent = parse_request(decode(pack({"inputs": tensors_as_bytes(requests[0].inputs)}))[0])
    assert Signature(config).check(sent).rows == rows
    assert len(requests[0].inputs) == len(DATATYPES) and requests[0] != requests[1]


def test_an_encoders_inputs_make_sense_and_vary_in_length_together():
    config = config_of(**dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), "INT64 [-1]"))
    requests = list(map(values_of, make_requests(config, Recipe(length=(2, 5)))))
    assert {len(request["input_ids"]) for request in requests} == {2, 3, 4, 5}
    for ids, mask, types in (request.values() for request in requests):
        assert all(0 < token < 100 for token in ids) and mask == [1] * len(ids) and types == [0] * len(ids)


def test_shapes_and_values_override_and_bring_in_optional_inputs():
    config = config_of(**{"a:0": "INT8 [-1, 2]", "b": "BYTES [1] optional: true", "c": "BOOL [1] optional: true"})
    recipe = Recipe(shapes=parse_shapes(config, ["a:0:1,2"]), values=parse_values(config, ["a:0=-7", "b=x=é"]))
    assert values_of(make_requests(config, recipe)[0]) == {"a:0": [-7, -7], "b": ["x=é".encode()]}


@pytest.mark.parametrize(
    ("shapes", "values", "rows", "message"),
    [
        (["a:3,3"], [], 1, r"does not fit 'a', whose dims are \[-1, 2\]"),
        (["a=3"], [], 1, "is not a name and sizes"),
        (["a:999999999,2"], [], 1, "too large"),
        ([], ["b=1"], 1, r"no input 'b'; it has \['a'\]"),
        ([], ["a=300"], 1, "not a value of 'a', which is INT8"),
        ([], [], 5, "max_batch_size is 4"),
    ],
)
def test_a_mistaken_recipe_is_named(shapes, values, rows, message):
    config = config_of(a="INT8 [-1, 2]")
    with pytest.raises(StartError, match=message):
        make_requests(config, Recipe(rows, (1, 1), parse_shapes(config, shapes), parse_values(config, values)))


def test_a_language_model_gets_prompts_that_differ_and_answers_of_one_length():
    describe_tensors(config := parse_config(b'backend: "llm"', "")[0])
    first, second = map(parse_generation, make_requests(config, Recipe(length=(9, 9), max_tokens=5))[:2])
    assert first.prompt != second.prompt and len(first.prompt.split()) == 9 and first.is_streamed
    assert (first.sampling.max_tokens, first.sampling.ignore_eos) == (5, True)


def read(folder, content, encoding="utf-8", **recipe):
    file = folder / "input.json"
    file.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), encoding)
    return read_requests(file, config_of(a="INT16 [-1]", b="BYTES [1]"), Recipe(**recipe))


def kserve(value):
    return {"inputs": [{"name": "a", "datatype": "INT16", "shape": [1, 1], "data": [value]}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_kserve_requests_are_one_object_or_a_list_or_lines(tmp_path, encoding):
    lines = f"{json.dumps(kserve(1))}\r\n\r\n{json.dumps(kserve(2))}\r\n"
    for content, values in ((kserve(1), [1]), ([kserve(1), kserve(2)], [1, 2]), (lines, [1, 2])):
        assert [values_of(request)["a"][0] for request in read(tmp_path, content, encoding)[0]] == values


def test_a_file_in_a_windows_code_page_is_refused_by_name(tmp_path):
    with pytest.raises(StartError, match=r"--input: \S+:2 is not valid UTF-8; save the file as UTF-8"):
        read(tmp_path, '{"data":\n[{"a": ["crème"]}]}', "cp1252")


def test_perf_analyzers_forms_are_read_as_rows(tmp_path):
    def b64(data):
        return {"b64": base64.b64encode(data).decode()}

    data = [
        {"a": [1, 2], "b": ["text"]},
        {"a": {"content": [3], "shape": [1]}, "b": b64(b"\xff\xd8jpeg")},
        {"a": {"content": b64(struct.pack("<h", 4)), "shape": [1]}, "b": b64(b"\x02\0\0\0hi")},
    ]
    requests, lengths = read(tmp_path, {"data": data}, rows=2, shapes={"a": [2]})
    assert lengths == [] and [tensor.shape for tensor in requests[0].inputs] == [(2, 2), (2, 1)]
    assert [list(values_of(request).values()) for request in requests] == [
        [[1, 2, 1, 2], [b"text"] * 2],
        [[3, 3], [b"\xff\xd8jpeg"] * 2],
        [[4, 4], [b"hi"] * 2],
    ]
    assert read(tmp_path, {"data": [data[1:], data[1:2]]})[1] == [2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no request"),
        ({"data": []}, "holds no request"),
        ("{\n", "not valid JSON"),
        (json.dumps(kserve(1)) + "\n{", "line 2: .*not valid JSON"),
        ([kserve(1), 7], "request 2: it must be a JSON object"),
        (kserve(1.5), "request 1: .*1.5 is not a value of datatype INT16"),
        ({"data": [{"a": [1]}]}, "needs a 'shape', or --shape"),
        ({"data": [{"c": [1]}]}, "no input 'c'"),
        ({"data": [{"b": {"b64": 7}}]}, "not base64"),
        ({"data": [{"a": {"content": [1], "shape": "1"}}]}, "Expected `array`, got `str`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(StartError, match=f"--input: .*input.json.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ([], ("http", "127.0.0.1", 8000, "", False)),
        (["--protocol=grpc", "--url=box"], ("grpc", "box", 8001, "", False)),
        (["--url=grpcs://[::1]:9"], ("grpc", "::1", 9, "", True)),
        (["--url=https://box/triton/"], ("http", "box", 443, "/triton", True)),
    ],
)
def test_the_url_says_the_protocol(flags, address):
    target = target_of(options_of(*flags))
    assert (target.protocol, target.host, target.port, target.path, target.is_tls) == address


def test_a_key_is_read_and_never_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERFLEET_API_KEY", "other")
    (file := tmp_path / "key").write_text("secret\r\n", "utf-8-sig")
    assert [target_of(options_of(*flags)).api_key for flags in ([], ["--api-key-file", file])] == ["other", "secret"]
    file.write_text("secret\r\nX-Header: 1")
    for flags in (f"--api-key-file={file}", "--api-key-file=secret", "--url=http://a:secret@b", "--url=x://secret@b"):
        with pytest.raises(StartError) as refusal:
            target_of(options_of(flags))
        assert "secret" not in str(refusal.value)


def test_times_need_their_unit(capsys):
    options = options_of("--p99=50ms", "--windows=2ms,0,500us", "--timeout=1.5s", "--length=4-9")
    assert (options.p99, options.windows, options.timeout, options.length) == (0.05, [0, 0.0005, 0.002], 1.5, (4, 9))
    for flag in ("--p99=50", "--p99=0", "--p99=nanms", "--p99=5m", "--rate=1,,2", "--rate=inf", "--length=9-4"):
        with pytest.raises(SystemExit):
            options_of(flag)
        assert "is not a" in capsys.readouterr().err
