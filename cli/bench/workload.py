"""What is sent, in which order. A session is what one caller sends in a row: a request, or a sequence's steps."""

import argparse
import itertools
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from ...runtime.process import StartError
from ...schemas.config.model_config import Config, is_decoupled
from ...schemas.config.sequences import ID_LIMITS, controls_of, has_sequences
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Request
from .input_files import read_requests
from .inputs import Recipe, make_requests, parse_shapes, parse_values
from .link import Link


class Workload:
    def __init__(self, link: Link, config: Config, requests: list[Request], sequence_lengths: list[int]) -> None:
        self.is_streamed = is_decoupled(config)
        self.send = link.stream if self.is_streamed else link.call
        self.has_sequences = has_sequences(config)
        self.steps_per_session = sum(sequence_lengths) / len(sequence_lengths) if self.has_sequences else 1
        # Sending a request again can find it in a cache.
        self.repeats_matter = generates_text(config) or config.get("response_cache", {}).get("enable", False)
        self.distinct = len(requests)
        self._link, self._config = link, config
        self._requests, self._lengths = itertools.cycle(requests), itertools.cycle(sequence_lengths)
        self._encoded = itertools.cycle([] if self.has_sequences else list(map(link.encode, requests)))

    @classmethod
    def of(cls, link: Link, config: Config, options: argparse.Namespace) -> "Workload":
        shapes, values = parse_shapes(config, options.shape), parse_values(config, options.value)
        recipe = Recipe(options.rows, options.length, shapes, values, options.max_tokens, options.seed)
        if options.input and values:
            raise StartError("--value does not go with --input")
        read = read_requests(options.input, config, recipe) if options.input else (make_requests(config, recipe), [])
        requests, lengths = read
        return cls(link, config, requests, lengths or [options.sequence_length])

    def next_request(self) -> Any:
        return next(self._encoded)

    def next_sequence(self, is_over: Callable[[], bool]) -> Iterator[Any]:
        """Yields a sequence's encoded steps. Once `is_over()`, the next is the last, so that no slot stays taken."""
        sequence_id, steps = self._new_id(), list(itertools.islice(self._requests, next(self._lengths)))
        for number, step in enumerate(steps, 1):
            is_end = number == len(steps) or is_over()
            marks = {"sequence_id": sequence_id, "sequence_start": number == 1, "sequence_end": is_end}
            yield self._link.encode(Request(step.inputs, "", step.outputs, step.parameters | marks))
            if is_end:
                return

    def _new_id(self) -> int | str:
        """A sequence id far from those that real callers count up, since starting a live id would restart theirs."""
        datatype = next(
            (control.datatype for control in controls_of(self._config) if control.kind == "CORRID"), "INT64"
        )
        half = min(ID_LIMITS[datatype], ID_LIMITS["INT64"]) // 2
        return half + secrets.randbelow(half) if half else f"bench-{secrets.token_hex(8)}"
