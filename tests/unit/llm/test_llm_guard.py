"""The guard against endless white space and repetition."""

import json
import random
from pathlib import Path

import pytest

from inferfleet.workers.backends.llm.guard import Guard

ROOT = Path(__file__).parents[3]
OPENING = "Here is the answer that you asked for:"


def trips_after(text, piece=1):
    """How many characters had been given when it tripped."""
    guard = Guard()
    return next((at + piece for at in range(0, len(text), piece) if guard.trips(text[at : at + piece])), None)


def noise(length):
    return "".join(random.Random(length).choices("abcdefgh ", k=length))


@pytest.mark.parametrize("letters", [" ", "\n", " \t\r\n\u00a0\u3000"])
def test_white_space_ends_after_512_characters_even_if_it_does_not_repeat(letters):
    blank = "".join(random.Random(0).choices(letters, k=2000))
    assert 512 <= trips_after(OPENING + blank) - len(OPENING) < 512 + 32
    assert trips_after(f"{OPENING}{blank[:511]}.{blank[:511]}") is None


@pytest.mark.parametrize("unit", ["!", "哈哈", "I am sorry. ", noise(255), noise(300), noise(1024)], ids=len)
def test_repetition_ends_after_1024_repeated_characters_and_five_periods(unit):
    needed = max(1024 + len(unit), 5 * len(unit))
    assert needed <= trips_after(OPENING + unit * (7000 // len(unit))) - len(OPENING) < needed + 32


@pytest.mark.parametrize("piece", [3, 7, 100, 5000])
def test_the_verdict_does_not_depend_on_how_the_text_is_cut(piece):
    text = OPENING + "la " * 400 + noise(3000)
    assert 0 <= trips_after(text, piece) - trips_after(text) < piece


HARMLESS = {
    "a table": "| n | square | note |\n|---|---|---|\n" + "".join(f"| {n} | {n * n} | none |\n" for n in range(500)),
    "a form with empty rows": "|      |      |      |\n" * 40,
    "a wide table": "".join(f"+{'-' * 200}+\n|{n:>200}|\n" for n in range(50)),
    "records": json.dumps([{"id": n, "tags": [], "active": True} for n in range(200)], indent=8),
    "a matrix of zeros": json.dumps([[0] * 16] * 16),
    "an identity matrix": json.dumps([[int(row == column) for column in range(64)] for row in range(64)]),
    "a chorus": noise(600) * 4,
    "code": (ROOT / "workers/model/loaded.py").read_text(),
    "a manual": (ROOT / "docs/architecture.md").read_text(),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_tables_and_code_pass(name):
    assert trips_after(HARMLESS[name], 4) is None
