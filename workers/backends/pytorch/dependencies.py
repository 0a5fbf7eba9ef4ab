"""Supplies what a PyTorch file refers to but does not hold: torchvision's operators, and the classes of its results."""

import importlib
import json
import re
from collections.abc import Callable
from typing import Any

from ....schemas.errors import LoadError

_UNKNOWN_CLASS = re.compile(r"Deserializing (\S+) in pytree is not registered")
# Its decoders are in the namespace `image`.
_VISION_OPERATOR = re.compile(r"\b(torchvision|image)::|\bops\.(torchvision|image)\.")


def with_dependencies(load: Callable[[], Any]) -> Any:
    """Calls `load`, and again each time that it fails for want of something that can be supplied."""
    supplied: set[str] = set()
    while True:
        try:
            return load()
        except RuntimeError as error:
            reason = f"{error} {error.__cause__}"
            unknown = _UNKNOWN_CLASS.search(reason)
            missing = unknown[1] if unknown else "torchvision" if _VISION_OPERATOR.search(reason) else ""
            if not missing or missing in supplied:
                raise
        supplied.add(missing)
        if unknown:
            _stand_in_for(missing)
        else:
            _import_torchvision()


def _import_torchvision() -> None:
    """Registers the operators that Triton has built in."""
    try:
        importlib.import_module("torchvision")
    except (ImportError, RuntimeError) as error:
        way_out = "Install the release of torchvision that was built for this PyTorch"
        raise LoadError(f"this model needs torchvision's operators: {error}. {way_out}") from None


def _stand_in_for(name: str) -> None:
    """Has a dict take the place of a class, such as one of Transformers' outputs or a dataclass."""

    class Fields(dict[Any, Any]):
        context = ""

    def unflatten(values: Any, context: str) -> Fields:
        values = list(values)
        fields = Fields(zip(_keys(context, len(values)), values, strict=True))
        fields.context = context
        return fields

    importlib.import_module("torch.utils._pytree").register_pytree_node(
        Fields,
        lambda fields: (list(fields.values()), fields.context),
        unflatten,
        serialized_type_name=name,
        to_dumpable_context=str,
        from_dumpable_context=str,
    )


def _keys(context: str, count: int) -> list[Any]:
    """The names of a class's fields, where the file has them, or else their positions."""
    # Transformers lists them. A dataclass lists them, and then those that are None.
    listed = re.match(r'\[?(\["\w+"(?:, "\w+")*\])', context)
    names = json.loads(listed[1]) if listed else []
    return names if len(set(names)) == count == len(names) else list(range(count))
