"""Converts an engine's logprobs to the entries of OpenAI's chat API."""

from ....schemas.wire.messages import Body

# What OpenAI gives for a token that cannot occur, since JSON has no infinity.
_LEAST_LOGPROB = -9999.0


def entries_in(logprobs: Body) -> list[Body]:
    """Reads logprobs as entries. Chat has a list of them, and completions have parallel lists, except llama.cpp's."""
    if "tokens" not in logprobs:
        return logprobs.get("content") or []
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        {"token": token, "logprob": own, "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()]}
        for token, own, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
    ]


def answer_logprobs(entries: list[Body], alternatives: int) -> list[Body]:
    return [
        _logprob(entry) | _best(list(map(_logprob, entry.get("top_logprobs") or [])), alternatives) for entry in entries
    ]


def prompt_logprobs(ids: list[int], positions: list[Body | None], alternatives: int) -> list[Body]:
    """Reads vLLM's, which map ids to scores. It has none for the first token, whose text is therefore left empty."""
    entries: list[Body] = []
    for own, position in zip(ids, positions, strict=True):
        scores = {
            int(token): _logprob({"token": score.get("decoded_token") or "", "logprob": score["logprob"]})
            | {"id": int(token), "rank": score.get("rank")}
            for token, score in (position or {}).items()
        }
        unscored = {"token": "", "bytes": [], "logprob": None, "id": own, "rank": None}
        entries.append(scores.get(own, unscored) | _best(list(scores.values()), alternatives))
    return entries


def _best(entries: list[Body], count: int) -> Body:
    return {"top_logprobs": sorted(entries, key=lambda entry: -entry["logprob"])[:count]}


def _logprob(entry: Body) -> Body:
    token, logprob = entry["token"], entry["logprob"]
    logprob = _LEAST_LOGPROB if logprob is None else max(_LEAST_LOGPROB, logprob)
    return {"token": token, "bytes": entry.get("bytes") or list(token.encode()), "logprob": logprob}
