"""What becomes of a waking model whose request another worker has served."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from inferfleet.runtime.queue import queues
from inferfleet.scheduler.policy.memory.demand import Need
from inferfleet.workers.supervisor.instance_group import Demand
from inferfleet.workers.supervisor.memory import waking
from support.waiting import until


@pytest.mark.parametrize(
    ("first", "still_loads"),
    [(Demand.now(Need.SPARE), True), (Demand(Need.LIVE, 0.0, backlog=1), False)],
    ids=["at the worker's start", "for a request"],
)
async def test_it_still_loads_unless_it_woke_for_a_request(monkeypatch, first, still_loads):
    group = SimpleNamespace(demand=first, is_fetching=False)
    group.wake = lambda demand: setattr(group, "demand", demand)
    models = Mock(specs={"m": Mock(versions=[1], config={}, default_timeout=60)})
    models.sleeping, models.group = lambda _: [1], lambda *_: group
    models.wake = lambda _spec, _version, demand: group.wake(demand)
    monkeypatch.setattr(queues, "state_of", AsyncMock(return_value=queues.QueueState()))
    monkeypatch.setattr(waking, "Arrivals", arrivals := Mock())
    waking.Waker(Mock(), models, Mock(), running=lambda *_: 0)
    _, hear = arrivals.call_args.args
    hear("m", True)
    assert group.demand.backlog == 1
    await until(lambda: models.settle.called)
    assert bool(group.demand) == still_loads
