"""Compiles grammars for one vocabulary, keeps the latest, and follows an answer through one."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from .....schemas.errors import InferenceError, invalid
from ...huggingface.libraries import llguidance
from ..text import Vocabulary
from .writing import refusal

_MOST_KEPT = 64
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Matcher:
    """One answer's place in its grammar. The tokens that end an answer are not the grammar's business."""

    def __init__(self, inner: Any, path: str) -> None:
        self._inner, self._path = inner, path

    @property
    def may_end(self) -> bool:
        return self._inner.is_accepting()

    @property
    def must_end(self) -> bool:
        return self._inner.is_stopped() and self.may_end

    def allowed(self) -> np.ndarray:
        """For each token, whether it can come next."""
        mask = np.frombuffer(self._inner.compute_logit_bias(), np.uint8)[:-1] != 0
        self._check()
        return mask

    def add(self, token: int) -> None:
        self._inner.consume_token(token)
        self._check()

    def reset(self) -> None:
        self._inner.reset()

    def _check(self) -> None:
        if self._inner.is_error():
            raise refusal(self._path, self._inner.get_error())


class Grammars:
    """For any thread."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: Any, size: int, spoken: frozenset[int]) -> None:
        """`spoken` are the special tokens that count as their spelling, such as a template's tags."""
        self._make_tokenizer = lambda: _GrammarTokenizer(vocabulary, tokenizer, size, spoken).inner
        self._tokenizer: Any = None
        self._lock, self._kept = threading.Lock(), OrderedDict[bytes, Any]()

    def matcher(self, key: bytes, write: Callable[[], str], path: str) -> Matcher:
        """A matcher at the start of a grammar, which is written and compiled unless one is kept under this key."""
        digest = hashlib.sha256(key).digest()
        with self._lock:
            # It takes up to seconds, which a model that is never asked for a grammar is spared.
            self._tokenizer = self._tokenizer or self._make_tokenizer()
            compiled = self._kept.get(digest)
        try:
            compiled = compiled or self._compile(write(), path)
        except InferenceError as error:
            # Its message is kept too, or a client that retries would have it compiled each time.
            compiled = error.message
        with self._lock:
            self._kept[digest] = compiled
            self._kept.move_to_end(digest)
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
            if isinstance(compiled, str):
                raise invalid(compiled)
            return Matcher(compiled.deep_copy(), path)

    def _compile(self, grammar: str, path: str) -> Any:
        compiled = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        # The first mask is the dearest, and its copies then have it.
        compiled.compute_bitmask()
        if compiled.is_error():
            raise refusal(path, compiled.get_error())
        return compiled


class _GrammarTokenizer:
    """Gives llguidance the same bytes for each token as the answer's text is made of."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, tokenizer: Any, size: int, spoken: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        spellings = [vocabulary.bytes_of(token) for token in range(size)]
        silent = (vocabulary.special - spoken) | {token for token, spelling in enumerate(spellings) if not spelling}
        # llguidance needs an end of its own. The model has no such token.
        self.eos_token_id, self.tokens = size, [*(spelling or b"<none>" for spelling in spellings), b"<end>"]
        self._silent = frozenset({size, *(token for token in silent if token < size)})
        self.special_token_ids = sorted(self._silent)
        self.inner = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """Tokenizes a text that a grammar forces, as the model would write it in the middle of an answer."""
        # SentencePiece would put a space before a text's first word.
        for before in ("", "\n"):
            tokens = self._encode(before + text)[len(self._encode(before)) :]
            is_plain = all(token < self.eos_token_id and token not in self._silent for token in tokens)
            if is_plain and b"".join(self.tokens[token] for token in tokens) == text.encode():
                return tokens
        return self.inner.greedy_tokenize(text)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
