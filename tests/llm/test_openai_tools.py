"""Tools and structured output on a real fleet, through unchanged clients.

The model's weights are random, so every schema here is bounded and every call is required.
"""

import json
from typing import Literal

import nats
import pydantic
import pytest

from support.llm.llm_models import tiny_model
from support.models import write_model
from support.waiting import PATIENCE

MODEL = "tiny"
QUESTION = [{"role": "user", "content": "How is the weather?"}]
CHAT = {"model": MODEL, "temperature": 0}


class Weather(pydantic.BaseModel):
    city: Literal["Zürich", "東京"]
    is_metric: bool


class Report(pydantic.BaseModel):
    sky: Literal["clear", "nublado ☁"]
    remark: str = pydantic.Field(max_length=6)


TOOL = {"type": "function", "function": {"name": "Weather", "parameters": Weather.model_json_schema()}}
TOOL["function"]["parameters"]["additionalProperties"] = False
FORMAT = {"type": "json_schema", "json_schema": {"name": "Report", "schema": Report.model_json_schema()}}
FORMAT["json_schema"]["schema"]["additionalProperties"] = False
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    config = 'backend: "llm" parameters { key: "default_max_tokens" value { string_value: "2000" } }'
    folder = write_model(shared_cluster.repository, MODEL, config, {})
    tiny_model(folder / "1", max_position_embeddings=4096, num_hidden_layers=1)
    shared_cluster.up()
    return shared_cluster


@pytest.fixture(scope="module")
def openai():
    import openai

    return openai


def options_for(fleet):
    return {
        "base_url": f"http://127.0.0.1:{fleet.http_port}/v1",
        "api_key": "none",
        "max_retries": 0,
        "timeout": PATIENCE,
    }


@pytest.fixture(scope="module")
def client(fleet, openai):
    with openai.OpenAI(**options_for(fleet), http_client=openai.DefaultHttpxClient(trust_env=False)) as client:
        yield client


@pytest.fixture(params=["parse", "stream"])
def chat(request, client):
    """Gives a parsed chat completion, by one of the package's two helpers."""

    def ask(**options):
        if request.param == "parse":
            return client.chat.completions.parse(**CHAT | options)
        with client.chat.completions.stream(**CHAT | options) as stream:
            return stream.get_final_completion()

    return ask


@pytest.fixture(params=["parse", "stream"])
def respond(request, client):
    def ask(**options):
        if request.param == "parse":
            return client.responses.parse(**CHAT | options)
        with client.responses.stream(**CHAT | options) as stream:
            return stream.get_final_response()

    return ask


def test_every_choice_of_a_chat_is_parsed(chat):
    choices = chat(messages=QUESTION, response_format=Report, n=2, temperature=1, seed=1).choices
    assert [(one.index, type(one.message.parsed), one.finish_reason) for one in choices] == [
        (index, Report, "stop") for index in range(2)
    ]


@pytest.mark.parametrize("choice", [ONE_CALL, {"tool_choice": {"type": "function", "function": {"name": "Weather"}}}])
def test_a_chats_call_is_parsed_and_its_message_can_be_sent_back(chat, openai, choice):
    tools = [openai.pydantic_function_tool(Weather)]
    (first,) = chat(messages=QUESTION, tools=tools, **choice).choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content, type(call.function.parsed_arguments)) == (
        "tool_calls",
        None,
        Weather,
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "clear"}
    answers = [
        chat(messages=[*QUESTION, message, result], tools=tools, tool_choice="none", response_format=Report).choices[0]
        for message in (first.message, first.message.model_dump())
    ]
    assert answers[0].message.parsed == answers[1].message.parsed is not None


def test_an_answer_that_is_cut_short_is_not_parsed(chat, openai):
    with pytest.raises(openai.LengthFinishReasonError):
        chat(messages=QUESTION, response_format=Report, max_tokens=1)


def test_a_responses_call_is_parsed_and_its_output_can_be_sent_back(respond, openai):
    shared = {"instructions": "Be brief.", "tools": [openai.pydantic_function_tool(Weather)]}
    first = respond(input=QUESTION, **shared, **ONE_CALL)
    (call,) = first.output
    assert (first.status, call.type, type(call.parsed_arguments)) == ("completed", "function_call", Weather)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "clear"}
    second = respond(input=[*QUESTION, call, result], **shared, tool_choice="none", text_format=Report)
    assert type(second.output_parsed) is Report


