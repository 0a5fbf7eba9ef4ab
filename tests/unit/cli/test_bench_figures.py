"""The arithmetic of `inferfleet bench`: percentiles, arrivals, the knee and the tuning's search."""

import asyncio
import itertools
import math
import statistics
import time
from random import Random
from xml.etree import ElementTree

import pytest

from inferfleet.cli.bench.command import _check
from inferfleet.cli.bench.config_lines import config_lines, whole_config
from inferfleet.cli.bench.driver import Driver, Plan
from inferfleet.cli.bench.figures import Load, Run, Tally, arrivals, doubts_about, mean_stages, percentile, spread_of
from inferfleet.cli.bench.knee import find_knee, next_load
from inferfleet.cli.bench.link import Served, served_in
from inferfleet.cli.bench.plot import draw
from inferfleet.cli.bench.search import Setting, Space, Trial, best_of, keeps, next_setting, rates_to_try
from inferfleet.cli.bench.target import target_of
from inferfleet.cli.bench.workload import Workload
from inferfleet.cli.options import build_parser
from inferfleet.runtime.process import StartError
from inferfleet.schemas.config.pbtxt import parse_config


def test_a_percentile_is_a_measured_value_by_its_rank():
    thousand = list(range(1, 1001))
    assert [percentile(thousand, share) for share in (0.5, 0.95, 0.99, 0.999)] == [500, 950, 990, 999]
    # 0.07 * 100 is a little over 7 in floating point.
    assert percentile(thousand[:100], 0.07) == 7 and percentile([1, 2, 3], 0.999) == 3 and percentile([5], 0.5) == 5
    assert spread_of([0.003, 0.001, 0.002]) == {"p50": 2, "p95": 3, "p99": 3, "p99.9": 3, "mean": 2, "max": 3}
    assert spread_of([]) == {}


def test_arrivals_have_exponential_gaps_and_the_expected_number():
    times = list(arrivals(200, 5, 105, Random(1)))
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert len(times) == 20_000 and 5 < times[0] < times[-1] < 105 and min(gaps) >= 0
    assert statistics.pstdev(gaps) == pytest.approx(0.005, rel=0.03)
    assert statistics.median(gaps) == pytest.approx(0.005 * math.log(2), rel=0.03)
    assert times[10_000] == pytest.approx(55, abs=1)


def test_latency_counts_from_the_due_time_and_rates_by_when_answers_arrive():
    tally = Tally(start=10, end=12, deadline=0.5)
    tally.add_answer(9.9, 9.9, 10.1, Served())  # Due in the warm-up.
    tally.add_answer(10.0, 10.0, 10.25, Served((0.1, 0.0, 0.1, 0.0), batch_size=4))
    tally.add_answer(10.5, 11.25, 11.5, Served())  # Quick, but sent late.
    tally.add_answer(11.5, 11.5, 14.5, Served())  # Answered after the end.
    for message in ("HTTP 503: 12 are waiting", "HTTP 503: 7 are waiting", "HTTP 504: 7 are waiting"):
        tally.add_failure(11, 11, message)
    run = tally.summary(Load(rate=3))
    assert (run.requests, run.answered, run.throughput, run.goodput, run.in_time) == (6, 3, 1.5, 1.0, 1 / 6)
    assert (run.latency_ms["p50"], run.latency_ms["max"], run.send_delay_ms["max"]) == (1000, 3000, 750)
    assert (run.stages_ms["transport"]["mean"], run.batch_size) == (50, 4)
    assert [error["count"] for error in run.errors] == [2, 1] and run.errors[0]["cause"].endswith("12 are waiting")


def test_causes_are_bounded():
    tally = Tally(0, 1, None)
    for letters in itertools.product("abcdefgh", repeat=2):
        tally.add_failure(0, 0, f"INTERNAL: {letters}")
    errors = tally.summary(Load(1)).errors
    assert len(errors) == 21 and errors[0] == {"cause": "other causes", "count": 44}


def test_stages_come_from_headers_or_else_from_the_growth_of_statistics():
    timing = "cdn;desc=x, queue;dur=2, compute_input;dur=0, compute_infer;dur=1.5, compute_output;dur=0"
    assert served_in(timing, "8") == Served((0.002, 0, 0.0015, 0), 8) and served_in("cdn;dur=1", "") == Served()
    before = {"inference_count": 10, "execution_count": 10, "inference_stats": {"queue": {"count": 10, "ns": 5}}}
    after = {"inference_count": 50, "execution_count": 20, "inference_stats": {"queue": {"count": 50, "ns": 8e7 + 5}}}
    assert mean_stages([before], [after]) == ({"queue": {"mean": 2.0}}, 4.0)
    assert mean_stages([before], []) == ({}, None)


