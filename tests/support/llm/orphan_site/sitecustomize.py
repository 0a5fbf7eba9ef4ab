"""On a fleet's PYTHONPATH, it slows the real engine, records its steps, and can break cancellation.

Files in the folder $ORPHAN_NOTES, named <model>.<word>, steer it. Requests are known by their `cache_salt`.
"""

import importlib.machinery
import json
import os
import sys
import time
from pathlib import Path

NOTES = Path(os.environ["ORPHAN_NOTES"])
DECODE_SECONDS, PREFILL_SECONDS = 0.1, 0.25


def state_of(sequence, is_running):
    if len(sequence.tokens) == sequence.prompt_length:
        return "prefill" if sequence.computed else "starting"
    return "decoding" if is_running else "preempted"


def note(model, word, value):
    with (NOTES / f"{model}.{word}").open("a") as file:
        file.write(json.dumps(value) + "\n")


def around(owner, name):
    def install(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(real, *arguments))

    return install


def is_broken():
    return (NOTES / "broken").exists()


def patch_engine(module):
    @around(module.Engine, "step")
    def step(real, engine):
        model, scheduler = engine._name, engine.scheduler
        names = {one: run.generation.sampling.cache_salt for run, one in engine.sequences.items()}
        states = {name: state_of(one, one in scheduler.running) for one, name in names.items()}
        owned = {block for one in scheduler.running for block in one.tables[0] if block >= 0}
        held = round(scheduler.kv_use * scheduler.cache.groups[0].pool.size)
        note(model, "steps", {"at": time.time(), "states": states, "held": held, "owned": len(owned)})
        while (NOTES / f"{model}.shut").exists():
            time.sleep(0.02)
        # Steps are fast while a request that has such a file is running.
        if states and not any((NOTES / f"{names[one]}.hurry").exists() for one in scheduler.running):
            time.sleep(PREFILL_SECONDS if "prefill" in states.values() else DECODE_SECONDS)
        real(engine)

    @around(module.LlmBackend, "start")
    def start(real, backend, run):
        real(backend, run)
        note(backend._name, "started", run.generation.sampling.cache_salt)


def patch_policy(module):
    from inferfleet.scheduler.policy.orphans import Detector

    # Otherwise the detector could cover up for the ordinary ways.
    around(Detector, "is_suspicious")(lambda real, *arguments: real(*arguments) and is_broken())
    for name in ("_hear_cancel", "_hear_drop"):
        around(module.QueueSource, name)(lambda real, *arguments: is_broken() or real(*arguments))

    @around(module.Generations, "_abort")
    def abort(real, self, records, *rest):
        # It forgets requests that have ended, without aborting them.
        for record in records if is_broken() else ():
            self._started.pop(record, None)
        real(self, records, *rest)


class Patcher:
    patches = (
        ("inferfleet.workers.backends.llm.backend", patch_engine),
        ("inferfleet.workers.generation.policy", patch_policy),
    )

    def find_spec(self, name, path, target=None):
        if not (patch := dict(self.patches).get(name)):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), patch(module))
        return spec


sys.meta_path.insert(0, Patcher())