def test_a_response_is_the_chats_answer_and_is_incomplete_at_its_limit(fleet, client):
    options = CHAT | {"extra_body": {"ignore_eos": True}}
    text = client.chat.completions.create(messages=QUESTION, max_tokens=20, **options).choices[0].message.content
    options |= {"input": QUESTION[0]["content"], "max_output_tokens": 20}
    *events, last = client.responses.create(stream=True, **options)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text
    for response in (last.response, client.responses.create(**options)):
        assert (response.output_text, response.usage.output_tokens) == (text, 20)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    raw = fleet.request("POST", "/v1/responses", {**CHAT, "input": "hi", "max_output_tokens": 1, "stream": True})
    for event in raw.content.decode().split("\n\n")[:-1]:
        name, data = event.split("\n")
        assert name == f"event: {json.loads(data.removeprefix('data: '))['type']}"


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_refused_under_the_routes_own_name_for_it(client, openai, stream):
    schema, options = {"type": "array", "uniqueItems": True}, CHAT | {"stream": stream}
    form = {"name": "n", "schema": schema}
    for field, ask in {
        "response_format.json_schema.schema": lambda: client.chat.completions.create(
            messages=QUESTION, response_format={"type": "json_schema", "json_schema": form}, **options
        ),
        "text.format.schema": lambda: client.responses.create(
            input="hi", text={"format": {"type": "json_schema", **form}}, **options
        ),
        "guided_json": lambda: client.post(
            "/completions", cast_to=str, body=options | {"prompt": "a", "guided_json": schema}
        ),
    }.items():
        with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
            ask()
        assert caught.value.param == field


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("model_type", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_an_agent_calls_its_tool_and_gives_a_typed_answer(fleet, openai, model_type, is_streamed):
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    # Withdrawn after its first call, since this model would never choose to stop calling it.
    @agents.function_tool(is_enabled=lambda *_: not asked)
    def weather(city: Literal["Zürich", "東京"]) -> str:
        """Tells the weather in a city."""
        asked.append(city)
        return "clear"

    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(**options_for(fleet), http_client=direct) as client:
        agent = agents.Agent(
            name="Forecaster",
            instructions="Be brief.",
            model=getattr(agents, model_type)(MODEL, client),
            model_settings=agents.ModelSettings(temperature=0, **ONE_CALL),
            tools=[weather],
            output_type=Report,
        )
        if is_streamed:
            result = agents.Runner.run_streamed(agent, "How is the weather?")
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "How is the weather?")
    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]
    assert (len(asked), type(result.final_output)) == (1, Report)


def test_tritons_generate_takes_tools_and_a_schema_as_json(fleet):
    def generate(verb, **body):
        return fleet.request("POST", f"/v2/models/{MODEL}/{verb}", {"messages": QUESTION, "temperature": 0, **body})

    whole = generate("generate", tools=[TOOL], parameters=ONE_CALL).json
    (call,) = json.loads(whole["tool_calls"])
    assert whole["finish_reason"] == "tool_calls" and Weather.model_validate_json(call["function"]["arguments"])
    events = generate("generate_stream", stream=True, parameters={"response_format": FORMAT}).content.split(b"\n\n")[
        :-1
    ]
    assert Report.model_validate_json("".join(json.loads(one.removeprefix(b"data: "))["text_output"] for one in events))


async def test_a_plain_nats_producer_gives_tools_and_a_schema(fleet):
    async def ask(link, **inputs):
        reply = link.new_inbox()
        answers = await link.subscribe(reply)
        tensors = [
            {"name": name, "datatype": "BYTES", "shape": [1], "data": [json.dumps(value)]}
            for name, value in {"messages": QUESTION, **inputs}.items()
        ]
        await link.request(
            f"inferfleet.infer.{MODEL}", json.dumps({"reply": reply, "inputs": tensors}).encode(), PATIENCE
        )
        answer = json.loads((await answers.next_msg(PATIENCE)).data)
        return {tensor["name"]: tensor["data"] for tensor in answer["outputs"]}

    async with await nats.connect(fleet.nats_url) as link:
        calling = await ask(link, chat_parameters={"tools": [TOOL], **ONE_CALL}, sampling_parameters={"seed": 1})
        structured = await ask(link, sampling_parameters={"response_format": FORMAT, "seed": 1})
    (call,) = json.loads(calling["tool_calls"][0])
    assert Weather.model_validate_json(call["function"]["arguments"])
    assert Report.model_validate_json(structured["text_output"][0])
