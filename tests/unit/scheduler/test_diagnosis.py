"""The diagnosis on constructed histories: what cannot be caused here, near misses, and the order of findings."""

import cProfile
import pstats
import re
from pathlib import Path

import pytest

from inferfleet.cli.doctor import report
from inferfleet.runtime.telemetry import stats
from inferfleet.runtime.telemetry.history import (
    CallTime,
    Counts,
    History,
    ModelHistory,
    ProcessHistory,
    SlowBatch,
    SlowRequest,
)
from inferfleet.runtime.telemetry.recorder import BATCH_AGE
from inferfleet.runtime.telemetry.stats import ModelStats
from inferfleet.runtime.telemetry.vitals import Vitals
from inferfleet.scheduler.diagnosis import Cause, Finding, diagnose
from inferfleet.schemas.config.model_config import blank_batching
from inferfleet.schemas.errors import Code
from inferfleet.schemas.fleet.catalog import InstanceReport, Member, ModelSpec, State
from inferfleet.schemas.fleet.view import FleetView

SECONDS = 60
LATELY = range(50, 60)
COMPUTING = {"cpu": 1.0, "main_cpu": 1.0, "host_busy": 1.0}


def second_of(batches, seconds, requests=1, queue=0.0, preparing=0.0, window=0.0, **slots):
    """The counts of `batches` batches, each of so many `requests` and `seconds`."""
    totals, answers = ModelStats(), batches * requests
    for _ in range(batches):
        totals.count_batch(requests, int(preparing * 1e6), int(seconds * 1e6), 0)
    stages = {"queue": queue + window, "compute_input": preparing, "compute_infer": seconds}
    whole = sum(stages.values())
    for stage, taken in {**stages, "request": whole, "gateway": whole}.items():
        totals.observe(stats.STAGES[stage], int(taken * 1e6), answers)
    totals.row[stats.SUCCESSES], totals.row[stats.WINDOW_US] = answers, int(window * answers * 1e6)
    for name, count in slots.items():
        totals.row[getattr(stats, name)] += count
    return Counts({slot: count for slot, count in enumerate(totals.row) if count})


class Fleet:
    """Its history begins at time 0."""

    def __init__(self):
        self.history = History(FleetView({}, members={"w": Member("w", "worker")}), SECONDS, SECONDS)

    def model(self, counts, name="m", during=LATELY, gauges=None, window_us=0, **vitals):
        batching = {**blank_batching(), "preferred_batch_size": [32], "max_queue_delay_microseconds": window_us}
        config = {"backend": "python", "platform": "", "max_batch_size": 32, "dynamic_batching": batching}
        self.history.view.specs[name] = ModelSpec(name, [1], config)
        self.history.view.members["w"].instances.append(InstanceReport(name, name, 1, State.READY))
        fresh = ModelHistory(name, [Counts() for _ in range(SECONDS)], [{} for _ in range(SECONDS)])
        model = self.history.models.setdefault(name, fresh)
        for second in during:
            model.series[second], model.gauges[second] = counts, {"ready": 1, **(gauges or {})}
        model.totals = Counts.of(model.series)
        self.process("instance", during, name, **vitals)
        return self

    def process(self, role, during=LATELY, model="", **vitals):
        samples = [Vitals(second + 0.5, 1.0, cores=2, stall_at=second + 0.4, **vitals) for second in during]
        self.history.processes.append(ProcessHistory(model or role[0], role, "w", model, 1, samples))
        return self

    def spikes(self, times, seconds=0.4, **details):
        model = self.history.models["m"]
        model.slowest += [SlowRequest(at, "r", "m", "m", 1, seconds, 0.0) for at in times]
        model.slowest_batches += [SlowBatch(at, "m", seconds, 1, **{"number": 9, **details}) for at in times]
        return self

    def causes(self, slow=0.1):
        return [finding.cause for finding in diagnose(self.history, slow)]


QUICK = second_of(100, 0.002)
QUEUED = second_of(20, 0.05, queue=1.0)


