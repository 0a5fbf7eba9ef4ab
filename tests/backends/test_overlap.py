"""How an instance feeds a GPU, with a backend that pretends to have one. gpu/test_feeding.py has a real one."""

import asyncio
import json

import numpy as np
import pytest

from inferfleet.client import InferenceError
from support.backends import plugin_backends
from support.backends.plugin_backends import PretendGpu
from support.models import X_TO_Y, write_model
from support.waiting import until

CONFIG = X_TO_Y + 'backend: "pretend_gpu" dynamic_batching {}\n'
HANG_LIMIT = 'parameters { key: "inferfleet_hang_microseconds" value { string_value: "500000" } }'


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    for name, rest in {"pairs": "2", "eights": "8", "hangs": f"2 {HANG_LIMIT}"}.items():
        write_model(shared_cluster.repository, name, f"{CONFIG} max_batch_size: {rest}", {})
    shared_cluster.process = shared_cluster.up(environment=plugin_backends.install(shared_cluster.folder / "site"))
    return shared_cluster


class Driver:
    def __init__(self, fleet, client, model):
        self.fleet, self.client, self.model, self.folder = fleet, client, model, fleet.repository / model

    def send(self, *rows):
        async def infer():
            return (await self.client.infer(self.model, {"x": np.float32(rows)[:, None]}))["y"].ravel().tolist()

        return asyncio.ensure_future(infer())

    @property
    def batches(self):
        return [json.loads(line) for line in (self.folder / "batches").read_text().split("\n")[:-1]]

    async def launched(self, batch):
        await until(lambda: batch in self.batches)

    async def held(self, count):
        await until(lambda: self.fleet.depth(self.model) == count)

    def open(self, row):
        (self.folder / str(row)).touch()


@pytest.fixture
async def gpu(fleet, request):
    async with fleet.client() as client:
        driver = Driver(fleet, client, getattr(request, "param", "pairs"))
        # Until it knows how long a batch takes, an instance starts none early.
        await driver.send(0)
        (driver.folder / "batches").write_text("")
        yield driver


async def test_a_full_batch_is_launched_beside_the_last_but_a_partial_or_third_one_is_not(gpu):
    first = gpu.send(100)
    await gpu.launched([100])
    calls = [gpu.send(101)]
    await gpu.held(1)
    assert gpu.batches == [[100]]
    calls += [gpu.send(row) for row in (2, 3, 4)]
    await gpu.launched([101, 2])
    await gpu.held(2)
    assert gpu.batches == [[100], [101, 2]]
    gpu.open(100)
    assert await first == [100]
    await gpu.launched([3, 4])
    gpu.open(101)
    assert await asyncio.gather(*calls) == [[101], [2], [3], [4]]


async def test_a_request_that_is_cancelled_behind_two_batches_never_runs(gpu):
    first = gpu.send(110, 1)
    await gpu.launched([110, 1])
    second = gpu.send(2, 3)
    await gpu.launched([2, 3])
    left = gpu.send(4, 5)
    await gpu.held(1)
    left.cancel()
    await gpu.held(0)
    gpu.open(110)
    assert (await first, await second, await gpu.send(6)) == ([110, 1], [2, 3], [6])
    assert gpu.batches == [[110, 1], [2, 3], [6]]


async def test_a_request_that_fits_only_alone_waits_for_the_other_batch(gpu):
    first = gpu.send(115, 1)
    await gpu.launched([115, 1])
    large = gpu.send(PretendGpu.FITS_ALONE, 2)
    await gpu.launched([PretendGpu.FITS_ALONE])
    gpu.open(115)
    assert (await first, await large) == ([115, 1], [PretendGpu.FITS_ALONE, 2])


async def test_a_sticky_error_restarts_the_instance_and_fails_only_its_cause(gpu):
    first = gpu.send(120, 1)
    await gpu.launched([120, 1])
    killer, neighbour = gpu.send(PretendGpu.KILLS), gpu.send(2)
    await until(lambda: gpu.fleet.metric("inferfleet_instance_restarts_total", "pairs"))
    gpu.open(120)
    with pytest.raises(InferenceError, match="died 3 times while running this request, last with a CUDA error"):
        await killer
    assert (await first, await neighbour, await gpu.send(3)) == ([120, 1], [2], [3])
    assert gpu.fleet.metric("inferfleet_instance_restarts_total", "pairs") == 3
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in gpu.fleet.process.log


@pytest.mark.parametrize("gpu", ["hangs"], indirect=True)
async def test_a_hang_on_the_device_is_noticed(gpu):
    call = gpu.send(130)
    await until(lambda: "a hang of over 0.5 s" in gpu.fleet.process.log)
    gpu.open(130)
    assert await call == [130]


@pytest.mark.parametrize("gpu", ["eights"], indirect=True)
async def test_out_of_memory_halves_a_request_or_a_batch_and_keeps_later_batches_small(gpu):
    async def behind_a_gate(gate):
        first = gpu.send(gate)
        await gpu.launched([gate])
        calls = [gpu.send(row) for row in range(7)]
        await gpu.held(7)
        gpu.open(gate)
        assert await asyncio.gather(first, *calls) == [[gate], *([row] for row in range(7))]
        return [len(batch) for batch in gpu.batches[gpu.batches.index([gate]) + 1 :]]

    assert await gpu.send(*range(8)) == list(range(8))
    assert gpu.batches == [list(range(8)), [0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(InferenceError, match=r"RESOURCE_EXHAUSTED: model 'eights' ran out of memory: CUDA out of"):
        await gpu.send(1, PretendGpu.TOO_LARGE)
    assert await behind_a_gate(140) == [7, 3, 4]
    calls = [gpu.send(row) for row in range(16)]
    assert await asyncio.gather(*calls) == [[row] for row in range(16)]
    assert gpu.fleet.metric("inferfleet_out_of_memory_total", "eights") == 3