def test_only_a_generator_that_limits_the_figures_is_doubted():
    slow_server = {"requests": 9, "latency_ms": {"p99": 100}}
    assert doubts_about(Run(**slow_server, send_delay_ms={"p99": 5}, generator_cpu=0.5)) == []
    assert "fell behind" in doubts_about(Run(**slow_server, send_delay_ms={"p99": 60}))[0]
    assert "97% of a core" in doubts_about(Run(**slow_server, generator_cpu=0.97))[0]


def test_a_run_without_requests_says_whether_none_was_due_or_the_server_stalled():
    assert "no request was due" in doubts_about(Run(rate=0.1))[0]
    assert "the model stalled" in doubts_about(Run(concurrency=2))[0]


def test_a_nats_address_alone_does_not_send_the_load_to_the_default_http_port(monkeypatch):
    monkeypatch.delenv("INFERFLEET_NATS_URL", raising=False)
    arguments = ["bench", "m", "--nats-url=nats://127.0.0.1:1"]
    _check(build_parser().parse_args([*arguments, "--protocol=nats"]))
    with pytest.raises(StartError, match="--nats-url needs --protocol nats"):
        _check(build_parser().parse_args(arguments))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("nats://me:secret@127.0.0.1:1", "NATS's goes in --nats-url"),
        ("http://127.0.0.1:port", "is not a gateway's address"),
        ("http://me:secret@127.0.0.1:1", "takes no credentials"),
    ],
)
def test_a_url_that_is_not_a_gateways_is_refused_without_its_password(url, cause):
    with pytest.raises(StartError, match=cause) as refusal:
        target_of(build_parser().parse_args(["bench", "m", "--url", url]))
    assert "secret" not in str(refusal.value)


class ScriptedLink:
    def __init__(self, call):
        self.call, self.encode = call, str

    async def statistics(self):
        return []


async def drive(call, load, **plan):
    link = ScriptedLink(call)
    return await Driver(link, Workload(link, {}, ["request"], [1]), Plan(0.1, **plan), lambda _: None).run(load)


async def test_a_stalled_generator_sends_all_that_was_due_and_says_that_it_was_late():
    stalls = [0.2]

    async def call(_):
        time.sleep(stalls.pop() if stalls else 0)
        return Served()

    run = await drive(call, Load(rate=1000))
    assert run.answered == 100
    assert run.latency_ms["p50"] > 80 and "fell behind" in run.warnings[0]


async def test_a_silent_server_costs_timeouts_and_a_bounded_number_of_requests():
    waiting, most = set(), []

    async def call(_):
        waiting.add(task := asyncio.current_task())
        most.append(len(waiting))
        try:
            await asyncio.Future()
        finally:
            waiting.remove(task)

    run = await drive(call, Load(rate=1000), timeout=0.3, max_in_flight=40)
    assert {error["cause"].partition(":")[0] for error in run.errors} == {"timeout", "not sent"}
    assert (run.answered, max(most), waiting) == (0, 40, set())


def closed(*throughputs):
    return [Run(2**n, answered=1, throughput=rate, goodput=rate) for n, rate in enumerate(throughputs)]


def at_rate(rate, p50=5.0, throughput=None, in_time=1.0):
    return Run(None, rate, 3, 3 * rate, 3 * rate, throughput or rate, in_time=in_time, latency_ms={"p50": p50})


@pytest.mark.parametrize(
    ("throughputs", "knee", "following"),
    [
        ([100], None, 2),
        ([100, 200, 400], None, 8),
        ([100, 200, 380, 400], 4, 16),
        ([100, 200, 380, 400, 390], 4, None),
        ([100, 105, 300], None, 8),
        ([100, 99, 40], 1, None),
        ([1, 2, 4, 8, 16, 32, 64], None, None),
    ],
)
def test_the_knee_of_a_closed_loop_is_the_fewest_callers_that_get_nearly_all(throughputs, knee, following):
    runs = closed(*throughputs)
    assert getattr(find_knee(runs), "concurrency", None) == knee
    assert next_load(runs, most_callers=64) == (following and Load(following))


