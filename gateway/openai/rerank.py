"""Cohere's rerank route, for any model that gives a query and a document a score."""

import contextlib
import uuid
from math import isfinite

import orjson

from ...schemas.config.hub import DOCUMENT, QUERY, SCORE
from ...schemas.config.model_config import Config, is_decoupled
from ...schemas.errors import Code, InferenceError, invalid
from ...schemas.wire.messages import Body, Request
from ..http.codec import JSON_TYPE, Response, served_headers
from .fanout import Fanout
from .fields import flag, refuse_others, whole
from .strings import string_rows, takes_strings, text_options

MOST_DOCUMENTS = 10_000
_FIELDS = ("query", "documents", "top_n", "return_documents", "max_tokens_per_doc", "truncate", "prompt_name")


def reranks(config: Config) -> bool:
    has_score = any(entry["name"] == SCORE and "FP" in entry["data_type"] for entry in config["output"])
    return has_score and takes_strings(config, QUERY, DOCUMENT) and not is_decoupled(config)


def _documents(body: Body) -> list[str]:
    if type(given := body.get("documents")) is not list or not 1 <= len(given) <= MOST_DOCUMENTS:
        raise invalid(f"'documents' must be a list of 1 to {MOST_DOCUMENTS} strings")
    # Version 1 of the API also has objects.
    documents = [one.get("text") if type(one) is dict else one for one in given]
    if not all(type(one) is str for one in documents):
        raise invalid("'documents' must hold strings, or objects with a string 'text'")
    return [str(one) for one in documents]


async def rerank(fanout: Fanout, config: Config, body: Body, body_size: int) -> Response:
    if not reranks(config):
        raise invalid(f"'model' must be a reranker, and '{config['name']}' is not")
    refuse_others(body, _FIELDS)
    if type(query := body.get("query")) is not str or not query:
        raise invalid("'query' must be a string that is not empty")
    documents, top_n, returns_documents = _documents(body), whole(body, "top_n", 1), flag(body, "return_documents")
    fanout.parameters |= text_options(body)
    if most_tokens := whole(body, "max_tokens_per_doc", 1):
        fanout.parameters["max_tokens_per_doc"] = most_tokens
    # The query travels with each document.
    fanout.hold(body_size + len(query.encode()) * len(documents))
    size = config["max_batch_size"] or 1
    batches = [documents[start : start + size] for start in range(0, len(documents), size)]
    for batch in batches:
        inputs = [string_rows(config, QUERY, [query] * len(batch)), string_rows(config, DOCUMENT, batch)]
        fanout.submit(Request(inputs, outputs=(SCORE,)))
    scores, headers = dict[int, float](), []
    async with contextlib.aclosing(fanout.answers()) as answers:
        async for number, answer in answers:
            found = answer.outputs[0].values() if answer.outputs else []
            if len(found) != len(batches[number]) or not all(map(isfinite, found)):
                raise InferenceError(Code.INTERNAL, f"model '{config['name']}' did not give each document one score")
            scores.update(enumerate(found, number * size))
            headers = headers or served_headers(answer.served, answer.queue_us)
    order = sorted(scores, key=lambda index: (-scores[index], index))[:top_n]
    results: list[Body] = [{"index": index, "relevance_score": scores[index]} for index in order]
    for result in results if returns_documents else ():
        given = body["documents"][result["index"]]
        result["document"] = given if type(given) is dict else {"text": given}
    return 200, [JSON_TYPE, *headers], orjson.dumps({"id": str(uuid.uuid4()), "results": results})
