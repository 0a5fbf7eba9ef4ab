"""OpenAI's API as far as it is served, and Cohere's route for reranking."""

from ...schemas.wire.generation import Finish
from ...schemas.wire.sampling import LONGEST_STOP, MOST_LOGPROBS, MOST_STOPS
from ..openai.embeddings import MOST_INPUTS
from ..openai.orders import MOST_CHOICES_EACH
from ..openai.rerank import MOST_DOCUMENTS
from ..openai.transcriptions import FORMATS
from .notation import (
    COUNT,
    EVENTS,
    FLAG,
    JSON,
    NUMBER,
    TEXT,
    Body,
    Operation,
    between,
    either,
    list_of,
    map_of,
    one_of,
    or_null,
    record,
    ref,
    said,
    whole,
)

_SOME_TEXT, _STOP = TEXT | {"minLength": 1}, TEXT | {"minLength": 1, "maxLength": LONGEST_STOP}
_PROMPT = either(_SOME_TEXT, list_of(whole(0), minItems=1))
_TEXT_OPTIONS = {
    "truncate": said("Cuts a text that is over the model's limit, which is otherwise refused.", FLAG),
    "prompt_name": said("One of the prompts in the model's files.", TEXT),
    "priority": whole(0),
}
_DOCUMENT = record({"text": TEXT})
_GENERATING = {
    "max_tokens": whole(1),
    "max_completion_tokens": whole(1),
    "temperature": between(0, 100),
    "top_k": whole(-1),
    "top_p": between(0, 1),
    "min_p": between(0, 1),
    "repetition_penalty": between(0.01, 100),
    "presence_penalty": between(-2, 2),
    "frequency_penalty": between(-2, 2),
    "seed": whole(-(2**63), 2**63 - 1),
    "stop": either(_STOP, list_of(_STOP, maxItems=MOST_STOPS)),
    "ignore_eos": FLAG,
    "cache_salt": TEXT | {"maxLength": 256},
    "cache_priority": whole(0, 100),
    "cache_seconds": between(0, 10**9),
    "n": whole(1, MOST_CHOICES_EACH),
    "stream": FLAG,
    "stream_options": record({}, {"include_usage": FLAG}),
    "priority": whole(0),
}
_TOKEN = {"token": TEXT, "bytes": or_null(list_of(whole(0, 255))), "logprob": NUMBER}


def _reply(kind: str, content: Body, logprobs: Body) -> Body:
    choice = {"index": COUNT, **content, "logprobs": or_null(logprobs), "finish_reason": or_null(one_of(*Finish))}
    head = {"id": TEXT, "object": one_of(kind), "created": COUNT, "model": TEXT}
    return record({**head, "choices": list_of(record(choice))}, {"usage": or_null(ref("Usage"))})


def _events(chunk: str) -> Body:
    return either(ref(chunk), ref("OpenAiError"), one_of("[DONE]"))


