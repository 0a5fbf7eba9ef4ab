"""What needs no broker of usage: its query, a member's book, the views of keys, and the doctor's sentence."""

from datetime import date, timedelta
from types import SimpleNamespace

import msgpack
import pytest

from inferfleet.gateway.usage import parse_query
from inferfleet.runtime.telemetry import usage_book
from inferfleet.runtime.telemetry.recorder import QUEUED, QUEUED_BY
from inferfleet.runtime.telemetry.survey import Snapshot
from inferfleet.runtime.telemetry.usage_store import ROWS_A_PAGE
from inferfleet.scheduler.diagnosis import diagnose
from inferfleet.scheduler.status.summary import summarise
from inferfleet.scheduler.status.views import only_models
from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.schemas.fleet.usage import UsageEntry
from inferfleet.schemas.wire.names import Names

from ..scheduler.test_diagnosis import Fleet, second_of

TODAY = date(2030, 3, 31)
BACKLOG = second_of(20, 0.05, queue=1.0)


@pytest.mark.parametrize(
    ("query", "first", "last"),
    [
        ("", "2030-03-02", "2030-03-31"),
        ("first_day=2030-03-31", "2030-03-31", "2030-03-31"),
        ("last_day=2030-01-30", "2030-01-01", "2030-01-30"),
        ("last_day=2029-12-23", "2029-12-22", "2029-12-23"),
        ("first_day=2030-03-01&last_day=9999-12-31", "2030-03-01", "9999-12-31"),
    ],
)
def test_a_period_has_both_its_days(query, first, last):
    assert tuple(map(str, parse_query(query, TODAY)[:2])) == (first, last)


def test_names_in_a_query_are_decoded_and_the_empty_tenant_is_one():
    assert parse_query("tenant=&model=org%2Fname", TODAY)[2:] == ("", "org/name")


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("since=1", "unknown query parameter 'since'"),
        ("model=a&model=b", "'model' twice"),
        ("first_day=20300301", "YYYY-MM-DD"),
        ("last_day=2030-02-30", "YYYY-MM-DD"),
        ("first_day=", "YYYY-MM-DD"),
        ("first_day=2030-03-02&last_day=2030-03-01", "after 'last_day'"),
        ("first_day=2029-12-21", "from 2029-12-22 on"),
        ("last_day=0001-01-01", "kept for 100 days"),
    ],
)
def test_a_wrong_query_says_what_is_wrong(query, words):
    with pytest.raises(InferenceError, match=words) as refusal:
        parse_query(query, TODAY)
    assert refusal.value.code is Code.INVALID_ARGUMENT


class Broker:
    """Keeps the latest message of each subject, and says that it has no earlier one to remove."""

    names, is_connected, epoch, used_streams = Names(), True, 0, {}

    def __init__(self):
        self.pages, self.writes, self.loses_answers = {}, 0, False

    async def request(self, subject, data, _timeout):
        if subject.startswith("$JS.API."):
            return SimpleNamespace(data=b'{"state": {"messages": 0}}')
        self.pages[subject], self.writes = msgpack.unpackb(data)["rows"], self.writes + 1
        if self.loses_answers:
            raise TimeoutError
        return SimpleNamespace(data=b'{"seq": 1}')

    def rows_on(self, day):
        return [row for subject, rows in self.pages.items() if f".{day}." in subject for row in rows]


@pytest.fixture
def book(monkeypatch):
    monkeypatch.setattr(usage_book, "today", lambda: TODAY)
    return usage_book.UsageBook(broker := Broker(), "member"), broker


async def test_a_write_that_is_repeated_counts_nothing_twice(book):
    book, broker = book
    book.add("m", 1, [("ann", [2, 0, 0.5, 7, 3])])
    broker.loses_answers = True
    assert not await book.store()
    book.count_failure("m", 2, "ann")
    broker.loses_answers = False
    assert await book.store() and await book.store()
    assert broker.rows_on(TODAY) == [["ann", "m", 3, 1, 0.5, 7, 3]] and broker.writes == 2


async def test_each_day_has_its_own_pages_even_if_the_clock_goes_back(book, monkeypatch):
    book, broker = book
    for day in (TODAY, tomorrow := TODAY + timedelta(1), TODAY):
        monkeypatch.setattr(usage_book, "today", lambda day=day: day)
        book.count_failure("m", 1, "ann")
    await book.store()
    assert [sum(row[2] for row in broker.rows_on(day)) for day in (TODAY, tomorrow)] == [2, 1]


async def test_only_the_page_that_changed_is_written_and_shared_calls_take_one_row(book):
    book, broker = book
    for number in range(ROWS_A_PAGE):
        book.count_failure("m", 1, f"tenant-{number}")
        book.count_failure("m", 1, f"shared {number}")
    await book.store()
    book.count_failure("m", 1, "tenant-0")
    await book.store()
    assert (len(broker.rows_on(TODAY)), len(broker.pages), broker.writes) == (ROWS_A_PAGE + 1, 2, 3)


@pytest.mark.parametrize(("own", "is_named"), [(19, True), (10, False)])
def test_the_doctor_names_a_tenant_that_has_most_of_a_backlog(own, is_named):
    (finding,) = diagnose(Fleet().model(BACKLOG, gauges={QUEUED: 20, QUEUED_BY + "ann": own}).history)
    assert ("Tenant 'ann' sent 95%" in finding.evidence) == ("max_concurrent" in finding.remedy) == is_named


def test_a_summary_for_some_models_names_no_other():
    history = Fleet().model(BACKLOG).spikes([55.0]).model(BACKLOG, "secret").history
    usage = [UsageEntry("ann", model, 1, 0, 1.0, 0, 0) for model in ("secret", "m")]
    whole = summarise("ns", history, Snapshot(history.view), {}, usage)
    part = only_models(whole, lambda model: model == "m")
    assert "secret" in str(whole.findings) and "secret" not in str(part)
    assert len(part.models) == len(part.usage) == len(part.findings) == len(part.slowest) == 1
