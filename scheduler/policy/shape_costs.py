"""What an instance has learned about the time that its model takes for a batch of so many rows, of such a length.

The time is taken to be a sum of five terms, none negative: for the batch, each row, each token, each pair of tokens in
a row (attention), and each pair of tokens in the batch (caches that overflow). A GPU has a large first term, and a CPU
a large third.
"""

from collections import deque
from typing import Any

import numpy as np

_REMEMBERED_BATCHES = 256
# So that fitting stays a small part of a quick model's time.
_REFIT_SECONDS, _EARLY_BATCHES = 0.25, 32
# Each term's share of the time where the batches seen cannot tell, and how firmly that is held. It favours batching:
# a size that is never tried is never corrected.
_PRIOR = np.array([0.5, 0.0, 0.5, 0.0, 0.0])
_FIRMNESS = np.array([0.02, 1.0, 0.02, 0.2, 4.0])
# A stall counts as a batch that took this many times as long as expected.
_MOST_SURPRISE = 2.0
# Before the first batch, when only ratios matter.
_GUESS = (32.0, 0.0, 1.0, 0.0, 0.0)


class ShapeCosts:
    def __init__(self) -> None:
        self._seen = deque[tuple[int, int, float]](maxlen=_REMEMBERED_BATCHES)
        self._weights: tuple[float, ...] = _GUESS
        self._unfitted_seconds = 0.0

    def __bool__(self) -> bool:
        return bool(self._seen)

    def seconds(self, rows: Any, length: Any) -> Any:
        """The expected time of a batch of this shape, or of each in arrays of shapes."""
        batch, row, token, attention, crowding = self._weights
        tokens = rows * length
        return batch + row * rows + tokens * (token + attention * length + crowding * tokens)

    def learn(self, rows: int, length: int, seconds: float) -> bool:
        """Records a batch's time, and returns whether the estimates have changed."""
        self._seen.append((rows, max(length, 1), max(seconds, 1e-6)))
        self._unfitted_seconds += seconds
        if len(self._seen) > _EARLY_BATCHES and self._unfitted_seconds < _REFIT_SECONDS:
            return False
        self._weights, self._unfitted_seconds = _fit(*np.array(self._seen, float).T), 0.0
        return True


def _fit(rows: Any, lengths: Any, seconds: Any) -> tuple[float, ...]:
    """Least squares on relative errors: at first relative to each time, so that a cold start counts for little.

    That favours lucky batches, which on a busy host are the short ones. So it is done again, relative to the estimate.
    """
    tokens = rows * lengths
    terms = np.stack([np.ones_like(rows), rows, tokens, tokens * lengths, tokens * tokens], axis=1)
    weights = _solve(terms / seconds[:, None], np.ones_like(seconds))
    for _ in range(2):
        estimates = terms @ weights
        weights = _solve(terms / estimates[:, None], np.minimum(seconds / estimates, _MOST_SURPRISE))
    return tuple(weights.tolist())


def _solve(terms: Any, wanted: Any) -> Any:
    scales = terms.mean(axis=0)
    terms = terms / scales
    matrix, target = terms.T @ terms + np.diag(_FIRMNESS), terms.T @ wanted + _FIRMNESS * _PRIOR
    used = list(range(len(scales)))
    while (shares := np.linalg.solve(matrix[np.ix_(used, used)], target[used])).min() < 0:
        del used[shares.argmin()]
    weights = np.zeros_like(scales)
    weights[used] = shares / scales[used]
    return weights
