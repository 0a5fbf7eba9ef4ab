"""Processes that send images one by one, over NATS or HTTP, until a shared count has run out."""

import asyncio
import contextlib
import multiprocessing
import time

import numpy as np
import tritonclient.http.aio as http
import uvloop

from inferfleet.client import AsyncClient


@contextlib.asynccontextmanager
async def _over_nats(server, model):
    async with AsyncClient(server["NATS"]) as client:

        async def infer(image):
            return (await client.infer(model, {"x": image}))["y"]

        yield infer


@contextlib.asynccontextmanager
async def _over_http(server, model):
    async with http.InferenceServerClient(server["HTTP"], conn_limit=1000) as client:

        async def infer(image):
            tensor = http.InferInput("x", image.shape, "FP32").set_data_from_numpy(image)
            return (await client.infer(model, [tensor])).as_numpy("y")

        yield infer


async def _call(pipe, left, server, model, images, expected, in_flight):
    async def one_caller(infer):
        while True:
            with left.get_lock():
                left.value -= 1
                number = left.value
            if number < 0:
                return
            row = number % len(images)
            scores = await infer(images[row : row + 1])
            # A GPU rounds to TF32. The images are unlike enough that a neighbour's answer would not pass.
            assert np.linalg.norm(scores - expected[row]) < 0.01 * np.linalg.norm(expected[row]), "a wrong answer"

    async with _over_nats(server, model) as nats, _over_http(server, model) as by_http:
        pipe.send(None)
        while protocol := await asyncio.to_thread(pipe.recv):
            await asyncio.gather(*(one_caller(nats if protocol == "NATS" else by_http) for _ in range(in_flight)))
            pipe.send(None)


def _main(*arguments):
    uvloop.run(_call(*arguments))


@contextlib.contextmanager
def callers(server, model, images, expected, processes, in_flight):
    """Gives a function that sends so many images by a protocol, and returns the seconds until the last answer."""
    spawn = multiprocessing.get_context("spawn")
    left, pipes, children = spawn.Value("q"), [], []

    def send(protocol, count):
        left.value, started = count, time.perf_counter()
        for pipe in pipes:
            pipe.send(protocol)
        for pipe in pipes:
            pipe.recv()
        return time.perf_counter() - started

    try:
        for _ in range(processes):
            ours, theirs = spawn.Pipe()
            arguments = (theirs, left, server, model, images, expected, in_flight // processes)
            children.append(spawn.Process(target=_main, args=arguments, daemon=True))
            children[-1].start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        yield send
    finally:
        for child in children:
            child.kill()
