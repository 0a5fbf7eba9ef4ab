"""Instances of one model map one copy of its weights."""

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

from inferfleet.workers.backends.onnx.operators import operators_in
from support.backends.loading import Loaded
from support.callers import body_of, floats_in
from support.models import write_model
from support.processes import is_alive
from support.waiting import wait_until

WIDTH = 2048
WEIGHTS_BYTES = 4 * WIDTH * WIDTH
X = {"x": np.float32([[1]])}


def write_wide(repository, weight, config=None, **saving):
    """Its answer is x times the weight."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 1] x) => (float[N, 1] y) <int64[2] repeats = {{1, {WIDTH}}}> {{
            wide = Tile(x, repeats) product = MatMul(wide, w) y = ReduceMax<axes = [1]>(product) }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.full((WIDTH, WIDTH), weight / WIDTH, np.float32), "w"))
    folder = write_model(repository, "wide", config, {"model.onnx": b""})
    (folder / "1/data").write_bytes(b"")
    onnx.save(model, folder / "1/model.onnx", **saving)
    return folder


@pytest.fixture
def copies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/inferfleet/weights-1"


def test_three_instances_hold_the_weights_once_and_leave_no_copy_behind(cluster, copies):
    write_wide(cluster.repository, 3, "instance_group { count: 3 kind: KIND_CPU }")
    cluster.nats(), cluster.scheduler(), cluster.gateway()
    worker = cluster.worker()
    cluster.wait_for("wide", instances=3)
    assert floats_in(cluster.infer("wide", body_of(2)).json) == [6]
    maps = [entry for instance in worker.instances() for entry in instance.memory_maps()]
    shared = [entry for entry in maps if entry.path.startswith(str(copies))]
    assert len(shared) == 3 and len({entry.path for entry in shared}) == 1
    assert 0.9 < sum(entry.pss for entry in shared) / WEIGHTS_BYTES < 1.1
    assert sum(entry.private_dirty for entry in maps if entry not in shared) < 3 * WEIGHTS_BYTES
    assert worker.stop() == 0 and not list(copies.iterdir())

    worker.start()
    wait_until(lambda: list(copies.glob("*/whole")))
    instances = worker.instances()
    worker.kill()
    wait_until(lambda: not any(map(is_alive, instances)))
    cluster.worker("--models", "another")
    wait_until(lambda: not list(copies.iterdir()))


@pytest.mark.parametrize("saving", [{}, {"save_as_external_data": True, "location": "data"}])
def test_overwriting_the_files_changes_only_instances_that_load_afterwards(tmp_path, copies, saving):
    first = Loaded(write_wide(tmp_path, 3, **saving), has_peers=True)
    assert any(entry.path.startswith(str(copies)) for entry in psutil.Process().memory_maps())
    second = Loaded(write_wide(tmp_path, 5, **saving), has_peers=True)
    assert [model.infer(X)["y"].item() for model in (first, second)] == [3, 5]


def test_without_a_cache_an_instance_keeps_its_own_weights(tmp_path, copies):
    (tmp_path / "cache").touch()
    assert Loaded(write_wide(tmp_path, 3), has_peers=True).infer(X)["y"].item() == 3


def test_operators_are_sought_on_both_sides_of_the_weights_and_not_in_them(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N] x) => (float[N] y) { y = Unique(x) }
        <domain: "own", opset_import: ["" : 17]> f (x) => (y) { y = NonZero(x) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.frombuffer(b"\x22\x08Compress", np.uint8), "w"))
    onnx.save(model, path := tmp_path / "model.onnx")
    assert operators_in(path, ["Unique", "NonZero", "Compress"]) == {"Unique", "NonZero"}
    path.write_bytes(path.read_bytes()[:-1])
    assert "Unique" in operators_in(path, ["Unique"])
