"""Which instances a worker loads and evicts, by example and in simulation."""

import random
import statistics

import pytest

from inferfleet.scheduler.policy.memory.demand import Need, Phase, Pool, Resident, Use, Waiter
from inferfleet.scheduler.policy.memory.homes import Home, in_order, needs_another
from inferfleet.scheduler.policy.memory.residency import Shortage, plan
from support.residency import Model, Worker, bursty, cyclic, lru, mixed_models, skewed

NOW = 1000.0


def loaded(name, size, *, used=60.0, gap=60.0, stay=100.0, load=0.1, phase=Phase.SERVING, **rest):
    """It was last used `used` seconds ago, and has been here for `stay`."""
    sizes = size if isinstance(size, dict) else {"host": size}
    return Resident(name, sizes, load, Use(NOW - used, gap, gap, 4), NOW - stay, phase, **rest)


def busy(name, size, **rest):
    return loaded(name, size, used=0, gap=0.01, is_working=True, **rest)


def wanted(name, size, *, waited=0.0, peak=None, **rest):
    sizes = size if isinstance(size, dict) else {"host": size}
    return Waiter(name, sizes, {"host": peak} if peak else sizes, 0.1, NOW - waited, **rest)


def decide(residents, waiters, limit=1000, most_loads=3, **more_pools):
    steps = plan(residents, waiters, {"host": Pool(100, 100, limit), **more_pools}, most_loads, NOW)
    return {verb: [entry.model for entry in entries] for verb, entries in vars(steps).items() if entries}


def test_room_is_made_for_the_peak_of_a_load_before_it_starts():
    assert decide([loaded("a", 50)], [wanted("b", 40)]) == {"load": ["b"]}
    assert decide([loaded("a", 50)], [wanted("b", 40, peak=60)]) == {"evict": ["a"]}
    assert decide([loaded("a", 50, phase=Phase.LEAVING), loaded("c", 10)], [wanted("b", 60)]) == {}
    assert decide([], [wanted("b", 90, peak=180)]) == {"load": ["b"]}


def test_what_goes_is_seldom_called_quick_to_load_or_large_and_no_more_than_is_needed():
    for kept, gone in [({"gap": 70}, {"gap": 900}), ({"load": 5}, {}), ({}, {"is_spare": True, "used": 1, "gap": 1})]:
        assert decide([loaded("kept", 40, **kept), loaded("gone", 40, **gone)], [wanted("x", 40)]) == {
            "evict": ["gone"]
        }
    assert decide([loaded("small", 10, gap=9000), loaded("large", 80)], [wanted("x", 60)]) == {"evict": ["large"]}


def test_each_gpu_is_a_pool_of_its_own():
    gpus = {"gpu0": Pool(10, 10, 10), "gpu1": Pool(10, 10, 10)}
    residents = [loaded("cpu", 5, gap=9000), loaded("a", {"host": 5, "gpu0": 8}), loaded("b", {"host": 5, "gpu1": 8})]
    assert decide(residents, [wanted("c", {"host": 5, "gpu1": 8})], **gpus) == {"evict": ["b"]}


def test_a_busy_model_has_its_turn_which_a_deadline_shortens():
    assert decide([busy("a", 80, stay=1)], [wanted("b", 80, waited=1)]) == {}
    assert decide([busy("a", 80, stay=3)], [wanted("b", 80, waited=0.1)]) == {}
    assert decide([busy("a", 80, stay=3)], [wanted("b", 80, waited=1)]) == {"evict": ["a"]}
    assert decide([busy("a", 80, stay=1)], [wanted("b", 80, waited=1, deadline=NOW + 1)]) == {"evict": ["a"]}


def test_the_longest_backlog_loads_first_until_another_has_waited_too_long():
    waiters = [wanted("one", 10, waited=0.2), wanted("many", 10, backlog=30)]
    assert decide([], waiters, most_loads=1) == {"load": ["many"]}
    assert decide([], [*waiters, wanted("old", 10, waited=1)], most_loads=1) == {"load": ["old"]}
    # Small models do not keep taking the room that a large one waits for.
    assert decide([busy("a", 60, stay=1)], [wanted("large", 90, waited=1), wanted("small", 10)]) == {}


