"""Turns a prompt into tokens. It changes nothing in the tokenizer, so many threads can use it at once."""

from functools import cached_property
from typing import Any

from ....schemas.errors import invalid, quoted
from ....schemas.wire.generation import Generation, Progress, Task, prompt_too_long
from .chat.template import ChatTemplate

_PIECE_CHARACTERS = 16384
# More than cutting a text in two can add to its tokens.
_TOKENS_PER_CUT = 64
# For the tasks that only convert, and so are not bound by the context.
_MOST_CONVERTED = 1 << 20


class Encoder:
    def __init__(self, model: str, tokenizer: Any, template: ChatTemplate, vocab_size: int, max_length: int) -> None:
        self._model, self._template, self._vocab_size, self._max_length = model, template, vocab_size, max_length
        # transformers' own call sets options on this each time, which fails while another thread is inside.
        self._core = tokenizer.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()

    def encode(self, generation: Generation) -> list[int]:
        sampling = generation.sampling
        kept = sampling.truncate_prompt_tokens or 0
        if kept == -1:
            kept = max(1, self._max_length - max(1, sampling.max_tokens or 1))
        tokens = self._tokens_of(generation, self._max_length, min(kept, self._max_length))
        if tokens is None:
            raise prompt_too_long(self._model, f"more than {self._max_length}", self._max_length)
        if not tokens:
            raise invalid("the prompt has no tokens")
        return self._checked(tokens)

    def convert(self, generation: Generation) -> Progress:
        tokens = self._tokens_of(generation, _MOST_CONVERTED)
        if tokens is None or len(tokens) > _MOST_CONVERTED:
            raise invalid(f"the task '{generation.task}' takes at most {_MOST_CONVERTED} tokens")
        if generation.task is Task.TOKENIZE:
            return Progress(token_ids=tokens)
        return Progress(self._core.decode_batch([self._checked(tokens)], skip_special_tokens=False)[0])

    def _tokens_of(self, generation: Generation, most: int, kept: int = 0) -> list[int] | None:
        """The prompt's tokens, or its last `kept`. None as soon as it is clear that there are more than `most`."""
        prompt: Any = generation.prompt
        if not isinstance(prompt, str) and not generation.is_chat:
            return prompt[-kept:] if kept or len(prompt) <= most + _PIECE_CHARACTERS else None
        if generation.is_chat and len(prompt) > most:
            return None
        text = self._template.render(generation) if generation.is_chat else prompt
        # A template writes the special tokens itself.
        adds_special = generation.sampling.add_special_tokens
        adds_special = not generation.is_chat if adds_special is None else adds_special
        if kept:
            return self._ids(text[-(kept + _TOKENS_PER_CUT) * self._longest_token :], adds_special)[-kept:]
        return None if self._has_more(text, most) else self._ids(text, adds_special)

    def _has_more(self, text: str, most: int) -> bool:
        """Counts a long text in pieces, to refuse it early if it cannot fit."""
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS) if len(text) > max(_PIECE_CHARACTERS, 4 * most) else ():
            at_least += max(0, len(self._ids(text[start : start + _PIECE_CHARACTERS], False)) - _TOKENS_PER_CUT)
            if at_least > most:
                return True
        return False

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._core.get_vocab()))

    def _ids(self, text: str, adds_special: bool) -> list[int]:
        # The call for batches lets other threads run meanwhile.
        return self._core.encode_batch_fast([text], add_special_tokens=adds_special)[0].ids

    def _checked(self, tokens: list[int]) -> list[int]:
        # A tokenizer may have tokens that its model lacks.
        for token in tokens:
            if type(token) is not int or not 0 <= token < self._vocab_size:
                raise invalid(
                    f"the prompt has the token id {quoted(token)}, "
                    f"and those of model '{self._model}' are 0 to {self._vocab_size - 1}"
                )
        return tokens
