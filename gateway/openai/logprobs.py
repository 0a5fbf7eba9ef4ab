"""Rewrites logprobs, which travel in the form of OpenAI's chat, in the forms of its completions and of vLLM."""

import codecs

from ...schemas.wire.messages import Body


class TextOffsets:
    """Where each token begins in a choice's text, in characters. Tokens that share a character share its offset."""

    def __init__(self, start: int = 0) -> None:
        self._decoder, self._next = codecs.getincrementaldecoder("utf-8")("replace"), start

    def take(self, entries: list[Body]) -> list[int]:
        offsets = []
        for entry in entries:
            offsets.append(self._next)
            self._next += len(self._decoder.decode(bytes_of(entry)))
        return offsets


def offsets_in_prompt(entries: list[Body], prompt: str) -> list[int]:
    """Where each of a prompt's tokens begins in it.

    The tokens may spell more than the prompt, or after truncation less. "<s>", " Hi" and "!" begin at 0, 3 and 6 of
    their own text, in which "Hi!" begins at 4. So in "Hi!" they begin at 0, 0 and 2.
    """
    spelled = text_of(entries)
    if (start := spelled.rfind(prompt)) < 0:
        start = len(spelled) - len(prompt)
    return [min(max(offset, 0), len(prompt)) for offset in TextOffsets(-start).take(entries)]


def text_of(entries: list[Body]) -> str:
    return b"".join(map(bytes_of, entries)).decode(errors="replace")


def bytes_of(entry: Body) -> bytes:
    return bytes(entry["bytes"]) if entry.get("bytes") else entry["token"].encode()


def as_columns(entries: list[Body], offsets: list[int], alternatives: int) -> Body:
    """The `logprobs` of a completion."""

    def top_of(entry: Body) -> Body:
        top: Body = {}
        # The token itself is always among them.
        for one in (*entry["top_logprobs"][:alternatives], entry):
            # Where two tokens are spelled alike, the likelier stays: harnesses compare with the greatest.
            top.setdefault(_spelled(one), one["logprob"])
        return top

    return {
        "tokens": [_spelled(entry) for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [None if entry["logprob"] is None else top_of(entry) for entry in entries],
        "text_offset": offsets,
    }


def by_token_id(entries: list[Body], alternatives: int) -> list[Body | None]:
    """vLLM's `prompt_logprobs`: for each token but the first, a map of itself and its alternatives."""

    def described(entry: Body) -> Body:
        return {
            str(one["id"]): {"logprob": one["logprob"], "rank": one["rank"], "decoded_token": one["token"]}
            for one in (entry, *entry["top_logprobs"][:alternatives])
        }

    return [None if entry["logprob"] is None else described(entry) for entry in entries]


def _spelled(entry: Body) -> str:
    """A token's text, with partial characters spelled out: tokens are keys here, so they must not all be U+FFFD."""
    data = bytes_of(entry)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
