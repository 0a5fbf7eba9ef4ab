"""Finds operators in an ONNX file, with neither the onnx package nor a runtime."""

import mmap
from collections.abc import Iterable
from pathlib import Path

_SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def selecting_operators_in(path: Path) -> set[str]:
    """The operators whose output's size depends on the values, in subgraphs and functions too."""
    # A model with external weights is a folder.
    return operators_in(path / "model.onnx" if path.is_dir() else path, _SELECTING)


def operators_in(path: Path, names: Iterable[str]) -> set[str]:
    """Those of these operators that the file seems to have. Weights can spell one by chance."""
    if not path.stat().st_size:
        return set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # A node's op_type is protobuf field 4: the tag 0x22, the length and the name.
        return {name for name in names if data.find(bytes([0x22, len(name)]) + name.encode()) >= 0}
