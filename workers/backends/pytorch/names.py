"""Which of a PyTorch model's arguments and results the names in a configuration mean. The rules are Triton's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....runtime.logs import log
from ....schemas.config.model_config import Config
from ....schemas.config.ragged import targets
from ....schemas.config.sequences import server_tensors
from ....schemas.errors import ConfigError

# The way to a value through tuples and dicts. A named tuple's field is both a position and a name.
Path = tuple[tuple[int | str, str], ...]


class Place(NamedTuple):
    """One argument or result."""

    # The first is the one that a completed configuration uses.
    names: tuple[str, ...]
    # Not so for a dict's values, where a misspelt key must not fall on another one.
    has_order: bool = True


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields a nested value's leaves with their paths. A list of strings is one leaf, since it stands for a tensor."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from leaves(member, (*path, (str(key), str(key))))
    elif isinstance(value, tuple) or (isinstance(value, list) and not all(isinstance(item, str) for item in value)):
        fields = getattr(value, "_fields", [""] * len(value))
        for index, (field, member) in enumerate(zip(fields, value, strict=True)):
            yield from leaves(member, (*path, (index, field)))
    else:
        yield path, value


def bracketed(root: str, path: Path) -> str:
    return root + "".join(f"[{key}]" for key, _ in path)


def result_places(paths: Sequence[Path]) -> list[Place]:
    """The place of each result. A nested dict's key also stands alone, as `boxes` for `1.0.boxes`, if it is unique."""
    places = [_result_place(index, path) for index, path in enumerate(paths)]
    keys = [path[-1][0] if path else 0 for path in paths]
    uses = Counter([*keys, *(name for place in places for name in place.names)])
    return [
        place._replace(names=(*place.names, key)) if isinstance(key, str) and uses[key] == 1 else place
        for place, key in zip(places, keys, strict=True)
    ]


def _result_place(index: int, path: Path) -> Place:
    by_key = [".".join(name or str(key) for key, name in path)] if any(name for _, name in path) else []
    return Place((*by_key, f"OUTPUT__{index}", bracketed("RESULT", path)), all(type(key) is int for key, _ in path))


def configured(config: Config, side: str) -> dict[str, str]:
    """The name of each tensor that the model is given or must return, with its field. Callers' come first."""
    fields = {entry["name"]: f"{side}[{index}]" for index, entry in enumerate(config[side])}
    for field, entry in server_tensors(config, side).items():
        fields.setdefault(entry["name"], field)
    return fields | (dict.fromkeys(targets(config, "batch_input"), "batch_input") if side == "input" else {})


def match(config: Config, side: str, places: Sequence[Place]) -> dict[str, int]:
    """A place for each configured name: by its own name, else by the index in `anything__2`, else by order."""
    fields = configured(config, side)
    by_name = {name: index for index, place in enumerate(places) for name in place.names}
    numbers = {name: int(found[1]) for name in fields if (found := re.fullmatch(r".*?__([0-9]{1,9})", name))}
    chosen = {name: by_name.get(name, numbers.get(name, -1)) for name in fields}
    known = f"the model's {side}s are {[place.names[0] for place in places]}"
    if unknown := [name for name, index in chosen.items() if index < 0]:
        if not all(place.has_order for place in places):
            raise ConfigError(fields[unknown[0]], f"there is no {unknown[0]!r}; {known}")
        callers = len(config[side])
        for order, name in enumerate(list(fields)[:callers]):
            if by_name.get(name, order) != order and name not in numbers:
                problem = f"there is no {unknown[0]!r}, and by order {name!r} would not be the model's {name!r}"
                raise ConfigError(fields[unknown[0]], f"{problem}; {known}")
        if callers > 1:
            log.warning(f"the {side}s go by their order in the configuration", because_of=unknown[0])
        # What the server adds keeps its own name or index.
        chosen = {n: order if order < callers or at < 0 else at for order, (n, at) in enumerate(chosen.items())}
    taken: dict[int, str] = {}
    for name, index in chosen.items():
        if index >= len(places):
            raise ConfigError(fields[name], f"{name!r} means {side} {index}, counting from 0, but {known}")
        if side == "input" and taken.setdefault(index, name) != name:
            raise ConfigError(fields[name], f"{name!r} and {taken[index]!r} both mean {places[index].names[0]!r}")
    return chosen