def test_a_fleet_without_traffic_has_no_finding():
    assert Fleet().model(QUICK, during=[]).causes() == []


@pytest.mark.parametrize(
    "vitals",
    [
        COMPUTING,
        {"cpu": 0.2, "main_cpu": 0.2, "main_wait": 0.7},
        {"cpu": 1, "throttled": 0.5},
        {"cpu": 1, "host_stolen": 0.5},
    ],
)
def test_a_strained_machine_is_no_finding_while_requests_are_quick(vitals):
    assert Fleet().model(second_of(200, 0.005, queue=0.035), **vitals).causes() == []


def test_a_closed_loop_that_others_on_the_machine_slow_down_is_not_short_of_instances():
    assert Fleet().model(second_of(25, 0.04, queue=0.28), main_cpu=0.5, main_wait=0.5, host_busy=1.0).causes() == []


@pytest.mark.parametrize(
    ("situation", "cause"),
    [
        ({}, "too_few_instances"),
        ({"host_busy": 1.0}, "too_few_instances"),
        ({**COMPUTING, "host_busy": 0.5}, "too_few_instances"),
        (COMPUTING, "cpu_saturation"),
        ({"gauges": {"gpus": 2, "gpu_use": 1.94}, **COMPUTING}, "gpu_saturation"),
        ({"gauges": {"gpus": 1, "gpu_use": 0.2}, **COMPUTING}, "starved_by_preprocessing"),
        ({"gauges": {"gpus": 1, "gpu_use": 0.6}}, "too_few_instances"),
        ({**COMPUTING, "host_stolen": 0.4}, "cpu_stolen"),
        ({**COMPUTING, "throttled": 0.6}, "cpu_throttled"),
    ],
)
def test_one_queue_has_different_causes(situation, cause):
    assert Fleet().model(QUEUED, **situation).causes() == [cause]


def test_a_bad_spell_is_not_averaged_away_and_a_moment_is_no_spell():
    def with_trouble(during):
        return Fleet().model(second_of(900, 0.001), during=range(SECONDS)).model(QUEUED, during=during)

    (finding,) = diagnose(with_trouble(range(10, 15)).history)
    assert finding.evidence.startswith("For 5 s, requests waited 1.0 s in the queue for batches of 50 ms")
    assert with_trouble([10]).causes() == []


def test_a_queue_before_idle_instances_is_not_for_want_of_more():
    assert Fleet().model(second_of(5, 0.02, queue=1.0, IDLE_WAIT_US=900_000)).causes() == []


def test_a_gateway_that_is_never_idle_is_told_to_have_more_processes():
    (finding,) = diagnose(Fleet().model(second_of(5, 0.002)).process("gateway", main_cpu=0.95, lag=0.6).history)
    assert finding.cause == "starved_by_gateway" and "--gateway-processes" in finding.remedy


def test_a_crowded_host_is_the_last_resort_for_timeouts_of_an_idle_model():
    fleet = Fleet().model(second_of(1, 0.02, queue=0.4, IDLE_WAIT_US=900_000, TIMEOUTS=30))
    assert fleet.causes() == []
    fleet.history.processes.clear()
    assert fleet.process("gateway", main_cpu=0.1, main_wait=0.7, host_busy=1.0).causes() == ["cpu_saturation"]


def test_a_window_is_needless_only_while_instances_idle():
    assert Fleet().model(second_of(10, 0.002, 2, window=0.1), window_us=100_000).causes() == ["delay_window"]
    assert Fleet().model(second_of(16, 0.04, 8, window=0.05), window_us=50_000).causes() == []


def test_a_slow_batch_is_too_large_only_if_a_smaller_one_is_quick():
    def beside_single_requests_of(seconds):
        return Fleet().model(second_of(2, 0.5, 32)).model(second_of(2, seconds), during=[5]).causes()

    assert beside_single_requests_of(0.02) == ["batch_too_large"]
    assert beside_single_requests_of(0.45) == ["slow_model"]
    assert Fleet().model(second_of(2, 0.4, 8), **COMPUTING).causes() == []


