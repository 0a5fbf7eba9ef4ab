"""Finds operators in an ONNX file, with neither the onnx package nor a runtime."""

import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

_SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# The numbers of a model's field and of a graph's.
_GRAPH, _INITIALIZER = 7, 5


def selecting_operators_in(path: Path) -> set[str]:
    """The operators whose output's size depends on the values, in subgraphs and functions too."""
    # A model with external weights is a folder.
    return operators_in(path / "model.onnx" if path.is_dir() else path, _SELECTING)


def operators_in(path: Path, names: Iterable[str]) -> set[str]:
    """Those of these operators that the file seems to have. A constant can spell one by chance."""
    if not path.stat().st_size:
        return set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            graphs = _fields(data, _GRAPH, 0, len(data))
            bounds = [bound for graph in graphs for weights in _fields(data, _INITIALIZER, *graph) for bound in weights]
        except (IndexError, ValueError):
            # It is in the runtime's own format, or the runtime will say what is wrong.
            bounds = []
        # Searching the weights too would take a third as long as loading them.
        rest = list(zip([0, *bounds[1::2]], [*bounds[::2], len(data)], strict=True))
        # A node's op_type is protobuf field 4: the tag 0x22, the length and the name.
        patterns = {name: bytes([0x22, len(name)]) + name.encode() for name in names}
        return {name for name, pattern in patterns.items() if any(data.find(pattern, *part) >= 0 for part in rest)}


def _fields(data: mmap.mmap, number: int, at: int, end: int) -> Iterator[tuple[int, int]]:
    """Where each field of this number starts and ends, in a message whose fields are numbers or have lengths."""
    while at < end:
        tag, at = _varint(data, at)
        value, at = _varint(data, at)
        if tag & 7 not in (0, 2) or (tag & 7 and at + value > end):
            raise ValueError("it is not such a message")
        if tag == number << 3 | 2:
            yield at, at + value
        at += value if tag & 7 else 0


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    """A protobuf integer, and where it ends."""
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("the number is too long")
