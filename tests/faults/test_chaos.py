"""A short chaos run, and proof that its checker sees what it looks for."""

import random
import signal
from collections import Counter

import pytest
import redis
from chaos import checker
from chaos.callers import Callers
from chaos.fleet import Fleet, send_signal
from chaos.run import run, settled_counts

from support.waiting import until


@pytest.mark.timeout(600)
async def test_every_fault_in_turn_loses_crosses_and_leaks_nothing(cluster):
    problems, report = await run(cluster, seed=1, requests=100_000, rounds=1, enough=100_000)
    print(report)
    assert problems[:10] == []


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
