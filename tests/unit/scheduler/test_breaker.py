import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.scheduler.policy.breaker import Breaker

DURATIONS = st.floats(0, 1000)


class Instance:
    """Runs one process after another, with the pauses that its breaker asks for."""

    def __init__(self):
        self.breaker, self.now = Breaker(), 0.0

    def live(self, loading, loaded_for=None, ran_requests=False):
        started = self.now + self.breaker.pause
        self.now = started + loading + (loaded_for or 0)
        loaded_at = None if loaded_for is None else started + loading
        self.breaker.note_end(started, self.now, loaded_at=loaded_at, ran_requests=ran_requests)
        return self.breaker.is_open


@given(st.lists(st.tuples(DURATIONS, DURATIONS)))
def test_requests_that_kill_neither_open_it_nor_slow_restarts(lives):
    instance = Instance()
    for loading, loaded_for in lives:
        assert not instance.live(loading, loaded_for, ran_requests=True)
        assert instance.breaker.pause == 0.1


@given(st.lists(st.tuples(DURATIONS, st.none() | st.floats(0, 9)), min_size=7, max_size=30))
def test_failures_that_no_request_explains_open_it_and_keep_it_open(lives):
    instance = Instance()
    states = [instance.live(*life) for life in lives]
    assert states[-1] and states == sorted(states)
    assert 6 < instance.breaker.pause <= 10


@pytest.mark.parametrize("sound_life", [(1, 0.1, True), (1, 11, False)])
def test_a_process_that_ran_requests_or_lasted_closes_it(sound_life):
    instance = Instance()
    assert [instance.live(2) for _ in range(4)] == [False, False, False, True]
    assert not instance.live(*sound_life) and instance.breaker.pause == 0.1
    assert not instance.live(2)


def test_a_burst_of_failed_starts_does_not_open_it():
    instance = Instance()
    assert not any(instance.live(0) for _ in range(6))


def test_one_load_that_hangs_opens_it_and_one_death_after_a_slow_load_does_not():
    assert Instance().live(600)
    assert not Instance().live(600, loaded_for=1)
