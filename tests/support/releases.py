"""A model that says which release of its code answered, and ways to change it under a running fleet."""

import asyncio
import contextlib
import itertools
import os
from urllib.parse import quote

from support.callers import body_of, floats_in
from support.models import X_TO_Y
from support.waiting import until

CONFIG = X_TO_Y + 'backend: "python" max_batch_size: 8 dynamic_batching {}\n'
_SOURCE = """
import json, os, pathlib, time
import numpy as np
import triton_python_backend_utils as pb_utils

GATES = pathlib.Path({gates!r})

class TritonPythonModel:
    def initialize(self, args):
        self.seen = {{}}
        {on_load}

    def wait(self, gate):
        (GATES / f"at-{{gate}}").touch()
        while not (GATES / gate).exists():
            time.sleep(0.005)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        if gate := json.loads(request.parameters() or "{{}}").get("gate"):
            self.wait(gate)
        key = request.correlation_id()
        is_start = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        self.seen[key] = 1 if is_start or not key else self.seen[key] + 1
        outputs = [pb_utils.Tensor("y", np.array([[{release}, self.seen[key], os.getpid()]], np.float32))]
        if state := pb_utils.get_input_tensor_by_name(request, "before"):
            outputs.append(pb_utils.Tensor("after", state.as_numpy()))
        return pb_utils.InferenceResponse(outputs)
"""


class Releases:
    """Answers with its release, the number of the step in its sequence, and its pid. It never writes in its folder."""

    def __init__(self, cluster, name, config=CONFIG, repository=None):
        self.cluster, self.name, self.folder = cluster, name, (repository or cluster.repository) / name
        self._gates = cluster.folder / f"gates-{name}"
        self._gates.mkdir(exist_ok=True)
        self.configure(config)

    def source(self, release, on_load="pass"):
        return _SOURCE.format(gates=str(self._gates), release=release, on_load=on_load)

    def write(self, path, text):
        """In one step, so that no look finds half of it."""
        target, draft = self.folder / path, self._gates / "draft"
        if target.parent.exists():
            draft.write_text(text)
            os.replace(draft, target)
        else:
            draft.mkdir()
            (draft / target.name).write_text(text)
            target.parent.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(target.parent)
        return self

    def configure(self, config):
        return self.write("config.pbtxt", config)

    def publish(self, version, release, on_load="pass"):
        return self.write(f"{version}/model.py", self.source(release, on_load))

    def open(self, gate):
        (self._gates / gate).touch()

    def is_at(self, gate):
        return (self._gates / f"at-{gate}").exists()

    def ask(self, version=None, **parameters):
        path = f"/v2/models/{quote(self.name)}{f'/versions/{version}' if version else ''}/infer"
        return self.cluster.request("POST", path, body_of(**parameters))

    def answer(self, version=None, **parameters):
        return tuple(map(int, floats_in(self.ask(version, **parameters).json)))

    @property
    def release(self):
        """None while it does not serve."""
        return self.answer()[0] if self.cluster.is_ready(self.name) else None

    @property
    def entries(self):
        index = self.cluster.index()
        mine = [entry for entry in index if entry["name"] == self.name] if isinstance(index, list) else []
        return {entry.get("version"): (entry.get("state"), entry.get("reason", "")) for entry in mine}

    def control(self, verb, **parameters):
        return self.cluster.request(
            "POST", f"/v2/repository/models/{quote(self.name)}/{verb}", {"parameters": parameters}, patience=90
        )

    def load(self, **parameters):
        response = self.control("load", **parameters)
        assert response.status == 200, response.content
        return self

    def unload(self, **parameters):
        response = self.control("unload", **parameters)
        assert response.status == 200, response.content


class Traffic:
    def __init__(self):
        self.releases = {"http": [], "nats": []}
        self.failures = []

    async def reaches(self, release):
        """Both ways in, and for good."""
        await until(lambda: self.failures or all(seen[-20:] == [release] * 20 for seen in self.releases.values()), 90)
        assert not self.failures


@contextlib.asynccontextmanager
async def traffic(model):
    """Requests without a pause, over HTTP and from a plain producer. None may fail."""
    seen, is_over = Traffic(), False

    async def keep_asking(way, ask):
        for _ in itertools.takewhile(lambda _: not is_over, itertools.count()):
            answer = await ask()
            if "error" in answer:
                seen.failures.append((way, answer))
                return
            seen.releases[way].append(int(floats_in(answer)[0]))
            await asyncio.sleep(0.003)

    async with model.cluster.producer() as producer:
        ways = {
            "http": lambda: asyncio.to_thread(lambda: model.ask().json),
            "nats": lambda: producer.ask(model.name, body_of()),
        }
        callers = [asyncio.ensure_future(keep_asking(*way)) for way in [*ways.items()] * 2]
        try:
            yield seen
        finally:
            is_over = True
            await asyncio.gather(*callers)
    assert not seen.failures
