"""Limits on the length of callers' texts, and the groups in which texts of different lengths run."""

from collections.abc import Callable, Sequence

# Where in a text each of its tokens starts and ends.
Offsets = list[tuple[int, int]]

# Tokenizing takes about a second for a million characters, so what is far too long is not tokenized.
_CHARACTERS_A_TOKEN, _FEWEST_CHARACTERS, _MOST_CHARACTERS = 32, 100_000, 4_000_000


def most_characters(limit: int) -> int:
    return min(max(_CHARACTERS_A_TOKEN * limit, _FEWEST_CHARACTERS), _MOST_CHARACTERS)


def too_long(what: str, limit: int, tokens: int | None = None) -> str:
    size = f"{tokens} tokens" if tokens else f"more than {most_characters(limit)} characters"
    return f"{what} has {size}, and the model's limit is {limit} tokens; shorten it, or set 'truncate' to true"


def first_tokens(text: str, offsets: Offsets, count: int) -> str:
    """The part of a text that its first `count` tokens cover."""
    return text[: offsets[count - 1][1]] if len(offsets) > count else text


def shorten_pair(first: str, second: str, offsets_of: Callable[[str], Offsets], limit: int) -> tuple[str, str]:
    """Drops most of what truncation would drop from two texts that are both over the limit.

    A tokenizer pairs each piece that it cuts from one with each from the other, which can take gigabytes. The longer
    text stays the longer, since it gets the odd token.
    """
    if min(len(first), len(second)) <= limit:
        return first, second
    ours, theirs = offsets_of(first), offsets_of(second)
    if min(len(ours), len(theirs)) <= limit:
        return first, second
    counts = (2 * limit, limit) if len(ours) > len(theirs) else (limit, 2 * limit)
    return first_tokens(first, ours, counts[0]), first_tokens(second, theirs, counts[1])


def group_by_length(lengths: Sequence[int], most_tokens: int) -> list[list[int]]:
    """Sorts positions into groups that are padded to at most `most_tokens`, the longest texts first.

    With 8 tokens, the lengths [2, 9, 4, 3] give [[1], [2, 3], [0]]. A text that is longer than that runs alone.
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= most_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
