"""The source and the docs use the field's ordinary words, and a class's name says which class is meant."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

from .test_import_order import ORDER, modules_in

ROOT = Path(__file__).parents[3]
ORDINARY = {
    "bell": "wait for a message",
    "casualties": "crash recovery",
    "courier": "dispatcher",
    "crew": "model manager",
    "desk": "version router",
    "door": "admission control",
    "keeper": "instance process",
    "notebook": "slow-request sampler",
    "roster": "desired state",
    "squad": "instance group",
    "strays": "unacknowledged deliveries",
    "witness": "checkpoint",
}
# The subject under which checkpoints are stored.
STORED = 'internal("witness"'


def private_words_in(text):
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text.replace(STORED, ""))}
    return {word: instead for word, instead in ORDINARY.items() if words & {word, f"{word}s", f"{word}es"}}


def test_the_source_and_the_docs_have_no_private_words():
    files = [ROOT / "README.md", *(file for folder in (*ORDER, "docs") for file in (ROOT / folder).rglob("*"))]
    texts = {file: file.read_text() for file in files if file.suffix in (".py", ".lua", ".js", ".html", ".md")}
    found = {str(file.relative_to(ROOT)): private_words_in(f"{file.name} {text}") for file, text in texts.items()}
    assert {file: words for file, words in found.items() if words} == {}


@pytest.mark.parametrize("text", ["self._crews", "class ModelKeeper:", "_DOOR_SECONDS", "Two witnesses."])
def test_a_private_word_is_found_inside_a_name(text):
    assert len(private_words_in(f"A labelled desktop. {text}")) == 1


def test_no_three_public_classes_have_one_name():
    nodes = [node for source in modules_in(*ORDER).values() for node in ast.parse(source).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 2] == []
