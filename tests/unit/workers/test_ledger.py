import mmap

import pytest

from inferfleet.runtime.telemetry import stats
from inferfleet.workers.ledger import Holdings, Ledger


@pytest.fixture
def ledger():
    ledger = Ledger.create()
    yield ledger
    ledger.close()


def test_a_new_ledger_holds_nothing(ledger):
    assert ledger.read().everything == []


def test_another_mapping_sees_the_latest_holdings_and_counters(ledger):
    instance = Ledger(ledger.descriptor)
    for holdings in (Holdings(["a" * 99], ["b", "c"], ["d"]), Holdings([], ["c"], []), Holdings(["c"], [], ["e"])):
        instance.write(holdings)
        assert ledger.read() == holdings
    instance.stats.row[stats.SUCCESSES] += 3
    assert ledger.stats.row[stats.SUCCESSES] == 3


def test_a_write_that_is_torn_leaves_the_one_before_it_whole(ledger):
    ledger.write(Holdings(["older"], [], []))
    ledger.write(Holdings(["latest"], [], []))
    with mmap.mmap(ledger.descriptor, 0) as memory:
        # The next write would go over the older page.
        memory[memory.find(b"older")] = 0
    assert ledger.read().running == ["latest"]


def test_holdings_too_large_for_a_page_leave_the_last_ones_readable(ledger):
    ledger.write(Holdings(["a"], [], []))
    ledger.write(Holdings(["b" * (5 << 20)], [], []))
    assert ledger.read().running == ["a"]
