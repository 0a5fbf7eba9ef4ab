"""Buffers and streams, without a GPU."""

import ctypes
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.workers.cuda.faults import exit_if_gpu_is_lost, is_out_of_memory
from inferfleet.workers.cuda.feeder import Feeder, Flight
from inferfleet.workers.cuda.pool import Pool, block_size
from inferfleet.workers.model.outcomes import Execution
from inferfleet.workers.model.overlap import after
from support.gpu.lazy_gpu import LazyGpu


@given(st.integers(0, 1 << 40))
def test_a_block_holds_its_size_and_wastes_at_most_a_quarter(size):
    assert size <= block_size(size) <= max(4096, size * 1.25)


class Memory(dict):
    def __init__(self, limit=1 << 60):
        self.limit, self.addresses = limit, itertools.count(1)

    def allocate(self, size):
        if sum(self.values()) + size > self.limit:
            raise MemoryError
        self[address := next(self.addresses)] = size
        return address


@given(st.lists(st.tuples(st.integers(0, 1 << 22), st.integers(0, 3))))
def test_a_block_has_one_holder_at_a_time_and_none_is_lost(steps):
    memory, held = Memory(), {}
    pool = Pool(memory.allocate, memory.pop)
    for size, place in steps:
        held[place] = block = pool.take(size)
        assert memory[block.address] == block.size >= size
        assert len({block.address for block in held.values()}) == len(held)
    held = block = None
    pool.trim()
    assert memory == {}


def test_shapes_that_keep_growing_leave_few_blocks_behind():
    memory = Memory()
    pool = Pool(memory.allocate, memory.pop)
    for size in range(1, 10_000_000, 9973):
        pool.take(size)
    assert sum(memory.values()) < 11_000_000


def test_spare_blocks_are_freed_before_the_pool_gives_up():
    memory = Memory(limit=100_000)
    pool = Pool(memory.allocate, memory.pop)
    pool.take(30_000)
    kept = pool.take(90_000)
    with pytest.raises(MemoryError):
        pool.take(30_000)
    assert list(memory) == [kept.address]


def launch_copy(feeder, values):
    (x := feeder.pinned_array((len(values),), np.dtype("i4")))[:] = values
    flight = Flight(feeder, {"x": x}, ["y"])
    flight.send()
    with flight.computing():
        y = feeder.device_array(x.shape, x.dtype)
        addresses = (y.address, flight.on_device["x"].address, y.nbytes)
        feeder.gpu.compute.queued.append(lambda: ctypes.memmove(*addresses))
        flight.fetch({"y": y})
    return flight


def test_batches_in_flight_and_answers_in_use_keep_their_buffers_and_the_rest_are_reused():
    feeder = Feeder(gpu := LazyGpu())
    flight = launch_copy(feeder, [7, 7, 7])
    flight, kept = launch_copy(feeder, [0]), flight.land()["y"][1:].view(np.uint8).data
    for number in range(1, 50):
        flight, earlier = launch_copy(feeder, [number] * (number % 5)), flight
        assert earlier.land()["y"].tolist() == [number - 1] * ((number - 1) % 5 or number == 1)
    assert np.frombuffer(kept, "i4").tolist() == [7, 7]
    assert gpu.allocations <= 10


def test_a_launch_that_fails_leaves_nothing_queued_on_its_buffers():
    feeder = Feeder(gpu := LazyGpu())
    flight = Flight(feeder, {"x": feeder.pinned_array((2,), np.dtype("f4"))}, [])
    flight.send()
    with pytest.raises(MemoryError), flight.computing():
        raise MemoryError
    assert not (gpu.uploads.queued or gpu.compute.queued)


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (MemoryError(), True),
        (type("ResourceExhaustedError", (Exception,), {})("OOM when allocating tensor"), True),
        (RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB"), True),
        (RuntimeError("Failed to allocate memory for requested buffer of size 9"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("CUDA failure 2: out of memory ; GPU=0"), True),
        (RuntimeError("the database said: out of memory"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_each_frameworks_way_of_running_out_of_memory_is_known(error, verdict):
    assert is_out_of_memory(error) == verdict


@pytest.mark.parametrize(("free_at", "times"), [(0, (1, 3, 9)), (2, (2, 3, 9)), (5, (5, 5, 9)), (20, (9, 9, 9))])
def test_a_batch_costs_only_the_time_after_the_gpu_came_free(free_at, times):
    execution = after(free_at, Execution([], started=1, gathered=3, ran=9, scattered=10))
    assert (execution[1:4], execution.staging_seconds) == (times, 2)


def test_a_models_own_buffer_is_fetched_before_the_next_batch_writes_to_it():
    feeder = Feeder(gpu := LazyGpu())
    own, flights = feeder.device_array((1,), np.dtype("u1")), [Flight(feeder, {}, ["y"]) for _ in range(2)]
    for value, flight in enumerate(flights, 1):
        with flight.computing():
            gpu.compute.queued.append(lambda value=value: ctypes.memset(own.address, value, 1))
            flight.fetch({"y": own})
    gpu.compute.wait()
    assert [flight.land()["y"].item() for flight in flights] == [1, 2]


def test_looking_for_a_lost_gpu_leaves_no_garbage_though_every_failure_does_it():
    exit_if_gpu_is_lost()
    classes = len(ctypes.CDLL(None)._FuncPtr.__base__.__subclasses__())
    for _ in range(10):
        exit_if_gpu_is_lost()
    assert len(ctypes.CDLL(None)._FuncPtr.__base__.__subclasses__()) <= classes + 1
