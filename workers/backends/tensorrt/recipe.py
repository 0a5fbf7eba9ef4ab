"""What a configuration asks of an engine that is built from ONNX. Nothing here needs TensorRT."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ....schemas.config.model_config import Config, fits, parameter
from ....schemas.config.sequences import server_tensors
from ....schemas.errors import ConfigError, quoted
from ..declared import INFERRED_MAX_BATCH_SIZE, written_dims
from ..settings import whole_number
from .profiles import Profile, Range, Sizes

_MIN, _OPT, _MAX = "trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"

# By input, one for each profile.
Shapes = dict[str, list[Sizes]]


class Recipe(NamedTuple):
    """All that a build reads of the configuration, which makes it part of the cache's key."""

    max_batch_size: int
    # Of one item, for the inputs that have them written.
    dims: dict[str, list[int]]
    # By parameter.
    shapes: dict[str, Shapes]
    # 0 leaves it to TensorRT.
    workspace_bytes: int

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        entries = [*config["input"], *server_tensors(config, "input").values()]
        dims = {e["name"]: written_dims(e) for e in entries if not e.get("allow_ragged_batch")}
        # The first dimension of these is not the batch's size.
        unbounded = [e["name"] for e in entries if e.get("allow_ragged_batch")]
        unbounded += [name for entry in config["batch_input"] for name in entry["target_name"]]
        shapes = {key: _read_shapes(config, key) for key in (_MIN, _OPT, _MAX)}
        if missing := [name for name in unbounded if name not in shapes[_MAX]]:
            raise ConfigError(f"parameters.{_MAX}", f"must give the shapes of {missing}, which depend on the batch")
        written = {name: sizes for name, sizes in dims.items() if sizes is not None}
        return cls(config["max_batch_size"], written, shapes, whole_number(config, "trt_max_workspace_size"))

    def profiles(self, inputs: Mapping[str, Sizes], shape_tensors: Collection[str] = ()) -> list[Profile]:
        """The profiles to build. `inputs` are the network's, with -1 for any size."""
        count = max((len(given) for shapes in self.shapes.values() for given in shapes.values()), default=1)
        for key, shapes in self.shapes.items():
            for name, given in shapes.items():
                if name not in inputs:
                    raise ConfigError(f"parameters.{key}", f"the model has no input {quoted(name)}, only {[*inputs]}")
                if len(given) not in (1, count):
                    raise ConfigError(f"parameters.{key}", f"must name {name!r} once, or {count} times")
        patterns = {
            name: (-1,) * (dims[0] if dims else 1) if name in shape_tensors else dims for name, dims in inputs.items()
        }
        may_batch = not shape_tensors and all(dims[:1] == (-1,) for dims in inputs.values())
        rows = self.max_batch_size or (INFERRED_MAX_BATCH_SIZE if may_batch else 0)
        return [
            Profile(n, {name: self._range(name, p, rows, n, name in shape_tensors) for name, p in patterns.items()})
            for n in range(count)
        ]

    def _range(self, name: str, pattern: Sizes, rows: int, number: int, is_shape_tensor: bool) -> Range:
        known = list(pattern)
        written = None if is_shape_tensor else self.dims.get(name)
        if written is not None and len(pattern) - len(written) in (0, 1):
            offset = len(pattern) - len(written)
            known[offset:] = [w if size == -1 else size for size, w in zip(pattern[offset:], written, strict=True)]
            rows = rows if offset else 0
        most = self._given(_MAX, name, pattern, number)
        if most is None:
            most = tuple(rows if rows and axis == 0 and size == -1 else size for axis, size in enumerate(known))
            if -1 in most:
                example = "x".join("N" if size == -1 else str(size) for size in most)
                what = "values" if is_shape_tensor else "shape"
                raise ConfigError(
                    f"parameters.{_MAX}", f'must give the largest {what} of {name!r}, as "{name}:{example}"'
                )
        least = self._given(_MIN, name, pattern, number) or tuple(1 if size == -1 else size for size in known)
        allowed = Range(least, self._given(_OPT, name, pattern, number) or most, most)
        if not allowed.holds(allowed.best):
            sizes = ", ".join(str(list(sizes)) for sizes in allowed)
            raise ConfigError("parameters", f"the min, opt and max shapes of {name!r} must not shrink, and are {sizes}")
        return allowed

    def _given(self, key: str, name: str, pattern: Sizes, number: int) -> Sizes | None:
        if not (given := self.shapes[key].get(name)):
            return None
        sizes = given[number % len(given)]
        if not fits(sizes, pattern):
            raise ConfigError(f"parameters.{key}", f"gives {name!r} {list(sizes)}, but the model has {list(pattern)}")
        return sizes


def _read_shapes(config: Config, key: str) -> Shapes:
    """Parses ONNX Runtime's notation: "ids:1x8,mask:1x8". A name that comes again begins another profile."""
    shapes: Shapes = {}
    for item in filter(None, map(str.strip, (parameter(config, key) or "").split(","))):
        name, _, sizes = item.rpartition(":")
        if not (name and re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})*", sizes)):
            raise ConfigError(f"parameters.{key}", f'must be like "ids:8x128,mask:8x128", and has {quoted(item)}')
        shapes.setdefault(name, []).append(tuple(map(int, sizes.split("x"))))
    return shapes
