"""The small models of the exactness tests again, on a GPU. They need no hub."""

import pytest
from llm.test_llm_exact import *  # noqa: F403
from llm.test_llm_exact import MODELS, Driver, text

pytestmark = pytest.mark.gpu

for name in [name for name in globals() if name.startswith("test_smollm2")]:
    del globals()[name]


@pytest.fixture(scope="module")
def device(torch):
    return torch.device("cuda", 0)


def test_decodes_share_one_attention_call_in_each_layer(torch, tiny):
    def calls(count):
        driver = Driver(tiny("gemma3_text"), blocks=128, budget=256)
        forward, counts = driver.runner.forward, []

        def counted(spans):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                logits = forward(spans)
            assert logits.is_cuda
            counts.append(sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events()))
            return logits

        driver.runner.forward = counted
        driver.check([text(length, length) for length in range(2, 2 + count)], 2)
        return counts[-1]

    assert calls(2) == calls(16) == 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", [family for family in MODELS if family != "gemma2"])
def test_graphs_decode_across_a_blocks_edge_and_stay_close(torch, tiny, load, family, dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the paged kernel needs compute capability 8.0")
    pair = tiny(family)
    driver = Driver(pair, blocks=8, budget=512, block_size=256, loaded=load(pair.source, dtype))
    assert driver.runner.graphs
    for sequence, logits in driver.generate([text(250, 0), text(3, 1), text(40, 2)], 20).items():
        assert float((logits - pair.logits(sequence)).abs().mean()) < 0.1


def test_after_a_capture_fails_the_gpu_still_decodes_and_draws(torch, tiny, load, monkeypatch):
    from inferfleet.workers.backends.llm.model.graphs import FixedStep

    # Waiting for the GPU is not allowed in a capture.
    monkeypatch.setattr(FixedStep, "run", lambda step, run=FixedStep.run: run(step).cpu())
    pair = tiny("llama")
    driver = Driver(pair, blocks=8, block_size=256, loaded=load(pair.source, "float16"))
    assert not driver.runner.graphs
    for sequence, logits in driver.generate([text(5, 0)], 4).items():
        assert float((logits - pair.logits(sequence)).abs().mean()) < 0.1
    assert torch.rand(1, device="cuda").item() < 1
