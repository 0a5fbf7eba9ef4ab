import pytest

from inferfleet.scheduler.breaker import DID_NOT_LOAD, DIED, RAISED, Breaker
from inferfleet.schemas.catalog import CRASHES_ALLOWED


def after(failures_by_time):
    breaker = Breaker()
    for now, failures in failures_by_time.items():
        breaker.observe(now, 0, failures)
    return breaker


def tripped_at_5():
    return after(dict.fromkeys(range(6), 2 * RAISED))


@pytest.mark.parametrize("failures", [2 * RAISED, 2 * DIED, DID_NOT_LOAD])
def test_it_trips_after_five_seconds_of_nothing_but_failure(failures):
    breaker = after(dict.fromkeys(range(5), failures))
    assert breaker.is_failing and not breaker.is_open(4)
    breaker.observe(5, 0, failures)
    assert breaker.has_tripped and breaker.is_open(5)


def test_a_burst_does_not_trip_it():
    assert not after({0: 1000 * RAISED, 1: 1000 * RAISED, 6: 0}).has_tripped


def test_three_poison_requests_do_not_trip_it():
    assert not after({10 * n: DIED for n in range(3 * CRASHES_ALLOWED)}).has_tripped


def test_a_model_that_serves_some_is_not_failing():
    breaker = Breaker()
    for now in range(100):
        breaker.observe(now, 1, 100 * RAISED)
    assert not breaker.is_failing and not breaker.has_tripped


def test_on_trial_one_failure_opens_it_again():
    breaker = tripped_at_5()
    assert breaker.is_open(6.9) and not breaker.is_open(7) and breaker.has_tripped
    breaker.observe(8, 0, RAISED)
    assert breaker.is_open(8)


def test_on_trial_one_success_closes_it():
    breaker = tripped_at_5()
    breaker.observe(8, 1, 0)
    breaker.observe(9, 0, RAISED)
    assert not breaker.has_tripped and not breaker.is_open(9)


def test_old_failures_are_forgotten():
    assert not after({61 * n: 9 * RAISED for n in range(10)}).has_tripped
    breaker = tripped_at_5()
    breaker.observe(66, 0, 0)
    assert not breaker.has_tripped
