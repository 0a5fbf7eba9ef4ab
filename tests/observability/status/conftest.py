import pytest

from support.callers import body_of
from support.gpu.placement import pretend_driver
from support.models import X_TO_Y, Puppet, python_model, write_model
from support.processes import Cluster
from support.sequences import PATIENT, Tally
from support.waiting import wait_until

from .fleet import HOSTILE, INFER_KEY, MANAGE_KEY, MANAGER, status

SECOND_INSTANCE_FAILS = """
    class TritonPythonModel:
        def initialize(self, args):
            if args["model_instance_name"].endswith("1"):
                raise OSError("no room for the weights")

        def execute(self, requests):
            return []
"""


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    """With keys, GPUs, and models: cached with a hostile name, with sequences, failed, and with a failed instance."""
    on_cpu = "instance_group { count: 1 kind: KIND_CPU }"
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        Puppet(cluster.repository, config=f"max_batch_size: 8 dynamic_batching {{}} {on_cpu}")
        Puppet(cluster.repository, HOSTILE, f"max_batch_size: 8 response_cache {{ enable: true }} {on_cpu}")
        Tally(cluster.repository, "tally", PATIENT, on_cpu)
        write_model(cluster.repository, "broken", f'backend: "<b>none</b>" {on_cpu}', {})
        python_model(cluster.repository, "uneven", X_TO_Y + on_cpu.replace("1", "2"), SECOND_INSTANCE_FAILS)
        (cluster.folder / "keys").write_text(f"infer {INFER_KEY}\nmanage {MANAGE_KEY}\n")
        cluster.nats(), cluster.redis()
        cluster.scheduler("--model-control-mode", "explicit", "--load-model", "*")
        cluster.worker(environment=pretend_driver(cluster.folder))
        cluster.gateway_process = cluster.gateway("--api-keys", cluster.folder / "keys")
        wait_until(cluster.is_ready, 120)
        assert cluster.infer("puppet", body_of(), MANAGER).status == 200
        wait_until(lambda: "no room" in str(status(cluster)["problems"]))
        yield cluster