@pytest.mark.parametrize("too_much", [{"p50": 16}, {"throughput": 250}, {"in_time": 0.9}], ids=str)
def test_the_knee_of_rates_is_the_last_before_one_that_is_slow_or_behind_or_refused(too_much):
    runs = [at_rate(100), at_rate(200, p50=12)]
    assert find_knee(runs) is None and next_load(runs, 1) == Load(rate=300)
    runs.append(at_rate(300, **too_much))
    assert find_knee(runs) is runs[1] and next_load(runs, 1) is None
    assert find_knee([at_rate(100, in_time=0.5), at_rate(200)]) is None


@pytest.mark.parametrize("runs", [[Run(1)], closed(0.004, 9e5), [at_rate(1, p50=0.01), at_rate(9, p50=6e4)]], ids=len)
def test_any_sweep_is_drawn_inside_the_picture(runs):
    picture = ElementTree.fromstring(draw("<\x00&", runs, runs[0], 0.05))
    dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in picture.findall("{*}circle")]
    assert len(dots) >= len(runs) and all(0 < x < 920 and 0 < y < 400 for x, y in dots)


def search(measure, written, space=Space([1, 2, 4, 8, 16], [1, 2, 4], [0, 1000, 5000])):  # noqa: B008
    trials, setting = [], written
    while setting:
        trials.append(Trial(setting, *measure(*setting)))
        setting = next_setting(space, trials)
    return best_of(trials).setting, [trial.setting for trial in trials]


def test_the_search_comes_back_to_batch_sizes_once_a_window_makes_them_pay():
    def measure(size, instances, window):
        return 100 * min(size, 8 if window == 1000 else 3 if window == 5000 else 2.5) * min(instances, 2), 20.0

    best, tried = search(measure, Setting(1, 1, None))
    assert best == Setting(8, 2, 1000) and len(set(tried)) == len(tried) < 25


def test_noise_does_not_beat_what_is_written_but_fewer_instances_do():
    assert search(lambda size, *_: (100 + size / 4, 20 - size / 8), Setting(4, 1, 0))[0] == Setting(4, 1, 0)
    assert search(lambda *_: (100, 20), Setting(4, 4, 0))[0] == Setting(4, 1, 0)


def test_while_nothing_keeps_the_target_the_search_follows_the_lowest_latency():
    def measure(size, instances, _):
        return (50, 9.0) if (size, instances) == (16, 4) else (0, 1000 / size / instances)

    assert search(measure, Setting(1, 1, 0))[0] == Setting(16, 4, 0)


def test_a_model_without_batches_has_only_its_instances_tried():
    assert search(lambda *_: (0, None), Setting(0, 1, None))[1] == [Setting(0, count, None) for count in (1, 2, 4)]


def test_rates_that_cannot_win_are_not_tried_and_an_error_misses_the_target():
    assert rates_to_try(1000, 0) == [900, 800, 650, 500, 300, 150]
    assert rates_to_try(1000, 820) == [900, 800] and rates_to_try(500, 820) == rates_to_try(0, 0) == []
    run = {"answered": 99, "latency_ms": {"p99": 50}}
    assert keeps(Run(requests=99, **run), 0.05) and not keeps(Run(requests=99, **run), 0.049)
    assert not keeps(Run(requests=100, **run), 0.05) and not keeps(Run(), 0.05)


def test_the_printed_lines_are_those_that_were_tried_and_keep_the_rest_of_their_fields():
    written = """\ufeffbackend: "python"\r\nmax_batch_size: 4 instance_group { kind: KIND_GPU gpus: [ 1 ] }
    dynamic_batching { preferred_batch_size: [ 4 ] preserve_ordering: true }""".encode()
    lines = config_lines(written, Setting(16, 2, 500))
    assert lines == [
        "max_batch_size: 16",
        "dynamic_batching { max_queue_delay_microseconds: 500 preserve_ordering: true }",
        "instance_group { count: 2 gpus: 1 kind: KIND_GPU }",
    ]
    tried, printed = whole_config(written, Setting(16, 2, 500)), "\n".join(['backend: "python"', *lines])
    assert parse_config(tried.encode(), "")[0] == parse_config(printed.encode(), "")[0]
    assert "max_batch_size" in parse_config(whole_config(b"max_batch_size: 0", Setting(0, 2, None)).encode(), "")[1]
    assert config_lines(b"", Setting(8, 1, 0))[1] == "dynamic_batching { }"
