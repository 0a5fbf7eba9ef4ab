"""The same sequence traffic, to real Triton and to inferfleet. WITH_TRITON=1 allows the 330 MB install.

Implicit state is not compared: that Triton has only the Python backend, which does not keep it.
"""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import servers

from support.callers import Endpoints
from support.ports import free_port
from support.sequences import PATIENT, Tally, controls, output, step
from support.triton import SKIP_WITHOUT_TRITON

pytestmark = SKIP_WITHOUT_TRITON
FORGETFUL = (
    "max_sequence_idle_microseconds: 500000 oldest { max_candidate_sequences: 3 max_queue_delay_microseconds: 10000 }"
)
MODELS = {
    "oldest": f"{PATIENT} oldest {{ max_candidate_sequences: 8 }} {controls()}",
    "direct": f"{PATIENT} direct {{}} {controls('fp32_false_true: [ 0, 1 ]', 'bool_false_true: [ false, true ]')}",
    "forgetful": f"{FORGETFUL} {controls()}",
}


@pytest.fixture(scope="module")
def sides(shared_cluster):
    for name, batching in MODELS.items():
        Tally(shared_cluster.repository, name, batching, 'backend: "python" instance_group { kind: KIND_CPU }')
    copy = shutil.copytree(shared_cluster.repository, shared_cluster.folder / "copy")
    shared_cluster.up()
    with servers.triton(copy, free_port=free_port) as triton:
        yield (shared_cluster, shared_cluster.repository), (Endpoints(urlsplit(triton.url).port, 0, 0), copy)


def outcome(server, model, body):
    response = server.infer(model, body)
    return (
        output(response.json) if response.status == 200 else (response.status, "START flag" in response.json["error"])
    )


@pytest.mark.parametrize("model", ["oldest", "direct"])
def test_random_steps_get_the_same_answers_and_the_model_sees_the_same_batches(sides, model):
    dice = random.Random(model)
    traffic = [step(dice.randint(1, 5), n, dice.random() < 0.25, dice.random() < 0.15) for n in range(300)]
    ours, theirs = ([outcome(server, model, body) for body in traffic] for server, _ in sides)
    assert ours == theirs and (400, True) in ours
    seen = [
        [json.loads(line) for line in (repository / model / "batches").read_text().splitlines()]
        for _, repository in sides
    ]
    # Where a sequence sits, and what fills an empty slot, is each server's own choice.
    ours, theirs = ([[row for row in batch if row["READY"]] for batch in batches] for batches in seen)
    assert ours == theirs


def test_ten_times_more_sequences_than_slots_and_none_ended_get_the_same_answers(sides):
    # One step each: Triton counts a wait for a slot as idle time, and may reap a sequence before its second step.
    def run(server):
        with ThreadPoolExecutor(30) as threads:
            return list(threads.map(lambda i: outcome(server, "forgetful", step(i, i, start=True)), range(1, 31)))

    assert run(sides[0][0]) == run(sides[1][0]) == list(range(1, 31))
