import pytest

from support.models import python_model
from support.processes import Cluster

from .fleet import LARGEST, STORAGE, Receiver, client_of, wait_until_ready

KEYS = "".join(f"infer s3cret-{name} tenant={name}\n" for name in ("ann", "bob", "lists", "full", "brief"))
KEYS += "infer s3cret-narrow models=embedder\ninfer s3cret-part tenant=ann models=embedder\n"
CONFIG = """max_batch_size: 1 input { name: "text" data_type: TYPE_STRING dims: [ 1 ] }
    output { name: "vector" data_type: TYPE_FP32 dims: [ 1 ] }
    output { name: "prompt_tokens" data_type: TYPE_INT32 dims: [ 1 ] }"""
# It notes each text, and one that begins with "gate" waits for a file of its name.
EMBEDDER = """
    import pathlib, time

    class TritonPythonModel:
        def initialize(self, args):
            self.folder = pathlib.Path(args["model_repository"])

        def execute(self, requests):
            text = requests[0].inputs()[0].as_numpy()[0, 0].decode()
            with open(self.folder / "seen", "a", encoding="utf-8") as seen:
                print(text[:50], file=seen)
            while text.startswith("gate") and not (self.folder / text).exists():
                time.sleep(0.01)
            if text == "fail":
                raise ValueError("no vector for that")
            outputs = {"vector": np.float32([[len(text)]]), "prompt_tokens": np.int32([[2]])}
            return [pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs.items()])]
"""


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as fleet:
        fleet.model = python_model(fleet.repository, "embedder", CONFIG, EMBEDDER)
        fleet.gated = python_model(fleet.repository, "gated", CONFIG, EMBEDDER)
        fleet.receiver, fleet.slow, fleet.unlisted = receivers = Receiver(), Receiver(), Receiver()
        (keys := fleet.folder / "keys").write_text(KEYS)
        fleet.nats(), fleet.scheduler(), fleet.worker()
        flags = ["--http-port", fleet.http_port, "--api-keys", keys, "--max-request-bytes", LARGEST]
        flags += ["--max-job-storage", STORAGE, "--webhook-hosts", f"{fleet.receiver.host},{fleet.slow.host}"]
        environment = dict.fromkeys(("http_proxy", "HTTP_PROXY"), fleet.unlisted.url(""))
        environment |= {"no_proxy": "", "NO_PROXY": "", "INFERFLEET_WEBHOOK_SECRET": "s" * 32}
        fleet.process = fleet.role("gateway", *flags, environment=environment)
        wait_until_ready(fleet)
        yield fleet
        for receiver in receivers:
            receiver.shutdown()
            receiver.server_close()


@pytest.fixture(scope="package")
def client(fleet):
    return client_of(fleet)