def test_what_counts_as_slow_can_be_moved():
    assert Fleet().model(second_of(2, 0.4)).causes(slow=0.5) == []
    assert Fleet().model(second_of(20, 0.04)).causes(slow=0.02) == ["slow_model"]


def test_preparing_inputs_can_starve_a_model():
    assert Fleet().model(second_of(5, 0.01, preparing=0.19)).causes() == ["starved_by_preprocessing"]


def test_timeouts_are_too_short_only_below_the_service_time():
    def with_patience(seconds):
        counts = second_of(20, 0.05, queue=0.3, TIMEOUTS=10, GIVEN_UP=10, PATIENCE_US=int(10 * seconds * 1e6))
        return Fleet().model(counts).causes()

    assert with_patience(0.03) == ["timeout_too_short"]
    assert with_patience(0.4) == ["too_few_instances"]


IRREGULAR, REGULAR = [50.3, 52.1, 56.2, 59.0], [50.3, 53.3, 56.3, 59.3]


@pytest.mark.parametrize(
    ("times", "details", "causes"),
    [
        (IRREGULAR, {}, ["slow_input"]),
        (IRREGULAR, {"cpu_wait": 0.39}, []),
        (IRREGULAR[:1], {}, []),
        (IRREGULAR[:1], {"number": 0}, ["cold_start"]),
        (REGULAR, {"input_bytes": 4, "least_bytes": 4}, ["periodic_spikes", "slow_input"]),
        (REGULAR, {"input_bytes": 400, "least_bytes": 4}, ["slow_input", "periodic_spikes"]),
        (REGULAR, {"cpu_wait": 0.39}, ["periodic_spikes"]),
    ],
)
def test_spikes(times, details, causes):
    assert Fleet().model(QUICK).spikes(times, **details).causes() == causes


def test_a_wait_for_an_instance_to_load_counts_only_if_no_other_served():
    def with_request_at(at):
        fleet = Fleet().model(QUICK)
        fleet.history.models["m"].slowest.append(SlowRequest(at, "", "m", "new", 1, 2.1, 2.09, loading=2.0))
        return fleet.causes()

    assert with_request_at(50.2) == ["cold_start"]
    assert with_request_at(56.0) == []


def test_a_queue_for_an_instance_that_keeps_dying_is_not_for_want_of_more():
    fleet = Fleet().model(second_of(5, 0.02, queue=0.5))
    fleet.history.models["m"].gauges[54] = {"loading": 1}
    assert "too_few_instances" not in fleet.causes()


def test_a_batch_that_has_not_finished_is_named_unless_it_is_usual():
    def findings(before, stuck):
        fleet = Fleet().model(before, during=range(10))
        for age, second in enumerate(stuck, 1):
            fleet.history.models["m"].gauges[second] = {"ready": 1, f"{BATCH_AGE}w/m/1/0": age}
        return [f"{one.cause}: {one.evidence}" for one in diagnose(fleet.history) if "w/m/1/0" in one.evidence]

    assert findings(QUICK, LATELY) == ["slow_input: A batch on w/m/1/0 has run for 10 s so far. Others took 2.0 ms."]
    assert "ran for 10 s and never finished" in findings(QUICK, range(20, 30))[0]
    assert findings(Counts(), LATELY)[0].startswith("slow_model")
    assert findings(QUICK, range(58, 60)) == findings(second_of(1, 8.0), LATELY) == []


def test_a_crowd_on_the_host_is_named_and_some_company_is_not():
    assert Fleet().model(second_of(20, 0.05, queue=0.15), main_cpu=0.4, main_wait=0.6, host_busy=1.0).causes() == []
    crowded = Fleet().model(second_of(10, 0.1, queue=0.1), main_cpu=0.25, main_wait=0.75, host_busy=1.0)
    assert crowded.causes() == ["cpu_saturation"]


def test_chance_spikes_do_not_hide_a_period():
    fleet = Fleet().model(QUICK).spikes(REGULAR, cpu_wait=0.39).spikes([51.6, 54.8, 57.5], 0.12, cpu_wait=0.11)
    (finding,) = diagnose(fleet.history)
    assert finding.evidence.startswith("4 spikes of about 400 ms came one every 3.0 s.")


