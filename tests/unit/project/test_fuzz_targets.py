"""The fuzzer's targets without the fuzzer: on what it has found, and on seeded changes to good inputs."""

import random

import pytest
from fuzz.mutations import damaged, mutated, with_another_token
from fuzz.run import FINDINGS
from fuzz.targets import TARGETS

from inferfleet.schemas.config.pbtxt import _TOKEN, parse_config
from inferfleet.schemas.errors import LoadError

SLOW = {"pbtxt", "hub_files", "job_submission", "csv_rows", "json_rows", "parquet_rows", "checkpoint", "recording"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_a_changed_input_is_read_or_refused(name):
    target, dice = TARGETS[name], random.Random(name)
    if target.needs:
        pytest.importorskip(target.needs)
    for file in FINDINGS.glob(f"{name}/*"):
        target(file.read_bytes())
    for _ in range(150 if name in SLOW else 600):
        data = dice.choice(target.seeds)
        for _ in range(dice.randrange(3)):
            is_damaged = dice.random() < 0.3
            data = damaged(data, dice) if is_damaged else mutated(data, dice) or with_another_token(data, dice)
        try:
            target(data)
        except Exception as error:
            error.add_note(f"the input was {data!r}")
            raise


def test_a_string_of_escaped_quotes_that_never_ends_is_read_once():
    text = 'name: "' + r"\"" * 1000
    assert len(_TOKEN.findall(text)) == 3
    with pytest.raises(LoadError, match=":1: name: "):
        parse_config(text.encode(), "config.pbtxt")


def test_a_configuration_that_only_opens_messages_is_refused_early():
    with pytest.raises(LoadError, match=":1: messages are nested more than 32 deep"):
        parse_config(b"a{" * 10_000, "config.pbtxt")