def test_a_model_that_cannot_fit_is_refused_with_both_figures_and_an_estimate_is_tried():
    pools = {"host": Pool(100, 100, 1000)}
    for residents, available, beside in [([], 100, []), ([loaded("pin", 30, is_pinned=True)], 70, ["pin"])]:
        steps = plan(residents, [waiter := wanted("big", available + 1)], pools, 3, NOW)
        assert steps.refuse == {waiter: Shortage("host", available + 1, available, beside)}
    assert decide([], [wanted("big", 500, is_measured=False)]) == {"load": ["big"]}


def test_a_sequence_or_stream_closes_its_model_without_keeping_others_out():
    held = loaded("held", 60, is_held=True)
    assert decide([held], [wanted("b", 60, waited=5), wanted("c", 30)]) == {"load": ["c"], "close": ["held"]}
    # Its own callers get their turn too.
    assert decide([held], [wanted("b", 60, waited=16.5)]) == {}


def test_a_model_that_streams_is_closed_for_a_deadline_and_when_it_has_only_background_work():
    live, jobs = busy("live", 60, load=20, is_held=True), loaded("jobs", 60, used=900, load=20, is_held=True)
    jobs.is_working = True
    assert decide([live], [wanted("b", 60, waited=5)]) == {}
    assert decide([live], [wanted("b", 60, waited=5, deadline=NOW + 4)]) == {"close": ["live"]}
    assert decide([jobs], [wanted("b", 60, waited=5)]) == {"close": ["jobs"]}
    # Jobs take turns with each other, and close nothing that live callers use.
    job = wanted("job", 60, waited=5, need=Need.BACKGROUND)
    assert decide([jobs], [job]) == {}
    live.since = jobs.since = NOW - 300
    assert decide([jobs], [job]) == {"close": ["jobs"]}
    assert decide([live], [job]) == decide([loaded("paused_sequence", 60, is_held=True)], [job]) == {}


def test_background_work_takes_only_what_live_callers_have_left():
    job = wanted("job", 80, waited=100, need=Need.BACKGROUND)
    assert decide([loaded("live", 80, used=3)], [job]) == {}
    assert decide([loaded("unused", 80)], [job]) == {"evict": ["unused"]}
    assert decide([loaded("job", 80, stay=0.1, is_working=True)], [wanted("live", 80)]) == {"evict": ["job"]}


def test_a_configured_instance_takes_only_free_memory_and_loads_of_unknown_size_keep_a_margin():
    assert decide([loaded("a", 80)], [wanted("b", 40, need=Need.SPARE, backlog=0)]) == {"decline": ["b"]}
    unknown = [wanted(name, 10, is_measured=False, is_unknown=True) for name in "abcdefgh"]
    assert decide([], unknown, most_loads=8) == {"load": ["a", "b", "c"]}


def test_growth_evicts_idle_models_and_then_ends_the_youngest_loads():
    assert decide([busy("grown", 70), loaded("idle", 40)], []) == {"evict": ["idle"]}
    loads = [loaded(name, 60, stay=stay, phase=Phase.LOADING) for name, stay in [("old", 2), ("young", 1)]]
    assert decide(loads, []) == {"abort": ["young"]}
    assert decide([loaded("huge", 201, phase=Phase.LOADING)], []) == {"abort": ["huge"]}


def test_a_pinned_model_goes_only_if_it_proves_too_large_as_it_loads():
    old = loaded("old", 60, is_pinned=True)
    assert decide([old, loaded("new", 60, stay=0, is_pinned=True)], []) == {"evict": ["new"]}
    assert decide([old, loaded("grown", 60, is_pinned=True)], [wanted("a", 5, is_measured=False)]) == {}


def test_a_callee_exceeds_the_budget_and_is_refused_only_beyond_the_machine():
    caller, callee = busy("caller", 70, calls={"callee"}), wanted("callee", 70)
    assert decide([caller], [callee]) == {"load": ["callee"]}
    assert decide([caller, busy("callee", 70)], []) == {}
    assert decide([caller], [callee], limit=120) == {"refuse": ["callee"]}
    callers = [busy(name, 45, stay=stay, calls={"callee"}) for name, stay in [("old", 2), ("young", 1)]]
    assert decide(callers, [wanted("callee", 50)], limit=100) == {"abort": ["young"]}


