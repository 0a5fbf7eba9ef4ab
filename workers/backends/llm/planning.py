"""Works out, before a generation starts, which tokens its answer may have and how its text is read."""

import json
from typing import Any, NamedTuple

from ....schemas.errors import invalid
from ....schemas.wire.generation import Generation
from .chat.parser import Expected
from .chat.template import ChatTemplate
from .grammar.matching import Grammars, Matcher
from .grammar.writing import write_grammar
from .text import Vocabulary

# Enough for a tag that is written a byte at a time, and the white space after it.
_TAIL_TOKENS = 16


class Plan(NamedTuple):
    expected: Expected = Expected()
    matcher: Matcher | None = None
    # The special tokens that the parser must see.
    spoken: frozenset[int] = frozenset()
    # The token with which the model may start to think, whatever the grammar says.
    thinking_token: int | None = None
    bad_words: tuple[list[int], ...] = ()


class Planner:
    """For any thread."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, vocab_size: int, template: ChatTemplate) -> None:
        self._tokenizer, self._vocabulary, self._template, self._size = tokenizer, vocabulary, template, vocab_size
        self._thinking_tags = vocabulary.special_in("".join(template.thinking or ()))
        self._tags = self._thinking_tags | vocabulary.special_in("".join(filter(None, template.own_format or ())))
        self._grammars = Grammars(vocabulary, tokenizer, vocab_size, self._tags)

    def plan(self, generation: Generation, prompt: list[int]) -> Plan:
        sampling, chat = generation.sampling, generation.chat
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            if (highest := max(map(int, getattr(sampling, name) or ()), default=0)) >= self._size:
                raise invalid(f"'{name}' has the token id {highest}, and the model's are 0 to {self._size - 1}")
        expected = self._expected(generation, prompt)
        plan = Plan(expected, None, self._thinking_tags if expected.thinking else frozenset())
        if sampling.bad_words:
            # A word is another token after a space.
            words = [form for word in sampling.bad_words for form in (word.lstrip(" ") or word, f" {word.lstrip(' ')}")]
            plan = plan._replace(bad_words=tuple(filter(None, map(self._encode, words))))
        structure, form = sampling.structure, expected.calls
        if not (structure or form):
            return plan
        # By tenant and salt, since a quick start would tell what others have asked.
        key = [generation.cache_scope, structure, form, form and (chat.tools, chat.tool_choice, chat.may_call_several)]
        path = structure.path if structure and not form else "tools"
        matcher = self._grammars.matcher(json.dumps(key).encode(), lambda: write_grammar(structure, chat, form), path)
        opening = expected.thinking and self._tokenizer.token_to_id(expected.thinking.opening)
        return plan._replace(matcher=matcher, spoken=self._tags, thinking_token=opening)

    def _expected(self, generation: Generation, prompt: list[int]) -> Expected:
        structure, chat = generation.sampling.structure, generation.chat
        names = tuple(function["name"] for function in chat.callable_functions)
        thinking = self._template.thinking if generation.is_chat else None
        tail = self._vocabulary.spell(prompt[-_TAIL_TOKENS:]).rstrip() if thinking else ""
        starts_thinking = bool(thinking and tail.endswith(thinking.opening))
        # Templates turn thinking off by closing it in the prompt.
        if thinking and (tail.endswith(thinking.closing) or (chat.continue_final_message and not starts_thinking)):
            thinking = None
        form = self._template.call_format(generation) if names else None
        is_verbatim = bool(structure and structure.kind != "json" and not chat.must_call)
        is_strict = bool(structure) or chat.must_call
        # A model that is made to call, and has never learned to, goes on making the same call.
        return Expected(thinking, starts_thinking, form, names, is_strict, is_verbatim, drops_repeats=chat.must_call)

    def _encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens if max(tokens, default=0) < self._size else []
