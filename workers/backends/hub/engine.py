"""What runs an embedder or a reranker: sentence-transformers itself, or an ONNX export of it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from ....schemas.wire.arrays import Array
from .texts import Offsets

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

    def prepare(self, item: Item, prompt: str, *, truncates: bool) -> Row:
        """Counts an item's tokens. One that is over the limit can run only if it `truncates`."""
        ...

    def offsets(self, text: str) -> Offsets: ...

    def start(self, rows: list[Row]) -> Callable[[], Array]:
        """Starts a batch. The function waits for a vector, or one logit, for each row."""
        ...
