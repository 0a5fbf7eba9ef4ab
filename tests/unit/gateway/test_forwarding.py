import base64

import pytest

from inferfleet.gateway.forwarding import Forwarding, compile_pattern
from inferfleet.gateway.grpc.metadata import custom_metadata
from inferfleet.gateway.keys import Keys
from inferfleet.gateway.keys_format import parse_keys
from inferfleet.runtime.process import StartError
from inferfleet.schemas.errors import InferenceError

NO_KEYS, KEYS = Keys({}), Keys(parse_keys(None, {"INFERFLEET_INFER_KEYS": "mine-1,other-2"}))
BASIC = "Basic " + base64.b64encode(b"me:mine-1").decode()


def forwarded(pattern, headers, keys=NO_KEYS):
    fields = [(name, value if type(value) is bytes else value.encode()) for name, value in headers.items()]
    return Forwarding(pattern, "http", keys).parameters(fields, headers.get("authorization", ""))


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("team", "x-team-id", True),
        ("^team", "x-team", False),
        ("X-TEAM", "x-team", True),
        ("(?-i)X-Team", "x-team", False),
        ("(?-i)X-Team", "X-Team", True),
        ("(?-i)a|B", "b", False),
        ("(?i)a", "A", True),
        (r"^x-[[:alpha:]_]+\z", "x-team_", True),
        (r"^x-[[:alpha:]_]+\z", "x-team1", False),
        (".*a.*b.*c", "a" * 60_000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_pattern_matches_any_part_of_a_name_in_any_case_unless_it_says_otherwise(pattern, name, matches):
    assert (name in forwarded(pattern, {name: "1"})) == matches


@pytest.mark.parametrize("pattern", ["*", "(x", "(?-i)a)(b", "[[:punct:]]", "[a--z]", "a{99999999999999999999}"])
def test_a_bad_pattern_is_named_with_its_flag(pattern):
    with pytest.raises(StartError, match=r"--grpc-header-forward-pattern: '.*' is not a valid pattern"):
        compile_pattern(pattern, "grpc")


def test_a_model_finds_a_header_as_it_was_sent_and_in_lower_case():
    assert forwarded("team", {"X-Team": "a"}) == {"X-Team": "a", "x-team": "a"}


def test_values_are_utf_8_or_else_latin_1():
    assert forwarded(".*", {"a": "é".encode(), "b": "é".encode("latin-1")}) == {"a": "é", "b": "é"}


@pytest.mark.parametrize("name", ["priority", "timeout", "sequence_id", "binary_data_output", "triton_mine"])
def test_no_header_becomes_a_parameter_that_the_server_reads(name):
    with pytest.raises(InferenceError, match=f"INVALID_ARGUMENT: Header '{name}' is reserved"):
        forwarded(".*", {name: "1"})
    assert forwarded(".*", {name.title(): "1"}) == {name.title(): "1"}


@pytest.mark.parametrize("name", ["authorization", "proxy-authorization", "cookie", "x-api-key", "x-auth-token"])
def test_a_credential_is_forwarded_only_by_a_pattern_that_names_it(name):
    assert [forwarded(pattern, {name.title(): "a"}) for pattern in (".*", name[:-1], name[:3] + ".*")] == [{}] * 3
    assert forwarded(f"^(x-team|{name})$", {name: "a"}) == {name: "a"}


@pytest.mark.parametrize("authorization", ["Bearer mine-1", BASIC])
def test_an_api_key_is_never_forwarded_under_any_name(authorization):
    headers = {"authorization": authorization, "copy": authorization, "url": "/?key=mine-1&a", "team": "a"}
    headers |= {"bare": "other-2 ", "worn": "bearer other-2", "cookie": "key=mine-1"}
    assert forwarded("authorization|cookie|.*", headers, KEYS) == {"team": "a"}


def test_grpc_shows_only_the_callers_own_metadata():
    fields = {b":path": b"/", b"te": b"trailers", b"grpc-timeout": b"1S", b"triton_grpc_error": b"true"}
    assert custom_metadata(fields | {b"a": b"aGk", b"a-bin": b"aGk"}) == [("a", b"aGk"), ("a-bin", b"hi")]
    with pytest.raises(InferenceError, match="'a-bin' is not base64"):
        custom_metadata({b"a-bin": b"a"})