def test_a_callee_does_not_wait_for_a_stream_or_sequence_that_waits_for_it():
    held, callee = loaded("held", 60, is_held=True), wanted("callee", 70, waited=5, deadline=NOW + 20)
    pipeline = busy("pipeline", 5, calls={"held", "callee"})
    assert decide([pipeline, held], [callee]) == {"load": ["callee"]}
    assert decide([pipeline, held, busy("callee", 70)], []) == {}
    # One that may be another caller's is waited for, but not until the deadline.
    pipeline.calls = {"callee"}
    assert decide([pipeline, held], [callee]) == {"close": ["held"]}
    assert decide([pipeline, held], [wanted("callee", 70, waited=20, deadline=NOW + 5)]) == {"load": ["callee"]}


def test_a_step_without_room_is_declined_though_its_ensemble_is_loading():
    step = wanted("step", 40, need=Need.SPARE, backlog=0)
    assert decide([loaded("a", 70), loaded("b", 9, phase=Phase.LOADING)], [step]) == {}
    assert decide([loaded("a", 70), loaded("b", 9, phase=Phase.LOADING, calls={"step"})], [step]) == {
        "decline": ["step"]
    }


@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_within_the_memory_whatever_the_models_hold_or_call(seed):
    rng, models = random.Random(seed), []
    for number in range(rng.randint(2, 8)):
        calls = rng.choice(["", "", str(rng.randrange(number))]) if number and seed % 2 else ""
        times = rng.choice([0.02, 0.3]), rng.choice([0.002, 0.05, 0.4])
        size = rng.randint(5, 70)
        models.append(Model(str(number), size, *times, calls, rng.random() < 0.25, size < 12))
    trace = sorted((rng.uniform(0, 4), rng.choice(models).name) for _ in range(40))
    worker = Worker(models, 100, limit=rng.choice([100, 130, 1000]))
    assert worker.run(trace, until=300)
    assert worker.peak <= (worker.pool.limit if seed % 2 else 100)
    assert not worker.refused or seed % 2 or sum(model.size for model in models if model.is_pinned) + 70 > 100


@pytest.mark.parametrize("streams", [False, True])
def test_no_model_starves_beside_one_that_is_always_busy(streams):
    models = [Model("hog", 80, 0.1, 1.0 if streams else 0.11, streams=streams), Model("rare", 80, 0.1)]
    worker = Worker(models, 100)
    worker.run([(n / 10, "hog") for n in range(200)] + [(1.0, "rare")], until=5)
    assert not models[1].queue and worker.loads == 3


def test_backlogs_that_do_not_fit_together_cost_one_load_each():
    worker = Worker([Model(name, 80, 0.1, 0.05) for name in "abc"], 100)
    assert worker.run([(n / 1000, "abc"[n % 3]) for n in range(90)]) and worker.loads == 3


@pytest.mark.parametrize(("trace", "share"), [(skewed, 0.85), (bursty, 1.05), (cyclic, 0.5)])
def test_callers_wait_less_than_under_lru(trace, share):
    waits = []
    for policy in (plan, lru):
        worker = Worker(mixed_models(0, 45), 400, policy)
        assert worker.run(trace(0, 45, 40))
        waits.append(statistics.fmean(worker.latencies))
    assert waits[0] < share * waits[1]


def test_a_model_goes_to_a_worker_with_room_then_with_its_files_and_models_spread():
    assert in_order("m", [Home("full", False, True), Home("bare"), Home("files", True, True)]) == [
        "files",
        "bare",
        "full",
    ]
    firsts = [in_order(str(model), map(Home, "abc"))[0] for model in range(300)]
    assert min(map(firsts.count, "abc")) > 70
    assert all(in_order(str(n), map(Home, "ab"))[0] == first for n, first in enumerate(firsts) if first != "c")


def test_another_worker_joins_only_for_a_backlog_beyond_the_first_ones_capacity():
    assert needs_another(20, 1, 50.0, 10.0)
    assert not needs_another(1, 1, 10.0, 10.0) and not needs_another(20, 1, 50.0, 1000.0)


def test_others_make_way_for_an_idle_model_that_has_grown_and_still_fits():
    grown, tiny = loaded("grown", 90, used=1, growth=50), [loaded(name, 6, used=2, gap=2, growth=1) for name in "abc"]
    assert decide([grown, *tiny], []) == {"evict": ["a", "b"]}
    assert decide([grown, busy("busy", 20)], []) == {"evict": ["grown"]}
