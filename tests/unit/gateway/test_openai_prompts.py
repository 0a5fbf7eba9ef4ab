"""When a gateway asks an instance how long a prompt is, and what it does with no answer."""

import asyncio
from types import SimpleNamespace

import msgpack
import pytest

from inferfleet.gateway.prompts import refuse_if_too_long
from inferfleet.runtime.nats.bus import Bus
from inferfleet.runtime.settings import Settings
from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.fleet.catalog import ModelSpec
from inferfleet.schemas.wire.chat import Chat
from inferfleet.schemas.wire.generation import MAX_LENGTH, Generation, Task
from inferfleet.schemas.wire.names import Lane, Names
from inferfleet.schemas.wire.sampling import Sampling

TARGET = SimpleNamespace(
    spec=ModelSpec("a.b", [1, 2]), lane=Lane(), config={"parameters": {MAX_LENGTH: {"string_value": "1000"}}}
)


async def test_only_a_prompt_that_may_be_too_long_is_counted_and_no_count_lets_it_through(cluster, monkeypatch):
    monkeypatch.setattr("inferfleet.gateway.prompts._COUNT_SECONDS", 0.3)
    cluster.nats()
    bus, asked, answers = Bus(Settings(nats_url=cluster.nats_url), "test"), [], []
    await asyncio.wait_for(bus.connect(), 30)

    def count(message):
        asked.append(msgpack.unpackb(message.data)["prompt"])
        if answers:
            bus.send(message.reply, msgpack.packb(answers.pop(0)))

    def check(*prompts):
        return refuse_if_too_long(bus, TARGET, [Generation(prompt) for prompt in prompts])

    # No instance runs yet.
    await check("x" * 2000)
    await bus.subscribe("inferfleet.fleet.count-tokens.a~2Eb.2", count)
    await check("x" * 900, [1] * 999, [{"role": "user", "content": "hi"}], "x" * bus.max_payload)
    with pytest.raises(InferenceError, match="has 1000 tokens"):
        await check([1] * 1000)
    assert asked == []
    # After silence it asks about no more of them.
    await check("x" * 2000, "y" * 3000)
    monkeypatch.undo()
    answers += [
        {"tokens": None},
        {"error": {"code": "INTERNAL", "message": "broken"}},
        {"tokens": 999},
        {"tokens": 1001},
    ]
    await check("é" * 500)
    await check("é" * 500)
    with pytest.raises(InferenceError, match="has 1001 tokens"):
        await check("x" * 2000, "y" * 3000)
    assert [prompt[0] for prompt in asked] == list("yééyx")
    await bus.close()


async def test_a_chat_is_counted_with_its_options_and_a_prompt_that_may_fit_is_not_refused():
    asked = []

    async def request(subject, question, seconds):
        asked.append(msgpack.unpackb(question))
        return SimpleNamespace(data=msgpack.packb({"tokens": 1000}))

    bus = SimpleNamespace(max_payload=1 << 20, names=Names(), request=request)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    tools = [{"type": "function", "function": {"name": "f", "description": "x" * 500}}]
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x" * 5000}}]}]
    for generation in (
        Generation(messages),
        Generation(image),
        Generation([1] * 5000, Sampling(truncate_prompt_tokens=-1)),
        Generation("x" * 5000, task=Task.TOKENIZE),
    ):
        await refuse_if_too_long(bus, TARGET, [generation])
    assert asked == []
    with pytest.raises(InferenceError, match="has 1000 tokens"):
        await refuse_if_too_long(
            bus, TARGET, [Generation(messages, Sampling(add_special_tokens=True), chat=Chat(tuple(tools)))]
        )
    assert asked == [{"prompt": messages, "chat": {"tools": tools}, "sampling": {"add_special_tokens": True}}]
