"""Notices when a Python model changes its own variables, which implicit state in Redis would not bring back."""

import sys
from collections import deque
from collections.abc import Hashable, Reversible
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

# A look follows every batch, so it takes only the size and a sample of what is large, such as a vocabulary.
_MOST_ITEMS, _MOST_ELEMENTS, _DEPTH = 16, 1024, 4


class StateWatch:
    """Compares the attributes of a model and its class, and the globals of its own modules, with their first values."""

    def __init__(self, model: object, folder: Path) -> None:
        own = {name: vars(module) for name, module in sys.modules.copy().items() if _is_part_of(folder, module)}
        self._own_modules = set(own)
        self._scopes = [getattr(model, "__dict__", {}), vars(type(model)), *own.values()]
        self._first = self._look()

    def changed(self) -> str:
        """The name of a variable that has changed, or an empty string."""
        now = self._look()
        return "" if now == self._first else min(name for name, _ in now ^ self._first)

    def _look(self) -> set[tuple[str, Hashable]]:
        return {
            (name, self._summary(value, _DEPTH))
            for scope in self._scopes
            for name, value in list(scope.items())
            if not name.startswith("__")
        }

    def _summary(self, value: Any, depth: int) -> Hashable:
        if isinstance(value, int | str | bytes):
            return value
        if isinstance(value, float):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.shape, value.flat[:: value.size // _MOST_ELEMENTS + 1].tobytes()
        if isinstance(value, set | bytearray):
            return len(value)
        if depth and isinstance(value, dict | list | tuple | deque):
            items = value.values() if isinstance(value, dict) else value
            sample = [*items] if len(items) <= 2 * _MOST_ITEMS else _both_ends(items)
            return len(value), *(self._summary(item, depth - 1) for item in sample)
        is_own = isinstance(value, SimpleNamespace) or type(value).__module__ in self._own_modules
        return self._summary(vars(value), depth) if is_own and depth and hasattr(value, "__dict__") else id(value)


def _both_ends(items: Reversible[Any]) -> list[Any]:
    return [*islice(items, _MOST_ITEMS), *islice(reversed(items), _MOST_ITEMS)]


def _is_part_of(folder: Path, module: object) -> bool:
    file = str(getattr(module, "__dict__", {}).get("__file__"))
    # The model's folder may hold its environment too.
    return file.startswith(f"{folder}/") and "/lib/python" not in file.removeprefix(str(folder))
