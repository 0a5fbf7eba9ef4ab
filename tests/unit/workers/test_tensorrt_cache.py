import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferfleet.schemas.errors import LoadError
from inferfleet.workers.backends.tensorrt.cache import cache_key, cached


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_key_follows_content_and_not_place(tmp_path):
    for name in "ab":
        (tmp_path / name / "weights").mkdir(parents=True)
        (tmp_path / name / "model.onnx").write_text("graph")
        (tmp_path / name / "weights/0").write_text("1")
    key = cache_key(tmp_path / "a/model.onnx", "H100")
    assert key == cache_key(tmp_path / "b/model.onnx", "H100") != cache_key(tmp_path / "b/model.onnx", "A100")
    (tmp_path / "b/weights/0").write_text("2")
    assert key != cache_key(tmp_path / "b/model.onnx", "H100")


def test_instances_that_start_together_build_once():
    builds, together = [], threading.Barrier(4)

    def build():
        builds.append(1)
        # Long enough for the others to get here, if nothing held them.
        threading.Event().wait(0.05)
        return b"plan"

    def start(_):
        together.wait()
        return cached("k", build, bytes)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == [b"plan"] * 4
    assert builds == [1]


def test_a_damaged_entry_is_replaced(cache):
    cached("k", lambda: b"first", bytes)
    (entry,) = cache.glob("*/*/k.engine")
    entry.write_bytes(entry.read_bytes()[:-1] + b"!")
    assert cached("k", lambda: b"second", bytes) == cached("k", pytest.fail, bytes) == b"second"


def test_an_entry_that_does_not_load_is_replaced_unless_memory_was_short():
    def refusing(error):
        def load(plan):
            if plan == b"first":
                raise error
            return plan

        return load

    cached("k", lambda: b"first", bytes)
    with pytest.raises(MemoryError):
        cached("k", pytest.fail, refusing(MemoryError()))
    assert cached("k", lambda: b"second", refusing(LoadError("no"))) == b"second"


def test_a_cache_that_cannot_be_written_does_not_stop_serving(cache):
    cache.write_text("not a folder")
    assert cached("k", lambda: b"plan", bytes) == b"plan"
