"""What becomes of models that change, grow or are kept waiting under a budget, which holds one heavy model."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models import parameters
from support.releases import CONFIG, Releases
from support.sequences import PATIENT
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only on Linux")

BALLAST = "self.ballast = b'x' * ({} << 20)"
FIGURES = "of memory, and the worker's budget has 220 MiB"


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    fleet.size = fleet.folder / "size"
    fleet.size.write_text("1")
    fleet.models = {
        "overwritten": Releases(fleet, "overwritten").publish(1, 10),
        "swelling": Releases(fleet, "swelling").publish(1, 10, BALLAST.format(f"int(open('{fleet.size}').read())")),
        "heavy": Releases(fleet, "heavy", CONFIG + parameters(pinned="False")).publish(1, 10, BALLAST.format(120)),
        "sequence": Releases(
            fleet, "sequence", CONFIG.replace("dynamic_batching {}", f"sequence_batching {{ {PATIENT} }}")
        ),
        "unqueued": Releases(fleet, "unqueued").publish(1, 10),
    }
    fleet.models["sequence"].publish(1, 10, BALLAST.format(120))
    fleet.nats(), fleet.redis(), fleet.gateway()
    fleet.scheduler("--model-control-mode", "poll", "--repository-poll-secs", 0.2, "--max-idle-queues", 1)
    fleet.main = fleet.worker("--memory-budget", "220MiB")
    wait_until(fleet.is_ready)
    return fleet


def test_a_timeout_while_the_queue_is_made_counts_once(fleet):
    model = fleet.models["unqueued"]
    assert model.ask(timeout=1).status == 504 and model.release == 10
    wait_until(lambda: not fleet.depth(model.name) and fleet.metric("nv_inference_request_success", model.name))
    assert wait_until(lambda: fleet.metric("inferfleet_timeouts_total", model.name)) == 1


def test_a_sleeping_version_never_loads_the_files_of_a_change(fleet):
    model = fleet.models["overwritten"]
    model.publish(1, 11, f"self.wait('load'); {BALLAST.format(250)}")
    wait_until(lambda: model.is_at("load"))
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(model.ask)
        wait_until(lambda: "waits for the change" in model.entries["1"][1])
        model.open("load")
        error = asked.result().json["error"]
    assert "replaced by ones that failed to load" in error and FIGURES in error
    assert model.entries["1"][0] == "UNAVAILABLE"
    model.publish(1, 12)
    wait_until(lambda: model.release == 12)


def test_a_timeout_says_what_holds_the_memory(fleet):
    holder, model = fleet.models["sequence"], fleet.models["heavy"]
    assert model.release == 10 and holder.ask(sequence_id=1, sequence_start=True).status == 200
    wait_until(lambda: "waits for memory, held by a live sequence" in model.ask(timeout=1_200_000).json["error"])
    assert holder.ask(sequence_id=1, sequence_end=True).status == 200


def test_an_instance_that_is_evicted_at_once_still_reports_its_slowest_request(fleet):
    model = Releases(fleet, "brief").publish(1, 10, BALLAST.format(120))
    wait_until(lambda: fleet.is_ready("brief"))
    assert model.ask().status == 200
    assert fleet.models["heavy"].release == 10
    wait_until(lambda: "brief" in [one["model"] for one in fleet.get("/v2/fleet/status").json["slowest"]])


def test_a_model_that_proves_too_large_at_a_later_load_fails_with_both_figures(fleet):
    model = fleet.models["swelling"]
    fleet.size.write_text("120")
    assert model.release == fleet.models["heavy"].release == 10
    fleet.size.write_text("250")
    wait_until(lambda: FIGURES in model.ask().json.get("error", ""))
    assert not fleet.is_ready(model.name)
    wait_until(lambda: not fleet.metric("inferfleet_model_memory_bytes", model.name))
