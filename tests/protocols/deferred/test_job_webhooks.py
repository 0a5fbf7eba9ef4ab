"""Webhooks of jobs and batches, to servers on loopback."""

import json
import threading

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from support.batch_files import embedding_lines, outcome_of, start_batch
from support.waiting import wait_until

from .fleet import ask, ids_in, seen_by, submit, vectors_in, wait_until_ready


def secret_of(fleet, name="ann"):
    return ask(fleet, "GET", "/v2/webhooks/secret", name=name).json["secret"]


def test_a_webhook_is_signed_for_its_tenant_alone(fleet, client):
    fleet.receiver.answers["/done?a=%2F"] = lambda: (200, {"set-cookie": "of=ann"})
    job = submit(fleet, fleet.receiver.url("/done?a=%2F")).json
    (call,) = fleet.receiver.wait_for("/done?a=%2F")
    event = Webhook(secret_of(fleet)).verify(call.body, call.headers)
    assert (event["type"], event["data"]) == ("job.succeeded", ask(fleet, "GET", f"/v2/jobs/{job['id']}").json)
    with pytest.raises(WebhookVerificationError):
        Webhook(secret_of(fleet, "bob")).verify(call.body, call.headers)
    submit(fleet, fleet.receiver.url("/failed"), "bob", "fail")
    (call,) = fleet.receiver.wait_for("/failed")
    assert json.loads(call.body)["type"] == "job.failed" and "cookie" not in map(str.lower, call.headers)
    batch = start_batch(
        client, embedding_lines(["a"]), extra_headers={"Inferfleet-Webhook": fleet.receiver.url("/batch")}
    )
    call = fleet.receiver.wait_for("/batch")[0]
    event = client.webhooks.unwrap(call.body, call.headers, secret=secret_of(fleet))
    assert (event.type, event.data.id) == ("batch.completed", batch.id)


async def test_a_job_from_nats_calls_its_webhook(fleet):
    async with fleet.client() as client:
        job = await client.jobs.submit("embedder", {"text": [["nats"]]}, webhook=fleet.receiver.url("/nats"))
    event = json.loads(fleet.receiver.wait_for("/nats")[0].body)
    assert (event["type"], event["data"]["id"]) == ("job.succeeded", job.id)


def test_no_other_server_is_called_by_a_url_a_redirect_or_a_proxy(fleet):
    for url in fleet.unlisted.url("/"), f"http://{fleet.receiver.host}@{fleet.unlisted.host}/":
        refusal = submit(fleet, url)
        assert refusal.status == 400 and "Inferfleet-Webhook" in refusal.json["error"]["message"]
    answers = iter([(307, {"location": fleet.unlisted.url("/")}), (410, {})])
    fleet.receiver.answers["/moved"] = lambda: next(answers)
    submit(fleet, fleet.receiver.url("/moved"))
    first, second = fleet.receiver.wait_for("/moved", 2)
    assert first.body == second.body and second.at - first.at >= 1 and not fleet.unlisted.calls


def test_a_slow_receiver_holds_up_no_other(fleet):
    release = threading.Event()
    fleet.slow.answers["/slow"] = lambda: release.wait(120) and (200, {})
    jobs = {submit(fleet, fleet.slow.url("/slow")).json["id"] for _ in range(70)}
    fleet.slow.wait_for("/slow", 64)
    submit(fleet, fleet.receiver.url("/quick")), submit(fleet, fleet.slow.url("/bobs"), "bob")
    fleet.receiver.wait_for("/quick"), fleet.slow.wait_for("/bobs")
    release.set()
    wait_until(lambda: {json.loads(call.body)["data"]["id"] for call in fleet.slow.calls["/slow"]} == jobs, 90)


def test_a_batch_and_webhooks_go_on_after_the_gateway_is_killed_but_not_to_a_host_that_is_no_longer_named(
    fleet, client
):
    for receiver in fleet.receiver, fleet.slow:
        receiver.answers["/later"] = lambda: (503, {})
    jobs = [submit(fleet, receiver.url("/later")).json for receiver in (fleet.receiver, fleet.slow)]
    texts = [f"survivor {'x' * n}" for n in range(150)]
    batch = start_batch(client, embedding_lines(texts) + embedding_lines(["gate kill"], "gated"))
    wait_until(
        lambda: "gate kill" in seen_by(fleet.gated) and fleet.receiver.calls["/later"] and fleet.slow.calls["/later"]
    )
    fleet.process.kill()
    (fleet.gated / "gate kill").touch()
    fleet.process.command[-1] = fleet.receiver.host
    fleet.process.start()
    wait_until_ready(fleet)
    tries, refused_tries = len(fleet.receiver.calls["/later"]), len(fleet.slow.calls["/later"])
    calls = fleet.receiver.wait_for("/later", tries + 1)
    assert {call.headers["webhook-id"] for call in calls} == {f"msg_{jobs[0]['id']}"}
    assert Webhook(secret_of(fleet)).verify(calls[-1].body, calls[-1].headers)["data"]["id"] == jobs[0]["id"]
    _, output, errors = outcome_of(client, batch)
    assert (
        ids_in(output) == [*texts, "gate kill"] and vectors_in(output[:-1]) == [[len(t)] for t in texts] and not errors
    )
    wait_until(lambda: "may not be called" in fleet.process.log, 60)
    assert len(fleet.slow.calls["/later"]) == refused_tries
