import pytest

from inferfleet.workers.supervisor.gpus import find_gpus


@pytest.fixture(scope="session", autouse=True)
def needs_a_gpu():
    if not find_gpus():
        pytest.skip("there is no NVIDIA GPU")