def test_collections_come_before_their_period():
    fleet = Fleet().model(QUICK).spikes(REGULAR, gc=0.39)
    fleet.process("instance", [50, 53, 56, 59], "m", stall=0.39, stall_gc=0.39, stall_main_cpu=0.39)
    assert fleet.causes() == ["gc_pauses", "periodic_spikes"]


@pytest.mark.parametrize(
    ("role", "meanwhile", "causes"),
    [
        ("gateway", {}, ["blocked_event_loop"]),
        ("gateway", {"stall_main_cpu": 0.4}, ["blocked_event_loop"]),
        ("gateway", {"stall_wait": 0.38}, []),
        ("gateway", {"stall_gc": 0.38, "stall_main_cpu": 0.38}, ["gc_pauses"]),
        ("gateway", {"stall_gc": 0.38, "stall_wait": 0.37, "stall_main_cpu": 0.01}, []),
        ("instance", {}, ["blocked_event_loop"]),
        ("instance", {"stall_main_cpu": 0.4}, []),
        ("scheduler", {}, []),
    ],
)
def test_a_loop_that_stands_still(role, meanwhile, causes):
    model = "m" if role == "instance" else ""
    assert Fleet().model(QUICK).process(role, [52, 57], model, stall=0.4, **meanwhile).causes() == causes


def test_a_broker_is_not_blamed_for_a_pause_of_the_process_that_measures():
    fleet = Fleet().model(second_of(10, 0.002, queue=0.05))
    assert fleet.process("worker", nats_least=0.001, nats_most=0.4, stall=0.39).causes() == []
    assert fleet.process("worker", nats_least=0.001, nats_most=0.4).causes() == ["slow_nats"]


def test_a_stall_is_named_though_only_the_gateway_sees_the_few_that_waited():
    counts = second_of(200, 0.005)
    assert Fleet().model(counts).process("worker", nats_least=0.001, nats_most=0.4).causes() == []
    held_up = ModelStats()
    held_up.observe(stats.STAGES["gateway"], 400_000, 2)
    counts.update({slot: count for slot, count in enumerate(held_up.row) if count})
    assert Fleet().model(counts).process("worker", nats_least=0.001, nats_most=0.4).causes() == ["slow_nats"]
    assert Fleet().model(counts).process("gateway", cpu=0.2, throttled=0.4).causes() == ["cpu_throttled"]


def test_a_distant_broker_is_named_though_an_instance_sees_half_of_one_trip():
    fleet = Fleet().model(second_of(40, 0.001, queue=0.02))
    assert fleet.process("worker", nats_least=0.04, nats_most=0.045).causes() == ["slow_nats"]


def test_a_cause_that_models_share_is_named_once_and_first():
    fleet = Fleet().model(second_of(2, 0.4), "slow").process("worker", nats_least=0.04, nats_most=0.05)
    for name in "ab":
        fleet.model(second_of(10, 0.002, queue=0.05), name)
    assert [(one.cause, one.model) for one in diagnose(fleet.history)] == [("slow_nats", None), ("slow_model", "slow")]


def test_a_caller_is_not_blamed_for_its_callees_time():
    fleet = Fleet().model(second_of(2, 0.41), "top").model(second_of(2, 0.405), "middle").model(second_of(2, 0.4))
    fleet.history.models["top"].calls["middle"] = CallTime(20, 8.15)
    fleet.history.models["middle"].calls["m"] = CallTime(20, 8.05)
    named = [(finding.cause, finding.model) for finding in diagnose(fleet.history)]
    assert named == [("slow_nested_call", "top"), ("slow_nested_call", "middle"), ("slow_model", "m")]


def test_many_quick_calls_in_a_row_are_the_callers_fault():
    fleet = Fleet().model(second_of(2, 0.5), "top").model(second_of(100, 0.009))
    fleet.history.models["top"].calls["m"] = CallTime(1000, 9.9)
    (finding,) = diagnose(fleet.history)
    assert finding.cause == "slow_nested_call" and "50 calls to 'm'" in finding.evidence


