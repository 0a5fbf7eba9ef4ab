"""Changes that leave a message well-formed, and so get further than changed bytes do."""

import copy
import json
import re

import msgpack

ODD_VALUES = [None, True, 0, 1, -1, 2**31, 2**63, 2**64 - 1, -(2**63), 1.0, 1e39, 1e308, float("nan"), float("inf")]
ODD_VALUES += ["", "1", "\0", "é", "²", "a b\r\n", "BYTES", "BF16", "BOOL", [], [[]], [0], [2**40, 0], [""], {}, [{}]]
ONLY_IN_JSON = [10**30, 10**400, "\ud800"]
ONLY_IN_MSGPACK = [b"", b"\xff" * 8, {1: 2}, {b"name": 1}, msgpack.ExtType(1, b""), msgpack.Timestamp(1)]
KEYS = "id reply inputs outputs parameters name data shape datatype binary_data_size binary_data classification"
KEYS += " shared_memory_region timeout priority format pack n seed stop logprobs top_logprobs top_k temperature x"
ODD_TOKENS = [b"-1", b"0", b"99999999999999999999", b"1e999", b"nan", b'""', rb'"\xff"', rb'"\ud800"', rb'"\777"']
ODD_TOKENS += [rb'"\U99999999"', rb'"\N{x}"', b"{", b"}", b"[", b"]", b"{}", b"[]", b"[a.b]", b"0x", b"a{" * 500]


def mutated(data, dice):
    """None where `data` is neither JSON nor msgpack, and the line of it that is chosen is neither."""
    for load, dump, more in (
        (json.loads, lambda value: json.dumps(value).encode(), ONLY_IN_JSON),
        (msgpack.unpackb, msgpack.packb, ONLY_IN_MSGPACK),
    ):
        try:
            return dump(_changed(load(data), dice, ODD_VALUES + more))
        except (ValueError, TypeError, RecursionError):
            continue
    lines = data.split(b"\n")
    if len(lines) > 1 and (line := mutated(lines[at := dice.randrange(len(lines))], dice)):
        return b"\n".join([*lines[:at], line, *lines[at + 1 :]])
    return None


def _changed(value, dice, odd):
    if type(value) not in (list, dict) or not value or dice.random() < 0.1:
        return copy.deepcopy(dice.choice([*odd, [value], [value, value]]))
    place = dice.choice(list(value) if type(value) is dict else range(len(value)))
    if type(value) is dict and dice.random() < 0.2:
        place = dice.choice(KEYS.split())
        value.setdefault(place, {"": 0})
    if dice.random() < 0.1:
        del value[place]
    else:
        value[place] = _changed(value[place], dice, odd)
    return value


def with_another_token(data, dice):
    tokens = re.split(rb"(\s+)", data)
    tokens[dice.randrange(0, len(tokens), 2)] = dice.choice([*ODD_TOKENS, *tokens])
    return b"".join(tokens)


def damaged(data, dice):
    at = dice.randint(0, len(data))
    return data[:at] + dice.randbytes(dice.randrange(4)) + data[at + dice.randrange(4) :]
