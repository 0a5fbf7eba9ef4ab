"""What a gateway refuses: it is counted as a failure, by whichever route it came."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from support.callers import body_of
from support.models import X_TO_Y, Puppet, python_model
from support.pipelines import Streamer
from support.programs import installed
from support.waiting import PATIENCE, until, wait_until

FAILURES = "nv_inference_request_failure"
ALERTS = Path(__file__).parents[2] / "deploy/monitoring/alerts.yml"


def labels_of(sample):
    return "{" + ",".join(f'{name}="{value}"' for name, value in sample.labels.items()) + "}"


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    fleet = shared_cluster
    python_model(fleet.repository, "bad_code", X_TO_Y, "class TritonPythonModel")
    Puppet(fleet.repository, "bad_config", "max_batch_sise: 8")
    Streamer(fleet.repository)
    Puppet(fleet.repository)
    fleet.up("--grpc-port", fleet.grpc_port, "--max-queue-bytes=20000", "--allowed-hosts=a.example,b.example")
    return fleet


@pytest.mark.parametrize("model", ["bad_code", "bad_config"])
async def test_each_route_counts_its_refusal_for_a_model_that_failed_to_load(fleet, model):
    assert fleet.infer(model, body_of()).status == 503
    assert fleet.request("POST", f"/v2/models/{model}/generate", {"x": 1}).status == 503
    assert fleet.request("POST", "/v1/embeddings", {"model": model, "input": "a"}).status == 503
    given, heard = [tritonclient.grpc.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([1]))], []
    with fleet.grpc_client() as client:
        with pytest.raises(InferenceServerException, match="failed to load"):
            client.infer(model, given)
        client.start_stream(lambda result, error: heard.append(error))
        client.async_stream_infer(model, given)
        await until(lambda: heard)
    async with fleet.producer() as producer:
        called = await producer.connection.request(f"inferfleet.call.{model}", json.dumps(body_of()).encode(), PATIENCE)
        assert b"failed to load" in called.data
    await until(lambda: fleet.metric(FAILURES, model, reason="REJECTED") == 6)

    def problem():
        return next(one for one in fleet.get("/v2/fleet/status").json["problems"] if one["models"] == [model])

    await until(lambda: problem()["failures"] == 6)


def test_the_alert_fires_for_models_that_failed_to_load(fleet, tmp_path):
    """The series are the fleet's own, and those that have grown grow on."""
    models = ("bad_code", "bad_config")
    assert [fleet.infer(model, body_of()).status for model in models] == [503, 503]
    wait_until(lambda: all(fleet.metric(FAILURES, model) for model in models))
    series = [
        {"series": one.name + labels_of(one), "values": f"0+{one.value}x10"}
        for one in fleet.samples("nv_inference_request_")
        if one.labels["model"] in models
    ]
    alerts = [
        {
            "exp_labels": {"severity": "critical", "model": model},
            "exp_annotations": {"summary": f"100% of the requests for {model} time out or are refused."},
        }
        for model in models
    ]
    check = {"alertname": "InferfleetRequestsRejected", "eval_time": "10m", "exp_alerts": alerts}
    case = {"interval": "1m", "input_series": series, "alert_rule_test": [check]}
    (file := tmp_path / "case.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    subprocess.run([installed("promtool"), "test", "rules", file], check=True)


def test_a_wrong_endpoint_and_a_queue_that_has_no_room_count_too(fleet):
    assert fleet.infer("streamer", body_of()).status == 501
    assert fleet.infer("puppet", body_of(width=10_000)).status == 503
    wait_until(lambda: [fleet.metric(FAILURES, model) for model in ("streamer", "puppet")] == [1, 1])


def test_an_unknown_name_gets_no_counter(fleet):
    assert fleet.infer("absent", body_of()).status == 404
    assert "absent" not in {sample.labels.get("model") for sample in fleet.samples()}


def test_a_page_whose_name_resolves_to_loopback_gets_nothing_from_a_fleet_without_keys(fleet):
    def status(line, host):
        return fleet.request(*line.split(), None, {"host": f"{host}:{fleet.http_port}"}).status

    for line in ("POST /v2/repository/index", "GET /v2/models/puppet/config", "GET /v1/models", "GET /ui"):
        assert [status(line, host) for host in ("localhost", "b.example", "other.example")] == [200, 200, 403]
