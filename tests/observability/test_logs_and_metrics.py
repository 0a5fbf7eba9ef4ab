"""Logs and metrics."""

import json

from support.callers import body_of
from support.models import Puppet
from support.waiting import wait_until

STAGES = ("queue", "compute_input", "compute_infer", "compute_output", "request")


def test_metrics_have_tritons_names_and_count_the_whole_fleet_and_requests_log_nothing(cluster):
    Puppet(cluster.repository, config="max_batch_size: 8 dynamic_batching {} instance_group { count: 2 }")
    up = cluster.up()
    cluster.wait_for("puppet", 2)
    logged = len(up.events())
    statuses = [cluster.infer("puppet", body).status for body in [body_of(rows=2)] * 5 + [body_of(refuse="no"), {}]]
    assert statuses == [200] * 5 + [400] * 2

    def metric(name, **labels):
        return cluster.metric(name, "puppet", version="1", **labels)

    assert [metric(f"nv_inference_{name}") for name in ("request_success", "count", "exec_count")] == [5, 10, 6]
    assert [metric("nv_inference_request_failure", reason=reason) for reason in ("BACKEND", "OTHER")] == [1, 1]
    assert metric("nv_inference_request_duration_us") > metric("nv_inference_compute_infer_duration_us") > 0
    assert [metric("inferfleet_stage_seconds_count", stage=stage) for stage in (*STAGES, "gateway")] == [5] * 6
    assert [metric("inferfleet_batch_size_bucket", le=bound) for bound in ("1.0", "2.0")] == [1, 6]
    assert len(up.events()) == logged


def test_counters_outlive_the_worker_that_counted(cluster):
    Puppet(cluster.repository)
    cluster.nats(), cluster.scheduler(), cluster.gateway()
    for served in (1, 2):
        worker = cluster.worker()
        cluster.wait_for("puppet")
        cluster.infer("puppet", body_of())
        worker.stop()
        assert cluster.metric("nv_inference_request_success", "puppet") == served


def test_debug_logs_are_json_and_carry_the_request_id_as_text(cluster):
    Puppet(cluster.repository)
    up = cluster.up("--log-level", "debug")
    request_id = 'one\n{"event": "forged"}'
    cluster.infer("puppet", {**body_of(), "id": request_id})
    wait_until(lambda: len(up.events("answered")) == 2)
    assert {(e["role"], e["request_id"]) for e in up.events("answered")} == {
        ("gateway", request_id),
        ("instance", request_id),
    }
    assert json.dumps(request_id) in up.log and not up.events("forged")
