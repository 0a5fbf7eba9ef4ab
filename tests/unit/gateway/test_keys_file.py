"""The format of the file of keys, how changes to it are taken in, and `inferfleet keys new`."""

import os
import sys

import pytest

from inferfleet.cli.main import main
from inferfleet.gateway.grants import Grant, Right
from inferfleet.gateway.keys import Keys
from inferfleet.gateway.keys_file import KeysFile
from inferfleet.gateway.keys_format import KeysError, parse_keys
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.tenants import key_id


def test_options_come_in_any_order_and_a_weight_is_the_tenants():
    text = (
        "infer a rate=0.5 models=m,org/ż max_concurrent=4\tmax_priority=2 tenant=t#1 # x\nmanage b weight=3 tenant=t#1"
    )
    grants = parse_keys(text + "\ninfer #c=", {})
    assert grants["a"] == Grant(Right.INFER, "t#1", key_id("a"), 3, frozenset({"m", "org/ż"}), 2, 4, 0.5)
    assert grants["b"] == Grant(Right.MANAGE, "t#1", key_id("b"), 3)
    assert Keys(grants).weights_of(["t#1", key_id("#c="), "other"]) == {"t#1": 3}


def test_a_key_keeps_its_limits_when_it_is_given_again_without_them():
    grant = parse_keys("infer a rate=1\ninfer a models=m", {"INFERFLEET_MANAGE_KEYS": "a"})["a"]
    assert (grant.right, grant.rate, grant.models) == (Right.MANAGE, 1, {"m"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        *[(f"infer s3cret rate={value}", "'rate' must be") for value in ("0", "0.0", "-1", "nan", "inf", "1,5", "")],
        *[(f"infer s3cret max_concurrent={value}", "whole number") for value in ("0", "1.5", "٣", "9" * 5000)],
        *[(f"infer s3cret models={value}", "'models' must be") for value in ("", "a,", "a, b", "a,,b", "\ufffd")],
        ("\ninfer a s3cret=1", "line 2: option 1 must be NAME=VALUE"),
        ("infer a weight=s3cret", "'weight' must be"),
        ("infer s3cret rate=1 rate=1", "given twice"),
        ("infer tenant=s3cret", "must begin with"),
        ("infer s3cret rate=1\ninfer s3cret rate=2", "line 2 gives its key a second value of 'rate'"),
        ("infer a tenant=s3cret weight=1\n\ninfer b weight=2 tenant=s3cret", "lines 1 and 3 give one tenant two"),
    ],
    ids=lambda value: value[:40],
)
def test_an_error_names_its_line_and_repeats_nothing_of_it(text, said):
    with pytest.raises(KeysError, match=said) as refusal:
        parse_keys(text, {})
    assert "s3cret" not in str(refusal.value)


def test_a_nats_user_that_looks_like_a_key_and_is_none_is_refused():
    with pytest.raises(InferenceError, match="not valid"):
        Keys(parse_keys("infer a", {})).grant_of_user(key_id("removed"))
    assert Keys({}).grant_of_user(key_id("a")).tenant == key_id("a")


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "keys").write_text("infer first rate=10\n")
    return file


def test_a_change_counts_once_the_file_has_been_left_alone(file):
    keys = KeysFile(file, {})
    assert not keys.refresh(0)
    for now, text in enumerate(["", "infer second\n", "infer second\ninfer third\n"], 1):
        file.write_text(text)
        assert not keys.refresh(now)
    assert not keys.refresh(3.1) and keys.refresh(4) and list(keys.grants) == ["second", "third"]
    file.write_bytes("infer second\r\ninfer 4th".encode("utf-16"))
    assert [keys.refresh(now) for now in (5, 6, 11, 12)] == [False, False, True, False] and "4th" in keys.grants


@pytest.mark.parametrize("text", ["", "# none\n", "infer first rate=\n", "infer fi", "infer first", "\0\0", None])
def test_a_broken_cut_or_missing_file_is_reported_once_and_changes_nothing(file, text):
    before = (keys := KeysFile(file, {"INFERFLEET_INFER_KEYS": "other"})).grants
    file.unlink() if text is None else file.write_text(text)
    assert not keys.refresh(0)
    with pytest.raises(KeysError):
        keys.refresh(10)
    assert not keys.refresh(20) and keys.grants == before
    file.write_text("infer mended\n")
    assert not keys.refresh(30) and keys.refresh(31) and set(keys.grants) == {"mended", "other"}


def test_a_link_that_is_swapped_as_kubernetes_does_is_a_change(tmp_path):
    for name in "one", "two":
        (tmp_path / name).mkdir()
        (tmp_path / name / "keys").write_text(f"infer {name}\n")
        os.utime(tmp_path / name / "keys", (0, 0))
        (tmp_path / f"..{name}").symlink_to(name)
    (tmp_path / "keys").symlink_to("..one/keys")
    keys = KeysFile(tmp_path / "keys", {})
    (tmp_path / "..two").replace(tmp_path / "..one")
    assert not keys.refresh(0) and keys.refresh(1) and list(keys.grants) == ["two"]


@pytest.fixture
def new_key(monkeypatch, capsys):
    def new_key(*arguments):
        monkeypatch.setattr(sys, "argv", ["inferfleet", "keys", "new", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or capsys.readouterr().out.strip()

    return new_key


def test_keys_new_prints_a_key_or_adds_it_to_a_private_file(new_key, tmp_path):
    assert len({new_key(), new_key()}) == 2 and len(new_key()) == 64
    assert next(iter(parse_keys(new_key("rate=2"), {}).values())).rate == 2
    first = new_key("tenant=t", "--file", file := tmp_path / "keys", "weight=2", "--manage")
    assert file.stat().st_mode & 0o777 == 0o600
    assert "two weights" in new_key("--file", file, "tenant=t", "weight=3") and "'rate' must" in new_key("rate=x")
    assert KeysFile(file, {}).grants == {first: Grant(Right.MANAGE, "t", key_id(first), 2)}
    assert "cannot write" in new_key("--file", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_keys_new_adds_to_a_file_as_windows_has_saved_it(new_key, file, encoding):
    file.write_bytes("# ours\r\ninfer old".encode(encoding))
    key = new_key("--file", file)
    assert file.read_bytes().decode(encoding) == f"# ours\r\ninfer old\r\ninfer {key}\r\n"
