"""Turns a prompt into tokens. It changes nothing in the tokenizer, so many threads can use it at once."""

from typing import Any

from ....schemas.errors import InferenceError, invalid, quoted
from ....schemas.wire.generation import Generation, prompt_too_long

_PIECE_CHARACTERS = 16384
# More than cutting a text in two can add to its tokens.
_TOKENS_PER_CUT = 64


class Encoder:
    def __init__(self, model: str, tokenizer: Any, vocab_size: int, max_length: int) -> None:
        self._model, self._tokenizer, self._vocab_size, self._max_length = model, tokenizer, vocab_size, max_length
        # transformers' own call sets options on this each time, which fails while another thread is inside.
        self._core = tokenizer.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()

    def encode(self, generation: Generation) -> list[int]:
        prompt: Any = generation.prompt
        if isinstance(prompt, str):
            tokens = self._tokenize(prompt, adds_special=True)
        elif prompt and generation.is_chat:
            # The template writes the special tokens itself.
            tokens = self._tokenize(self._render(prompt), adds_special=False)
        elif len(tokens := prompt) > self._max_length + _PIECE_CHARACTERS:
            raise self._too_long()
        if not tokens:
            raise invalid("the prompt has no tokens")
        # A tokenizer may have tokens that its model lacks.
        for token in tokens:
            if type(token) is not int or not 0 <= token < self._vocab_size:
                raise invalid(
                    f"the prompt has the token id {quoted(token)}, "
                    f"and those of model '{self._model}' are 0 to {self._vocab_size - 1}"
                )
        return tokens

    def _render(self, messages: list[dict[str, str]]) -> str:
        if not self._tokenizer.chat_template:
            raise invalid(f"model '{self._model}' has no chat template, so it takes text or token ids, not messages")
        if len(messages) > self._max_length:
            raise self._too_long()
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:
            why = str(error)[:300]
            raise invalid(f"the chat template of model '{self._model}' refused the messages: {why}") from None

    def _tokenize(self, text: str, adds_special: bool) -> list[int]:
        """Tokenizes a text. A long one is first counted in pieces, to refuse it early if it cannot fit."""
        if len(text) > max(_PIECE_CHARACTERS, 4 * self._max_length):
            at_least = 0
            for start in range(0, len(text), _PIECE_CHARACTERS):
                at_least += max(0, len(self._ids(text[start : start + _PIECE_CHARACTERS], False)) - _TOKENS_PER_CUT)
                if at_least > self._max_length:
                    raise self._too_long()
        return self._ids(text, adds_special)

    def _ids(self, text: str, adds_special: bool) -> list[int]:
        # The call for batches lets other threads run meanwhile.
        return self._core.encode_batch_fast([text], add_special_tokens=adds_special)[0].ids

    def _too_long(self) -> InferenceError:
        return prompt_too_long(self._model, f"more than {self._max_length}", self._max_length)
