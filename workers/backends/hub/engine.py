"""What runs an embedder or a reranker: sentence-transformers itself, or an ONNX export of it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from ....schemas.wire.arrays import Array

# A text, or a query and a document.
Item = str | tuple[str, str]


class Facts(Struct):
    """What a model's files say, as sentence-transformers has read them."""

    # In tokens, with the prompt and the special ones.
    limit: int
    # The values in a result.
    size: int
    prompts: dict[str, str]
    default_prompt: str


class Row(NamedTuple):
    # Before any were cut off.
    tokens: int
    # Whatever its engine runs.
    content: Any


class EncoderEngine(Protocol):
    facts: Facts
    # Whether a batch may be prepared and started while another runs.
    overlaps: bool

    def prepare(self, item: Item, prompt: str) -> Row:
        """Counts an item's tokens. One that is over the limit will run truncated."""
        ...

    def first_tokens(self, text: str, count: int) -> str: ...

    def start(self, rows: list[Row]) -> Callable[[], Array]:
        """Starts a batch. The function waits for a vector, or one logit, for each row."""
        ...


def text_before(text: str, offsets: list[tuple[int, int]], count: int) -> str:
    """The part of a text that its first `count` tokens cover."""
    return text[: offsets[count - 1][1]] if len(offsets) > count else text