@pytest.mark.parametrize(
    ("megabytes", "is_growing"),
    [
        ([100, 120, 140, 160, 180, 200, 220, 240], True),
        ([100, 300, 400, 400, 400, 400, 400, 400], False),
        ([100, 300, 100, 400, 100, 500, 100, 600], False),
        ([100, 101, 102, 103, 104, 105, 106, 107], False),
    ],
)
def test_memory_grows_only_if_its_floor_keeps_rising(megabytes, is_growing):
    fleet = Fleet().model(QUICK)
    fleet.history.processes[0].samples = [Vitals(50 + n, 1.0, rss=size << 20) for n, size in enumerate(megabytes)]
    assert fleet.causes() == ["memory_growth"] * is_growing


def test_percentiles_stay_within_their_bucket_and_near_the_truth():
    counts = Counts.of([second_of(90, 0.003), second_of(10, 0.3)])
    assert 0.0025 <= counts.percentile("request", 0.5) <= 0.005 and 0.25 <= counts.percentile("request", 0.99) <= 0.5
    assert second_of(10, 0.26).percentile("request", 0.99) == pytest.approx(0.26, abs=0.011)
    assert second_of(10, 0.24).percentile("request", 0.5) == pytest.approx(0.24)
    assert second_of(10, 90).percentile("request", 0.5) == pytest.approx(90)
    assert Counts().percentile("request", 0.5) == 0


def test_the_text_says_that_all_is_well_and_shows_no_control_character():
    history = Fleet().model(QUICK, "a\x1b[2J").history
    assert report(history, []).endswith("All is well.")
    assert "\x1b" not in report(history, [Finding("slow_step", "a\x1b[2J", "'a\x1b[2J' is slow", "Mend it.")])


def test_the_text_gives_no_median_above_the_slowest_request():
    history = Fleet().model(second_of(1, 0.3), during=[59]).spikes([59], seconds=0.29).history
    assert "m: 1 answer, 0 failed, p50 290 ms, slowest 290 ms" in report(history, [])


def test_all_is_not_well_while_a_model_has_failed_to_load():
    history = Fleet().model(QUICK).model(QUICK, "broken", during=[]).history
    instance = history.view.members["w"].instances[-1]
    instance.state, instance.error = State.FAILED, "no weights"
    assert re.search(r"broken v1 does not serve: .*no weights\n\nFound no cause of slowness.$", report(history, []))


def test_the_manual_lists_exactly_the_causes():
    page = (Path(__file__).parents[3] / "docs" / "slow-requests.md").read_text()
    assert sorted(re.findall(r"^\| `([a-z_]+)` \|", page, re.MULTILINE)) == sorted(Cause)


MIB = 1 << 20
COLD = second_of(1, 0.002, queue=0.4, COLD_STARTS=1, LOADS=1, LOAD_US=350_000)
EVICTED = Counts({stats.EVICTIONS: 1})


def over_budget(models=4, rounds=3, cold=COLD, workers=1, pool="host"):
    """Models of 100 MiB, and 150 while they load, that are called in turn. Each is evicted a second later."""
    fleet, kind = Fleet(), pool.rstrip("0")
    for n in range(models):
        called = range(n % 4, 4 * rounds, 4)
        fleet.model(EVICTED, f"m{n}", [second + 1 for second in called]).model(cold, f"m{n}", called)
    view = fleet.model(QUICK, "unused", during=[]).history.view
    view.footprint = lambda _: {"sizes": {"host": MIB, kind: 100 * MIB}, "peaks": {"host": MIB, kind: 150 * MIB}}
    for n in range(workers):
        memory = {"host": [200 * MIB, 0], pool: [200 * MIB, 0]}
        view.members[f"w{n}"] = Member(f"w{n}", "worker", loads_on_demand=True, memory=memory)
    return fleet


