"""Notices an answer that has fallen into endless white space or repetition.

Only exact repetition counts, and a lot of it, since tables and code repeat their form but seldom their content.
"""

LONGEST_BLANK = 512
# A repetition is this many characters that equal those one period before them, in a run of that many periods.
LEAST_REPEATED, LEAST_PERIODS = 1024, 5
LONGEST_PERIOD = 1024
# It looks at fixed places, so the verdict does not depend on how the text was cut into pieces.
_STRIDE = 32
_KEPT = LEAST_PERIODS * LONGEST_PERIOD


class Guard:
    """Watches one answer for endless white space or repetition."""

    def __init__(self) -> None:
        self._tail = self._unseen = ""

    def trips(self, text: str) -> bool:
        """Takes the answer's next piece, and says whether to end it there."""
        text = self._unseen + text
        whole = len(text) - len(text) % _STRIDE
        self._unseen = text[whole:]
        for start in range(0, whole, _STRIDE):
            self._tail = (self._tail + text[start : start + _STRIDE])[-_KEPT:]
            if _ends_blank(self._tail) or _ends_repeating(self._tail):
                return True
        return False


def _ends_blank(text: str) -> bool:
    return len(text) >= LONGEST_BLANK and text[-LONGEST_BLANK:].isspace()


def _ends_repeating(text: str) -> bool:
    last = len(text) - LEAST_REPEATED
    if last <= 0 or (earlier := text.rfind(text[last:], max(0, last - LONGEST_PERIOD), -1)) < 0:
        return False
    period = last - earlier
    return text.endswith(text[-period:] * LEAST_PERIODS)
