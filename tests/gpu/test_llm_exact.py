"""The small models of the exactness tests again, on a GPU. They need no hub."""

import pytest
from llm.test_llm_exact import *  # noqa: F403
from llm.test_llm_exact import Driver, text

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
