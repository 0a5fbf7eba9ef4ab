"""The metrics that models define, as Prometheus scrapes them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from inferfleet.runtime.telemetry.model_metrics import Series, add_up
from support.callers import body_of
from support.models import X_TO_Y, python_model
from support.waiting import wait_until

COUNTS = """
import ctypes, os
Family = pb_utils.MetricFamily

class TritonPythonModel:
    def initialize(self, args):
        labels = {"model": args["model_name"]}
        self.jobs = Family("jobs", "Jobs done", Family.COUNTER).Metric(labels)
        self.alive = Family("alive", "Instances", Family.GAUGE).Metric(labels)
        self.sizes = Family("sizes", "Sizes", Family.HISTOGRAM).Metric(labels, buckets=[1, 10])
        self.alive.set(1)

    def execute(self, requests):
        for request in requests:
            exec(json.loads(request.parameters())["do"])
        return [pb_utils.InferenceResponse(parameters={"pid": os.getpid()}) for _ in requests]
"""
AWKWARD = r"""
for name in ("nv_inference_count", "inferfleet_rubbish", "sizes_count", "jobs_total", "_total", "a:b", "done_total"):
    Family(name, 'two\nlines \\ "quoted" \ud800', Family.COUNTER).Metric({"model": "odd"}).increment(5)
texts = Family("texts", "", Family.COUNTER)
texts.Metric({"model": "odd", "text": 'a"b\\c\nd}é', "empty": ""}).increment(float("inf"))
"""


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    for name, count in (("pair", 2), ("mortal", 1), ("odd", 1)):
        config = f"{X_TO_Y} max_batch_size: 1 instance_group {{ count: {count} }}"
        python_model(shared_cluster.repository, name, config, COUNTS)
    shared_cluster.nats()
    shared_cluster.scheduler()
    shared_cluster.front = shared_cluster.gateway()
    shared_cluster.worker()
    for name, count in (("pair", 2), ("mortal", 1), ("odd", 1)):
        shared_cluster.wait_for(name, count)
    return shared_cluster


def do(fleet, model, statement):
    response = fleet.infer(model, body_of(do=statement))
    assert response.status == 200, response.content
    return response.json["parameters"]["pid"]


def test_metrics_are_summed_over_instances_and_a_new_server_learns_them(fleet):
    pids, sent = set(), 0
    while len(pids) < 2:
        pids.add(do(fleet, "pair", "self.jobs.increment(2); self.sizes.observe(10); self.sizes.observe(11)"))
        sent += 1
    for _ in range(2):
        wait_until(lambda: fleet.metric("jobs", "pair") == 2 * sent and fleet.metric("alive", "pair") == 2)
        buckets = [fleet.metric("sizes_bucket", "pair", le=bound) for bound in ("1", "10", "+Inf")]
        assert (buckets, fleet.metric("sizes_sum", "pair")) == ([0, sent, 2 * sent], 21 * sent)
        fleet.front.stop()
        fleet.front.start()
        fleet.wait_for("pair", 2)


def test_a_count_outlives_its_instance_and_a_gauge_does_not(fleet):
    pid = do(fleet, "mortal", "self.jobs.increment(3); self.alive.set(7)")
    wait_until(lambda: fleet.metric("jobs", "mortal") == 3 and fleet.metric("alive", "mortal") == 7)
    os.kill(pid, signal.SIGKILL)
    assert fleet.metric("jobs", "mortal") == 3
    do(fleet, "mortal", "self.jobs.increment(1)")
    wait_until(lambda: fleet.metric("jobs", "mortal") == 4 and fleet.metric("alive", "mortal") == 1)


def test_a_model_that_holds_the_interpreter_does_not_hold_up_a_scrape(fleet):
    os.mkfifo(gate := fleet.folder / "gate")
    do(fleet, "odd", "self.jobs.increment(1)")
    wait_until(lambda: fleet.metric("jobs", "odd") == 1)
    # PyDLL keeps the interpreter's lock for the whole call.
    holds = f"ctypes.PyDLL(None).read(os.open({str(gate)!r}, os.O_RDONLY), ctypes.create_string_buffer(1), 1)"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(do, fleet, "odd", holds)
        with gate.open("w"):
            assert [fleet.metric("jobs", "odd") for _ in range(2)] == [1, 1] and not running.done()


def test_any_names_and_labels_leave_the_text_valid(fleet):
    do(fleet, "odd", AWKWARD)
    wait_until(lambda: fleet.metric("texts", "odd", text='a"b\\c\nd}é') == float("inf"))
    assert [fleet.metric(name, "odd") for name in ("jobs_total", "_total", "a:b", "done_total")] == [5] * 4
    assert fleet.metric("sizes_count", "odd") == 0 and fleet.metric("nv_inference_count", "odd") < 5
    # The strict parser refuses clashing names, repeated series and broken histograms.
    accept = {"Accept": "application/openmetrics-text; version=1.0.0"}
    text = fleet.request("GET", "/metrics", headers=accept, port=fleet.metrics_port).content.decode()
    kinds = {family.name: family.type for family in text_string_to_metric_families(text)}
    assert [kinds[name] for name in ("done", "alive", "sizes")] == ["counter", "gauge", "histogram"]


def test_more_series_than_fit_in_a_message_arrive(fleet):
    do(fleet, "odd", "for n in range(60): Family('many', '', 'counter').Metric({'n': f'{n:20000}'}).increment(1)")
    wait_until(lambda: sum(sample.value for sample in fleet.samples() if sample.name == "many") == 60)


def test_where_instances_disagree_the_newest_is_believed():
    old, new = (Series("h", "histogram", "", (), (bound,), (1, 1, 1)) for bound in (1.0, 2.0))
    gauge = Series("h", "gauge", "", (("a", "b"),), (), (9, 0))
    assert add_up([gauge, new, old, new]) == [new._replace(values=(2, 2, 2))]


def test_the_text_format_calls_a_counter_one_whatever_its_name(fleet):
    text = fleet.request("GET", "/metrics", port=fleet.metrics_port).content.decode()
    assert "\n# TYPE nv_inference_count counter\n" in text and " untyped\n" not in text
