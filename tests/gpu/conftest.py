import pytest

from inferfleet.workers.gpus import find_gpus


@pytest.fixture(scope="session", autouse=True)
def gpus():
    return find_gpus() or pytest.skip("there is no NVIDIA GPU")
