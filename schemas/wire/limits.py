"""How much one request may hold, beside its size in bytes. docs/reference/requests.md has them all."""

from dataclasses import dataclass, field

from ..errors import InferenceError, invalid, quoted

# The most that numpy 1 can hold.
HIGHEST_RANK = 32
# An ordinary request is four deep, and the quick checks let five through.
LOWEST_NESTING = 8
# A queued request may have to be written again, and orjson writes no deeper than 254.
HIGHEST_NESTING = 250


@dataclass(frozen=True, slots=True)
class RequestLimits:
    # Inputs; and outputs that are asked for.
    tensors: int = 1024
    rank: int = HIGHEST_RANK
    # In one tensor.
    elements: int = 1 << 30
    # What becomes an object of its own: items of lists and maps, or the strings of BYTES tensors.
    values: int = 1 << 23
    # Maps and their entries, which cost several times as much as a number does.
    fields: int = 1 << 16
    nesting: int = HIGHEST_NESTING
    # A body up to this size cannot have too many values or fields.
    uncounted_bytes: int = field(init=False)
    # Nor can these be nested too deep: a level takes two bytes of JSON, or one of msgpack.
    harmless_json_bytes: int = field(init=False)
    harmless_msgpack_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "uncounted_bytes", min(self.values, self.fields))
        object.__setattr__(self, "harmless_json_bytes", min(self.uncounted_bytes, 2 * self.nesting))
        object.__setattr__(self, "harmless_msgpack_bytes", min(self.uncounted_bytes, self.nesting))

    def check_counts(self, values: int, fields: int, nesting: int) -> None:
        if nesting > self.nesting:
            raise invalid(f"the body is nested more than {self.nesting} deep (--max-nesting)")
        if fields > self.fields:
            raise invalid(f"the body has more than {self.fields} maps and fields (--max-fields)")
        if values > self.values:
            raise invalid(f"the body has more than {self.values} values (--max-values); send tensors as binary data")

    def too_many_tensors(self, kind: str, count: int) -> InferenceError:
        return invalid(f"'{kind}' has {count} tensors, and the limit is {self.tensors} (--max-tensors)")

    def too_many_sizes(self, name: str) -> InferenceError:
        return invalid(f"tensor {quoted(name)}: 'shape' must be a list of at most {self.rank} sizes (--max-rank)")

    def too_many_elements(self, name: str, count: int) -> InferenceError:
        return invalid(f"tensor {quoted(name)} has {count} elements, and the limit is {self.elements} (--max-elements)")

    def too_many_strings(self) -> InferenceError:
        return invalid(f"the BYTES tensors have more than {self.values} strings (--max-values)")


DEFAULT_LIMITS = RequestLimits()
# For answers, and for requests that have been let in already.
UNLIMITED = RequestLimits(1 << 60, HIGHEST_RANK, 1 << 60, 1 << 60, 1 << 60, 1 << 60)
