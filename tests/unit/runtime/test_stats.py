from hypothesis import given
from hypothesis import strategies as st

from inferfleet.runtime.telemetry import stats
from inferfleet.runtime.telemetry.stats import ModelStats


@given(st.lists(st.integers(-5, 10**9) | st.sampled_from(stats.STAGES["queue"][0]).map(int)))
def test_values_are_counted_together_as_they_are_one_by_one(values):
    together, one_by_one = ModelStats(), ModelStats()
    together.observe_all(stats.STAGES["queue"], values)
    for value in values:
        one_by_one.observe(stats.STAGES["queue"], value)
    assert together.used_slots() == one_by_one.used_slots()
