"""Every test of the llm backend again, on a GPU, and what only a GPU shows."""

import warnings

import pytest
from llm.test_llm_engine import *  # noqa: F403
from llm.test_llm_loading import *  # noqa: F403
from llm.test_llm_sampling import *  # noqa: F403

from inferfleet.workers.backends.llm.decoding import Decoding
from inferfleet.workers.backends.llm.sequence import Sequence
from support.llm.harness import Bench

pytestmark = pytest.mark.gpu


@pytest.fixture
def kind():
    return "GPU"


@pytest.mark.parametrize(("slot", "device"), [("GPU", "cuda"), ("MODEL", "cuda"), ("CPU", "cpu")])
def test_the_slot_decides_the_device(folder, intercept, slot, device):
    devices = []

    def around(_, forward):
        devices.append((logits := forward()).device.type)
        return logits

    intercept(around)
    Bench(folder, slot, kv_cache_tokens=64)
    assert devices == [device]


def test_sampling_waits_for_the_gpu_once(torch, sampling, random_logits):
    cases = [
        Decoding(temperature=0, logprobs=3),
        Decoding(top_k=5, seed=1, repetition_penalty=1.2),
        Decoding(top_p=0.9, frequency_penalty=1),
    ]
    logits, draws = random_logits(3, 50000), [sampling.Draw(case, Sequence([1, 2, 3], 1)) for case in cases]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            sampling.sample(logits, draws)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1
