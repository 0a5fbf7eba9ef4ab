"""Which tokens an answer may have next, and which it prefers."""

import numpy as np

from ....schemas.errors import invalid
from ....schemas.wire.sampling import Sampling
from .planning import Plan

# By whether a token is allowed.
_COSTS = np.array([-np.inf, 0], np.float32)


class TokenMask:
    def __init__(self, sampling: Sampling, plan: Plan, ends: frozenset[int], vocab_size: int) -> None:
        """`ends` are the tokens that end the answer."""
        self._sampling, self._plan, self._size = sampling, plan, vocab_size
        self._ends = [token for token in ends if token < vocab_size]
        self._biases = {int(token): bias for token, bias in (sampling.logit_bias or {}).items()}
        self._listed = None
        if sampling.allowed_token_ids:
            self._listed = np.zeros(vocab_size, bool)
            self._listed[list(sampling.allowed_token_ids)] = True
        self._has_rules = bool(plan.matcher or plan.bad_words or self._biases or sampling.allowed_token_ids)

    def bias(self, tokens: list[int], answered: int, is_thinking: bool) -> np.ndarray | None:
        """What to add to the logits after `tokens`, of which the last `answered` are the answer. None for nothing."""
        is_too_short = answered < self._sampling.min_tokens
        if not (self._has_rules or is_too_short):
            return None
        allowed = self._of_grammar(answered, is_thinking)
        if self._listed is not None:
            allowed &= self._listed
        for *start, last in self._plan.bad_words:
            if len(start) <= answered and tokens[len(tokens) - len(start) :] == start:
                allowed[last] = False
        if not allowed.any():
            raise invalid("no token can come next: the grammar, 'allowed_token_ids' and 'bad_words' allow none")
        if is_too_short and np.count_nonzero(allowed) > np.count_nonzero(allowed[self._ends]):
            allowed[self._ends] = False
        bias = _COSTS.take(allowed.view(np.uint8))
        if self._biases:
            bias[list(self._biases)] += list(self._biases.values())
        return bias

    def _of_grammar(self, answered: int, is_thinking: bool) -> np.ndarray:
        matcher = self._plan.matcher
        if matcher is None or is_thinking:
            allowed = np.ones(self._size, bool)
            # An answer that ended in its reasoning would not have the form that was asked for.
            allowed[self._ends] = not self._plan.expected.is_strict
            return allowed
        allowed = matcher.allowed()
        if matcher.may_end:
            allowed[self._ends] = True
        if not answered and self._plan.thinking_token is not None:
            allowed[self._plan.thinking_token] = True
        return allowed
