"""TensorFlow on a real GPU."""

import numpy as np
import pytest

from support.backends.loading import Loaded
from support.backends.tensorflow_models import export_small, framework

pytestmark = pytest.mark.gpu


def test_a_saved_model_runs_on_its_gpu(tmp_path, monkeypatch):
    # Exporting would otherwise take all the memory that the other tests need.
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if not framework().test.is_built_with_cuda():
        pytest.skip("this build of TensorFlow has no CUDA")
    reference = export_small(tmp_path, "m")
    model = Loaded(tmp_path / "m", kind="GPU", may_use_cpu=False)
    devices = model.model.backend._session.list_devices()
    assert [device.device_type for device in devices].count("GPU") == 1
    x = np.random.default_rng(0).normal(size=(4, 4)).astype("f4")
    np.testing.assert_allclose(model.infer({"x": x})["y"], reference(x), atol=1e-2)
