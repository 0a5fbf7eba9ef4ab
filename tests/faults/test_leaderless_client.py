"""The Python client, while no leader makes queues for sleeping models."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from inferfleet.client import AsyncClient, InferenceError
from support.models import Puppet
from support.waiting import PATIENCE, until

PERMISSIONS = Path(__file__).parents[2] / "deploy" / "nats" / "permissions.conf"
X = {"x": np.float32([[1]])}


async def test_a_model_without_a_queue_is_waited_for_and_a_missing_one_is_not(cluster, monkeypatch):
    Puppet(cluster.repository)
    for user in ("FLEET", "ALICE", "BOB"):
        monkeypatch.setenv(f"NATS_{user}_PASSWORD", "s3cret")
    cluster.nats("-c", PERMISSIONS)
    (cluster.folder / "password").write_text("s3cret")
    login = ("--nats-user=fleet", "--nats-password-file", cluster.folder / "password")
    leader, gateway = cluster.scheduler("--max-idle-queues", 0, *login), cluster.gateway(*login)
    await until(lambda: leader.events("scheduler is ready") and gateway.events("gateway is ready"))
    await until(lambda: cluster.get("/v2/models/puppet/config").status == 200)
    leader.kill()
    options = {"password": "s3cret", "connect_timeout": PATIENCE}
    async with (
        AsyncClient(cluster.nats_url, user="fleet", **options) as direct,
        AsyncClient(cluster.nats_url, user="alice", inbox_prefix="_INBOX.producer.alice", **options) as checked,
    ):
        waiting = [asyncio.create_task(client.infer("puppet", X)) for client in (direct, direct, checked)]
        for client in (direct, checked):
            with pytest.raises(InferenceError, match="absent") as raised:
                await client.infer("absent", X)
            assert raised.value.code == "NOT_FOUND"
        cluster.worker(*login)
        assert [result["y"].item() for result in await asyncio.gather(*waiting)] == [2, 2, 2]
