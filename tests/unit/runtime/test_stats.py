import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.runtime.telemetry import stats
from inferfleet.runtime.telemetry.stats import BY_BATCH_SIZE, ModelStats, aligned


@given(st.lists(st.integers(-5, 10**9) | st.sampled_from(stats.STAGES["queue"][0]).map(int)))
def test_values_are_counted_together_as_they_are_one_by_one(values):
    together, one_by_one = ModelStats(), ModelStats()
    together.observe_all(stats.STAGES["queue"], values)
    for value in values:
        one_by_one.observe(stats.STAGES["queue"], value)
    assert together.used_slots() == one_by_one.used_slots()


@pytest.mark.parametrize("more_counters", [-9, 0, 3])
def test_a_row_of_a_release_with_other_counters_keeps_its_batch_sizes(more_counters):
    ours = ModelStats()
    ours.count_batch(2, 10, 20, 30)
    row, counters = ours.used_slots(), BY_BATCH_SIZE + more_counters
    theirs = (row[:BY_BATCH_SIZE] + [7] * 3)[:counters] + row[BY_BATCH_SIZE:]
    assert aligned(theirs, counters) == row
