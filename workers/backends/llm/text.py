"""Turns tokens into text as they come, at a cost that does not grow with the answer.

Each token stands for some bytes. Text is let out once its characters are whole and cannot be the start of a stop
string, so nothing is ever taken back.
"""

import codecs
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....schemas.wire.messages import Body

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a visible byte as its Latin-1 character, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)).difference(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + n): byte for n, byte in enumerate(_INVISIBLE)}


class Vocabulary:
    """The bytes of each token of a `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._join = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        self._known: dict[int, bytes] = {}
        self.special = frozenset(n for n, token in tokenizer.get_added_tokens_decoder().items() if token.special)
        # Decoders are chains of many kinds, so ask what this one does.
        self._is_byte_level = self._join(["a", "Ġ"]) == "a "
        self._has_byte_fallback = self._join(["a", "<0x41>"]) == "aA"
        # SentencePiece puts a space before a text's first word, which is no part of the text.
        self.pads_first_word = self._join(["▁a"]) == "a" or self._join(["a", "a"]) == "a a"

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, as it reads in the middle of a text."""
        if (known := self._known.get(token)) is None:
            known = self._known[token] = self._spell(token)
        return known

    def spell(self, tokens: list[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def special_in(self, *texts: str, whole: bool = False) -> frozenset[int]:
        """The special tokens that are spelled in one of the texts, or that are all of one."""
        spellings = ((token, self.spell([token])) for token in self.special) if any(texts) else ()
        return frozenset(n for n, one in spellings if any(one == text if whole else one in text for text in texts))

    def describe(self, token: int, logprob: float | None) -> Body:
        spelled = self.bytes_of(token)
        return {"token": spelled.decode(errors="replace"), "bytes": list(spelled), "logprob": logprob}

    def _spell(self, token: int) -> bytes:
        # A model may have more rows than its tokenizer has tokens.
        if (piece := self._tokenizer.id_to_token(token)) is None:
            return b""
        if token in self.special:
            return piece.encode()
        if self._is_byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if self._has_byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._join(["a", piece])[1:].encode()


class Detokenizer:
    """Decodes tokens one by one. Invalid bytes become U+FFFD, and a character that the end cuts short is dropped."""

    def __init__(self, vocabulary: Vocabulary, begins_text: bool) -> None:
        """An answer that goes on from its prompt's text does not begin one, and keeps its leading space."""
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = begins_text and vocabulary.pads_first_word

    def add(self, token: int) -> str:
        if token in self._vocabulary.special:
            return ""
        text = self._decoder.decode(self._vocabulary.bytes_of(token))
        if text and self._drops_space:
            self._drops_space = False
            return text.removeprefix(" ")
        return text


class _Piece(NamedTuple):
    """One character, or the spelling of a special token."""

    spelling: str
    is_special: bool = False


class StopStrings:
    """Cuts an answer before its first stop string.

    The stop that is complete first counts, and the longest of those, however the text was cut into tokens. A special
    token has no text, and only a stop that spells all of it sees it: "b<|turn|>" does, and "turn" does not.
    """

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._held: list[_Piece] = []
        self.is_found = False

    @property
    def held(self) -> str:
        """The end of the text, which may yet become a stop. It belongs to an answer that ends for another reason."""
        return _text_of(self._held)

    def add(self, text: str) -> str:
        """Appends text, and returns what is now sure to come before any stop."""
        return self._cut([*self._held, *map(_Piece, text)]) if self._stops else text

    def add_special(self, spelling: str) -> str:
        """As `add`, for a special token."""
        is_named = any(spelling in stop for stop in self._stops)
        return self._cut([*self._held, _Piece(spelling, True)]) if is_named else ""

    def _cut(self, pieces: list[_Piece]) -> str:
        found: list[tuple[int, int]] = []
        sure = len(pieces)
        for stop in self._stops:
            seen = [spelling if not is_special or spelling in stop else "" for spelling, is_special in pieces]
            # For each character that this stop sees, its piece.
            text, places = "".join(seen), [place for place, spelling in enumerate(seen) for _ in spelling]
            if (start := text.find(stop)) >= 0:
                found.append((places[start + len(stop) - 1], places[start]))
            elif (start := start_of_part(text, stop)) < len(text):
                sure = min(sure, places[start])
        self._held, self.is_found = [] if found else pieces[sure:], bool(found)
        if not found:
            return _text_of(pieces[:sure])
        last, first = min(found)
        return _text_of(pieces[: last + 1 if self._keeps_stop else first])


def _text_of(pieces: list[_Piece]) -> str:
    return "".join(piece.spelling for piece in pieces if not piece.is_special)


def start_of_part(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts: 1 for "xaba" and "abac", 4 for "xaba" and "c"."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
