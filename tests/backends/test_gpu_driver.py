"""What a worker says at its start about a pretend driver that is too old."""

import importlib.metadata
import shutil
import sys

import pytest
from structlog.testing import capture_logs

from inferfleet.workers.supervisor.gpus import find_gpus
from support.gpu.placement import pretend_driver
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return pretend_driver(tmp_path_factory.mktemp("driver"))


def test_a_worker_with_an_old_driver_names_both_versions_and_the_remedy(cluster, driver):
    cluster.nats()
    worker = cluster.worker(environment={**driver, "PRETEND_CUDA": "12040"})
    wait_until(lambda: worker.events("found GPUs"))
    (error,) = [event for event in worker.events() if event["level"] == "error"]
    assert error["reason"] == "the driver supports CUDA 12.4, and the installed packages need CUDA 13"
    assert "driver 580 or later" in error["remedy"]


@pytest.mark.parametrize(
    ("supported", "installed", "visible"),
    [
        ("13000", "13.5.1", "0"),
        ("14010", "13.5.1", "0"),
        ("12040", "12.9.4", "0"),
        ("12040", None, "0"),
        ("12040", "13.5.1", "none"),
    ],
)
def test_a_driver_that_will_do_or_is_not_used_gets_no_line(driver, monkeypatch, supported, installed, visible):
    def version(name):
        if not installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(importlib.metadata, "version", version)
    # This process's loader has already read LD_LIBRARY_PATH.
    monkeypatch.setattr("inferfleet.workers.supervisor.gpus.may_have_gpus", lambda: True)
    for name, value in {**driver, "PRETEND_CUDA": supported, "CUDA_VISIBLE_DEVICES": visible}.items():
        monkeypatch.setenv(name, value)
    with capture_logs() as logs:
        assert len(find_gpus()) == (visible == "0")
    assert logs == []
