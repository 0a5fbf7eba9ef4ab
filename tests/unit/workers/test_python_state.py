"""Which changes in a Python model count as state of its own."""

import importlib
import sys

import pytest

from inferfleet.workers.backends.python.own_state import StateWatch

MODEL = """
import collections, logging, numpy as np
SEEN = set()
class Decoder:
    def __init__(self):
        self.text = []
class Model:
    shared = {}
    def __init__(self):
        self.vocabulary = {str(number): number for number in range(50_000)}
        self.weights, self.missing, self.log = np.ones((500, 500)), float("nan"), logging.getLogger()
        self.total, self.slots, self.rows = np.float32(0), [0] * 8, np.zeros((4, 3))
        self.decoder, self.by_id, self.recent = Decoder(), {}, collections.deque([1], 1)
        self.circle = []
        self.circle.append(self.circle)
"""


@pytest.mark.parametrize(
    ("step", "changed"),
    [
        ("self.vocabulary.get('7'), self.weights @ self.weights, self.log.debug('hello')", ""),
        ("self.by_id[7] = 1; del self.by_id[7]", ""),
        ("self.by_id[7] = 1", "by_id"),
        ("self.total += 1", "total"),
        ("self.slots[3] += 1", "slots"),
        ("self.rows[2] += 1", "rows"),
        ("self.recent.append(2)", "recent"),
        ("self.decoder.text.append('a')", "decoder"),
        ("self.vocabulary['new'] = 1", "vocabulary"),
        ("self.added = object()", "added"),
        ("self.shared[7] = 1", "shared"),
        ("SEEN.add(7)", "SEEN"),
    ],
)
def test_a_change_is_named(tmp_path, monkeypatch, step, changed):
    (tmp_path / "watched_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "watched_model", raising=False)
    module = importlib.import_module("watched_model")
    model = module.Model()
    watch = StateWatch(model, tmp_path)
    exec(step, vars(module), {"self": model})
    assert watch.changed() == changed