SCHEMAS = {
    "OpenAiError": record(
        {"error": record({"message": TEXT, "type": TEXT, "param": or_null(TEXT), "code": or_null(TEXT)})}
    ),
    "OpenAiModel": record(
        {"id": TEXT, "object": one_of("model"), "created": COUNT, "owned_by": TEXT}, {"max_model_len": or_null(COUNT)}
    ),
    "Usage": record(
        {"prompt_tokens": COUNT, "total_tokens": COUNT},
        {"completion_tokens": COUNT, "prompt_tokens_details": record({"cached_tokens": COUNT})},
    ),
    "CompletionRequest": record(
        {"model": TEXT, "prompt": either(_PROMPT, list_of(_PROMPT, minItems=1))},
        {**_GENERATING, "logprobs": whole(0, MOST_LOGPROBS), "echo": FLAG},
    ),
    "Completion": _reply(
        "text_completion",
        {"text": TEXT},
        record(
            {
                "tokens": list_of(TEXT),
                "token_logprobs": list_of(NUMBER),
                "top_logprobs": list_of(map_of(NUMBER)),
                "text_offset": list_of(COUNT),
            }
        ),
    ),
    "Message": record(
        {
            "role": one_of("system", "developer", "user", "assistant"),
            "content": either(TEXT, list_of(record({"type": one_of("text"), "text": TEXT}))),
        }
    ),
    "ChatRequest": record(
        {"model": TEXT, "messages": list_of(ref("Message"), minItems=1)},
        {**_GENERATING, "logprobs": FLAG, "top_logprobs": whole(0, MOST_LOGPROBS)},
    ),
    "ChatLogprobs": record(
        {"content": list_of(record({**_TOKEN, "top_logprobs": list_of(record(_TOKEN))})), "refusal": or_null(TEXT)}
    ),
    "ChatCompletion": _reply(
        "chat.completion",
        {"message": record({"role": one_of("assistant"), "content": TEXT, "refusal": or_null(TEXT)})},
        ref("ChatLogprobs"),
    ),
    "ChatChunk": _reply(
        "chat.completion.chunk",
        {"delta": record({"content": TEXT}, {"role": one_of("assistant")})},
        ref("ChatLogprobs"),
    ),
    "EmbeddingRequest": record(
        {"model": TEXT, "input": either(_SOME_TEXT, list_of(_SOME_TEXT, minItems=1, maxItems=MOST_INPUTS))},
        {
            "encoding_format": one_of("float", "base64"),
            "dimensions": said("Only the model's own size.", whole(1)),
            **_TEXT_OPTIONS,
        },
    ),
    "Embedding": record({"object": one_of("embedding"), "index": COUNT, "embedding": either(list_of(NUMBER), TEXT)}),
    "Embeddings": record(
        {"object": one_of("list"), "model": TEXT, "data": list_of(ref("Embedding"))}, {"usage": ref("Usage")}
    ),
    "RerankRequest": record(
        {
            "model": TEXT,
            "query": _SOME_TEXT,
            "documents": list_of(either(TEXT, _DOCUMENT), minItems=1, maxItems=MOST_DOCUMENTS),
        },
        {"top_n": whole(1), "max_tokens_per_doc": whole(1), "return_documents": FLAG, **_TEXT_OPTIONS},
    ),
    "Ranking": record(
        {"id": TEXT, "results": list_of(record({"index": COUNT, "relevance_score": NUMBER}, {"document": _DOCUMENT}))}
    ),
    "CohereError": record({"message": TEXT}),
    "TranscriptionRequest": record(
        {"model": TEXT, "file": TEXT | {"contentMediaType": "application/octet-stream"}},
        {"language": TEXT, "prompt": TEXT, "temperature": between(0, 1), "response_format": one_of(*FORMATS)},
    ),
    "Transcription": record(
        {"text": TEXT},
        {
            "task": one_of("transcribe"),
            "language": or_null(TEXT),
            "duration": or_null(NUMBER),
            "segments": list_of(record({"id": COUNT, "start": NUMBER, "end": NUMBER, "text": TEXT})),
        },
    ),
}

_MODELS = {JSON: record({"object": one_of("list"), "data": list_of(ref("OpenAiModel"))})}
OPERATIONS = (
    Operation("get", "/v1/models", "listOpenAiModels", "The models that these routes serve", _MODELS),
    Operation("get", "/v1/models/{model}", "getOpenAiModel", "One of them", {JSON: ref("OpenAiModel")}),
    Operation(
        "post",
        "/v1/completions",
        "complete",
        "Continues a prompt",
        {JSON: ref("Completion"), EVENTS: _events("Completion")},
        {JSON: ref("CompletionRequest")},
        infers=True,
    ),
    Operation(
        "post",
        "/v1/chat/completions",
        "chat",
        "Answers a conversation",
        {JSON: ref("ChatCompletion"), EVENTS: _events("ChatChunk")},
        {JSON: ref("ChatRequest")},
        infers=True,
    ),
    Operation(
        "post",
        "/v1/embeddings",
        "embed",
        "Turns strings into vectors",
        {JSON: ref("Embeddings")},
        {JSON: ref("EmbeddingRequest")},
        infers=True,
    ),
    *(
        Operation(
            "post",
            f"/v{version}/rerank",
            f"rerankV{version}",
            "Orders documents by how well they answer a query, as in Cohere's API",
            {JSON: ref("Ranking")},
            {JSON: ref("RerankRequest")},
            infers=True,
        )
        for version in (1, 2)
    ),
    Operation(
        "post",
        "/v1/audio/transcriptions",
        "transcribe",
        "Turns speech into text",
        {JSON: ref("Transcription"), "text/plain": TEXT, "text/vtt": TEXT},
        {"multipart/form-data": ref("TranscriptionRequest")},
        infers=True,
    ),
)
