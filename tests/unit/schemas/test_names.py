import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.schemas.wire.names import (
    MAX_ESCAPED_NAME,
    Lane,
    Names,
    escape,
    is_reply_subject,
    split_subject,
    unescape,
)

models = st.text(min_size=1) | st.text("~2E.v1*> ", min_size=1)
lanes = st.builds(Lane, st.none() | st.integers(0, 10**17), st.none() | st.integers(1, 32)).filter(
    lambda lane: not ((lane.is_late and lane.is_ahead) or (lane.is_background and lane.priority))
)


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("res_net-50", "res_net-50"),
        ("resnet.v2", "resnet~2Ev2"),
        ("a *>", "a~20~2A~3E"),
        ("~2E", "~7E2E"),
        ("é", "~C3~A9"),
    ],
)
def test_a_reserved_byte_is_a_tilde_and_two_hex_digits(name, token):
    assert escape(name) == token


@given(models)
def test_any_name_becomes_one_token_and_comes_back(name):
    assert re.fullmatch(r"[A-Za-z0-9_~-]+", escape(name))
    assert unescape(escape(name)) == name


@given(models, lanes)
def test_a_subject_gives_back_its_model_and_lane(model, lane):
    assert split_subject(Names().infer(model, lane)) == (model, lane)


def test_public_names_are_as_documented():
    names = Names()
    assert names.infer("a.b", Lane(2, 1)) == "inferfleet.infer.a~2Eb.v2.p1"
    assert names.infer("m", Lane(2, is_background=True)) == "inferfleet.infer.m.v2.background"
    assert (names.cancel("m"), names.stream("m")) == ("inferfleet.cancel.m", "inferfleet_m")
    assert [lane.consumer for lane in (Lane(), Lane(0), Lane(None, 1), Lane(2, 1))] == ["default", "v0", "p1", "v2_p1"]


@pytest.mark.parametrize("rest", ["v01", "p0", "p1.v1", "p1.background", "v", "v1.x", "v" + "9" * 19])
def test_any_other_ending_is_no_lane(rest):
    assert split_subject(f"inferfleet.infer.m.{rest}") == ("m", None)


def test_two_namespaces_never_share_a_stream():
    assert Names("a_b").stream("c") != Names("a").stream("b_c")
    assert Names("a_b").catalog_stream != Names("a").stream("b-catalog")


def test_the_longest_names_fit_in_a_stream_name():
    assert len(Names("a" + "_" * 31).stream("m" * MAX_ESCAPED_NAME)) <= 255


@pytest.mark.parametrize("namespace", ["", "a.b", "$JS", "_INBOX", "a" * 33, "a\n"])
def test_a_namespace_is_one_plain_token(namespace):
    with pytest.raises(ValueError, match="a namespace is"):
        Names(namespace)


def test_a_reply_is_a_literal_subject_under_the_prefix():
    endings = ["", "*", "a.>", "a..b", "a.", "a b", "a\n", "a\r\nb", "é", "a" * 250]
    subjects = ["_INBOX.a.7", "other.a", b"_INBOX.a", None, *(f"_INBOX.{ending}" for ending in endings)]
    assert [subject for subject in subjects if is_reply_subject(subject, "_INBOX.")] == ["_INBOX.a.7"]
