"""What an instance asks the broker for."""

import json
from types import SimpleNamespace

import pytest

from inferfleet.scheduler.policy.pulling import Pull, no_wait_pull
from inferfleet.scheduler.repository.model_folder import preview_config
from inferfleet.schemas.wire.names import Lane, Names
from inferfleet.workers.instance.pull_consumer import PullConsumer
from support.models import Puppet


@pytest.mark.parametrize(
    ("window_us", "pull", "expires"), [(0, no_wait_pull(1), False), (0, Pull(1, 2.0), True), (9, no_wait_pull(1), True)]
)
def test_a_short_pull_expires_only_where_it_could_keep_the_turn_from_others(tmp_path, window_us, pull, expires):
    config = f"max_batch_size: 8 dynamic_batching {{ max_queue_delay_microseconds: {window_us} }}"
    spec, sent = preview_config(Puppet(tmp_path, config=config).folder / "config.pbtxt")[0], []
    bus = SimpleNamespace(names=Names("test"), new_inbox=str, send=lambda _, data, __: sent.append(json.loads(data)))
    PullConsumer(bus, spec, Lane(), print, print).pull(pull, 0.0)
    assert [bool(request["expires"]) for request in sent] == [expires]
