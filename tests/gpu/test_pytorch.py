"""Every test of the PyTorch backend again, on a GPU, and what only a GPU shows."""

import shutil

import numpy as np
import pytest
from backends.test_pytorch import *  # noqa: F403

from inferfleet.schemas.errors import Code
from support.backends.loading import Loaded, load_error
from support.models import write_model

pytestmark = pytest.mark.gpu


@pytest.fixture
def kind():
    return "GPU"


def test_the_model_runs_on_the_gpu_and_kind_model_leaves_it_where_it_was_saved(script):
    folder = script("def forward(self, a):\n    return a * 0 + int(a.is_cuda)", ["a"], ["y"])
    answers = [Loaded(folder, kind).infer({"a": np.float32([[5]])})["y"].item() for kind in ("GPU", "CPU", "MODEL")]
    assert answers == [1, 0, 0]


def test_a_batch_that_really_runs_out_of_memory_is_halved_down_to_rows(torch, script):
    """Each row takes 30% of the free memory, so three fit and four do not."""
    torch.cuda.empty_cache()
    row_bytes = int(torch.cuda.mem_get_info()[0] * 0.3)
    source = f"""
        def forward(self, a):
            scratch = torch.empty([int(a[:, 0].sum()), {row_bytes}], dtype=torch.uint8, device=a.device)
            return a + scratch[:1, :1].zero_()
    """
    model = Loaded(script(source, ["a"], ["y"], "max_batch_size: 8"), "GPU")
    requests = [np.float32([[1, row] for row in range(rows)]) for rows in (1, 6)] + [np.float32([[4, 0]])]
    small, large, too_large = model.batch(*({"a": a} for a in requests))
    assert (small["y"].tolist(), large["y"].tolist()) == (requests[0].tolist(), requests[1].tolist())
    assert too_large.code is Code.RESOURCE_EXHAUSTED and "ran out of memory" in too_large.message
    torch.cuda.empty_cache()


@pytest.mark.skipif(not (shutil.which("g++") and shutil.which("nvcc")), reason="it needs g++ and the CUDA toolkit")
@pytest.mark.timeout(600)
def test_a_package_from_aotinductor(torch, models, tmp_path):
    net, x = models.perceptron().eval().cuda(), torch.randn(3, 4, device="cuda")
    program = torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim("rows", max=8)},))
    config = 'platform: "torch_aoti" max_batch_size: 8'
    config += models.tensors("input", "ARGS[0]", dims=4) + models.tensors("output", "RESULT", dims=4)
    folder = write_model(tmp_path, "m", config, {})
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "1/model.pt2"))
    answer = Loaded(folder, "GPU").infer({"ARGS[0]": x.cpu().numpy()})
    np.testing.assert_allclose(answer["RESULT"], net(x).detach().cpu(), atol=1e-4)
    assert "was compiled for cuda, and instance_group puts it on cpu" in load_error(folder)
