"""OpenAI's API as far as it is served, and Cohere's route for reranking."""

from ..openai.embeddings import MOST_INPUTS
from ..openai.rerank import MOST_DOCUMENTS
from ..openai.transcriptions import FORMATS
from . import generation, responses
from .notation import (
    COUNT,
    FLAG,
    JSON,
    NUMBER,
    SOME_TEXT,
    TEXT,
    Operation,
    between,
    either,
    list_of,
    one_of,
    or_null,
    record,
    ref,
    said,
    whole,
)

_TEXT_OPTIONS = {
    "truncate": said("Cuts a text that is over the model's limit, which is otherwise refused.", FLAG),
    "prompt_name": said("One of the prompts in the model's files.", TEXT),
    "priority": whole(0),
}
_DOCUMENT = record({"text": TEXT})

SCHEMAS = {
    **generation.SCHEMAS,
    **responses.SCHEMAS,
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
    "EmbeddingRequest": record(
        {"model": TEXT, "input": either(SOME_TEXT, list_of(SOME_TEXT, minItems=1, maxItems=MOST_INPUTS))},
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
            "query": SOME_TEXT,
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
    *generation.OPERATIONS,
    *responses.OPERATIONS,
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