def remedy_for(fleet):
    (finding,) = diagnose(fleet.history)
    assert (finding.cause, finding.model) == ("thrashing", None)
    return finding.remedy


def test_thrashing_is_one_finding_with_room_for_the_models_in_use_and_one_load():
    # (4 * 100 + 50) * 1.25
    assert "`--memory-budget 563MiB`" in remedy_for(over_budget())
    assert "`--gpu-memory-budget 563MiB`" in remedy_for(over_budget(pool="gpu0"))
    # (12 * 100 / 3 + 100 + 50) * 1.25
    assert "`--memory-budget 688MiB`" in remedy_for(over_budget(12, workers=3))


def test_the_budget_covers_pinned_models_and_what_instances_grow_by_but_not_background_work():
    fleet = over_budget().model(in_background(QUEUED), "for_jobs")
    view = fleet.history.view
    view.specs["unused"] = ModelSpec("unused", [1], {"parameters": {"inferfleet_pinned": {"string_value": "true"}}})
    grown = InstanceReport("i", "m0", 1, State.READY, digest=view.specs["m0"].digests[0], memory={"host": 200 * MIB})
    view.members["w0"].instances.append(grown)
    # (5 * 200 + 50) * 1.25
    assert "`--memory-budget 1313MiB`" in remedy_for(fleet)


def test_a_long_tail_that_is_called_once_has_cold_starts_and_no_thrashing():
    (finding,) = diagnose(over_budget(50, rounds=1).history)
    assert (finding.cause, finding.model) == ("cold_start", None) and "50 cold starts of 50 models" in finding.evidence


def test_loads_that_keep_no_caller_waiting_for_long_are_no_finding():
    assert over_budget(cold=second_of(1, 0.002, queue=0.02, COLD_STARTS=1, LOADS=1)).causes() == []
    assert over_budget(cold=in_background(COLD)).causes() == []


def in_background(counts):
    """The same work, as instances and gateways count it for jobs."""
    waits = [stats.STAGES[stage] for stage in ("queue", "request", "gateway")]
    kept = {slot: n for slot, n in counts.items() if not any(one.first <= slot <= one.total for one in waits)}
    return Counts({**kept, stats.BACKGROUND_SUCCESSES: counts.successes})


def test_background_work_is_no_finding_however_slow_and_hides_none_of_live_callers():
    lost = ModelStats()
    for code in Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED:
        lost.count_failure(code, is_background=True)
    jobs = Counts.of([in_background(second_of(2, 0.5, requests=8, queue=600)), dict(enumerate(lost.row))])
    running = {"running": 1, "in_background": 1, BATCH_AGE + "m": 50}
    assert Fleet().model(jobs, gauges=running, **COMPUTING).causes() == []
    assert Fleet().model(Counts(), gauges=running).causes() == []
    assert Fleet().model(Counts(), gauges=running | {"running": 2}).causes() == ["slow_model"]
    beside = in_background(second_of(20, 0.02, requests=30, queue=600))
    assert Fleet().model(Counts.of([QUICK, beside, dict(enumerate(lost.row))]), **COMPUTING).causes() == []
    assert Fleet().model(Counts.of([QUEUED, in_background(QUEUED)])).causes() == ["too_few_instances"]


def test_the_budget_leaves_out_models_that_were_called_once():
    fleet = over_budget()
    for n in range(20):
        fleet.model(COLD, f"once{n}", [1])
    assert "`--memory-budget 563MiB`" in remedy_for(fleet)


def test_ten_times_the_instances_take_ten_times_the_work_to_diagnose():
    def calls_for(instances):
        fleet = Fleet().model(second_of(100, 0.01, queue=0.2, BACKGROUND_SUCCESSES=1))
        for _ in range(instances):
            fleet.process("instance", model="m", cpu=0.5, throttled=0.01, stall=0.2).process("worker")
            fleet.spikes([second + 0.9 for second in LATELY])
        (profile := cProfile.Profile()).runcall(fleet.causes)
        return pstats.Stats(profile).total_calls

    assert calls_for(100) < 10 * calls_for(10)
