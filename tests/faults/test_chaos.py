"""Short chaos runs, and proof that their checkers see what they look for."""

import random
import signal
from collections import Counter

import pytest
import redis
from chaos import checker, eviction, jobs
from chaos.callers import Callers
from chaos.fleet import Episode, Fleet, send_signal
from chaos.job_callers import Job, Load
from chaos.run import run, settled_counts

from support.waiting import until


@pytest.mark.timeout(600)
async def test_every_fault_in_turn_loses_crosses_and_leaks_nothing(cluster):
    problems, report = await run(cluster, seed=1, requests=0, rounds=1, enough=10_000)
    print(report)
    assert problems[:10] == []


@pytest.mark.timeout(600)
async def test_jobs_end_once_through_kills_and_the_storage_empties(cluster):
    faults = ["kill gateway", "kill nats", "kill instance"]
    # The only large job ends before the first fault, since what a crash leaves of one is kept for 90 s.
    load = Load(most_open=60, large_every=10**9, has_batches=False)
    problems, report = await jobs.run(cluster, seed=1, jobs=100, rounds=1, retention=3, load=load, faults=faults)
    print(report)
    # On a busy machine, so short a retention can pass before a caller's next look.
    assert [problem for problem in problems if not problem.startswith("unseen")][:10] == []


@pytest.mark.timeout(600)
async def test_models_are_evicted_through_kills_and_every_request_ends(cluster):
    faults = ["kill instance", "kill template", "kill everything"]
    # A request waits for many loads, which a busy machine makes slow.
    problems, report = await eviction.run(cluster, seed=1, rounds=1, faults=faults, timeout=240)
    print(report)
    assert problems[:10] == []


def test_the_checks_of_jobs_catch_each_broken_promise():
    def kinds(changes, ends=(("succeeded", 1, 2),), runs=(1,), episodes=(), other_ids=()):
        good = {"ids": {"a"}, "accepted_at": 1, "code": 200, "status": "succeeded", "got": 6, "read_at": 2}
        made = [Job(5, "plain", "ann", 0, **good | changes)]
        problems = [
            *jobs.check_results(made, retention=10),
            *jobs.check_ends(made, dict.fromkeys([*made[0].ids, *other_ids], ends)),
            *jobs.check_runs(made, {5: runs}, episodes),
        ]
        return [problem.partition(":")[0] for problem in problems]

    assert kinds({}) == kinds({}, runs=(1, 3), episodes=[Episode("kill gateway", 2, 4)]) == []
    assert kinds({"got": 7}) == ["wrong"] and kinds({"ids": set()}) == ["refused"]
    assert kinds({"ids": {"a", "b"}}) == ["accepted twice"] and kinds({}, other_ids="b") == ["unknown job"]
    assert kinds({"code": 404, "status": ""}) == ["lost"] and kinds({"code": 202, "status": ""}) == ["stuck"]
    assert kinds({}, ends=[("succeeded", 1, 2), ("succeeded", 1, 3)]) == ["ended twice"]
    assert kinds({}, ends=[("cancelled", 1, 2)]) == ["ended twice"]
    assert kinds({"cancelled_unstarted_at": 1}) == ["ran though cancelled"]
    assert kinds({}, runs=(1, 3), episodes=[Episode("kill redis", 2, 4)]) == ["ran again without cause"]


async def test_the_checker_catches_a_planted_loss_a_wrong_answer_a_miscount_and_a_leak(cluster):
    fleet = Fleet(cluster)
    callers = Callers(fleet, random.Random(1), timeout=2)
    workers = [process for worker in fleet.parts["worker"] for process in worker.descendants()]
    send_signal(workers, signal.SIGKILL)
    send_signal(fleet.parts["worker"], signal.SIGSTOP)
    async with cluster.producer() as producer, callers.calling(ways=["nats"]):
        await until(lambda: cluster.depth("quick") == 8)
        stream = producer.connection.jetstream()
        await stream.delete_msg("inferfleet_quick", (await stream.stream_info("inferfleet_quick")).state.last_seq)
        send_signal(fleet.parts["worker"], signal.SIGCONT)
        await until(lambda: any(outcome.got for outcome in callers.outcomes))
    assert sum(p.startswith("unanswered") and "SILENCE" in p for p in checker.check_answers(callers.outcomes, [])) == 1

    answered = [outcome for outcome in callers.outcomes if not outcome.error]
    answered[0].got += 1
    assert [problem.partition(":")[0] for problem in checker.check_answers(answered, [])] == ["wrong"]
    counted = await settled_counts(cluster)
    counted["quick"] = len(answered) + 1
    assert len(list(checker.check_counters(counted, answered, 0))) == 1
    crossed = Counter({("cy", "quick"): len(answered), ("ann", "quick"): 1})
    assert ["'ann'" in problem for problem in checker.check_usage(crossed, answered, 1)] == [True]
    fleet.wait_until_whole()
    with redis.Redis(port=cluster.redis_port) as store:
        store.set("planted", 1)
    (leak,) = checker.check_leaks(fleet, patience=2)
    assert leak.startswith("leaked keys") and "planted" in leak
