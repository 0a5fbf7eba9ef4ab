"""How a batch's input file is split into lines, and which lines are refused."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.gateway.openai.batches.lines import LineChecker, LineSplitter, body_in
from inferfleet.schemas.errors import unknown_model

LINES = ['{"a": "é \u2028 \x85 😀"}', '{"b": 2}', '{"c": "\\r\\n"}']
CLEAN = "\n".join(LINES) + "\n"
SAVED = {
    "clean": CLEAN.encode(),
    "no last line break": CLEAN.strip().encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big end first": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "blank lines": ("\n" + CLEAN.replace("\n", " \n\n \t\r\n")).encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
}


def split(data, size, longest=100):
    splitter = LineSplitter(longest)
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    return [numbered for piece in (*pieces, b"") for numbered in splitter.feed(piece)]


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_as_a_clean_one_wherever_its_pieces_end(way):
    for size in (1, 2, 3, 7, 1000):
        assert [line.decode() for _, line in split(SAVED[way], size)] == LINES


@given(st.lists(st.sampled_from([b"a", b" ", b"\n", b"\r\n", b"\r"])).map(b"".join), st.integers(1, 9))
def test_lines_have_the_numbers_that_an_editor_shows(data, size):
    numbered = [(number, line.strip()) for number, line in enumerate(data.splitlines(), 1) if line.strip()]
    assert split(data, size) == numbered


def test_a_line_that_is_too_long_is_not_kept_and_the_next_is_read():
    assert split(b"x" * 500 + b"\nnext", 64, longest=10) == [(1, b"x" * 11), (2, b"next")]


def line_with(**changes):
    fields = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"model": "m"}} | changes
    return json.dumps({name: value for name, value in fields.items() if value is not None}).encode()


def checker():
    def require_model(model):
        if model != "m":
            raise unknown_model(model)

    return LineChecker("/v1/embeddings", 300_000, require_model)


BAD = [
    (b"{", None, "invalid_json_line", "not one JSON object"),
    (line_with() + line_with(), None, "invalid_json_line", "trailing"),
    (b'{"x":' + b"[" * 200_000, None, "invalid_json_line", "recursion"),
    (split(b'{"custom_id": "\xe9"}', 5)[0][1], None, "invalid_json_line", "UTF-8"),
    (b"[1]", None, "invalid_request", "object"),
    (b" " * 300_001, None, "line_too_long", "300000 bytes"),
    (line_with(custom_id=None), None, "invalid_request", "custom_id"),
    (line_with(custom_id=7), None, "invalid_request", "custom_id"),
    (line_with(custom_id="x" * 513), None, "invalid_request", "512 characters"),
    (line_with(method="GET"), "a", "invalid_method", "'GET'"),
    (line_with(url="/v1/completions"), "a", "invalid_url", "'/v1/completions'"),
    (line_with(body=None), "a", "invalid_request", "body"),
    (line_with(body="text"), "a", "invalid_request", "'body'"),
    (line_with(body={}), "a", "invalid_request", "model"),
    (line_with(body={"model": "m", "stream": True}), "a", "invalid_request", "'stream'"),
    (line_with(body={"model": "other"}), "a", "model_not_found", "'other'"),
]


@pytest.mark.parametrize(("line", "custom_id", "code", "said"), BAD, ids=range(len(BAD)))
def test_a_bad_line_is_refused_with_its_number_and_the_cause(line, custom_id, code, said):
    planned = checker().check(9, line)
    assert (planned.custom_id, planned.code) == (custom_id, code)
    assert planned.message.startswith("line 9: ") and said in planned.message


def test_the_texts_that_a_line_embeds_are_counted():
    inputs = ["one", ['a "b"', "c\\", '\\"'], None]
    assert [checker().check(1, line_with(body={"model": "m", "input": one})).rows for one in inputs] == [1, 3, 1]


def test_the_first_line_with_an_id_runs_with_its_body_as_it_was_written():
    lines, body = checker(), b'{"model":"m", "seed": 18446744073709551615, "stream": false}'
    line = line_with(body="BODY").replace(b'"BODY"', body)
    first, second = lines.check(1, line), lines.check(2, line)
    assert (first.code, first.model, body_in(line)) == ("", "m", body)
    assert (second.code, second.message) == ("duplicate_custom_id", "line 2: line 1 has the same 'custom_id'")
