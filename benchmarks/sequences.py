"""Sequences: steps per second beside real Triton, and step latency with few and many live, in alternating runs."""

import argparse
import json
import statistics
from concurrent.futures import ThreadPoolExecutor

import servers
from load import describe, requests_per_second
from servers import repository_of

# Each connection takes the sequence that has waited longest, and puts it back with its answer.
CALLERS = """
local idle, first, last = {}, 1, SEQUENCES
for id = 1, SEQUENCES do idle[id] = id end
function request()
  local id = idle[first] or math.random(SEQUENCES)
  if idle[first] then idle[first], first = nil, first + 1 end
  return wrk.format(nil, nil, nil, (wrk.body:gsub("987654321", id)))
end
function response(status, headers, body)
  last = last + 1
  idle[last] = body:match('"id":"(%d+)"')
end
"""


def body_of(sequence_id, is_start=False):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [1] * 16}
    parameters = {"sequence_id": sequence_id, "sequence_start": is_start}
    return json.dumps({"id": str(sequence_id), "inputs": [tensor], "parameters": parameters}).encode()


class Side:
    def __init__(self, server, model, sequences):
        self.url, self.sequences = f"{server.url}/v2/models/{model}/infer", sequences

    def step(self, sequence_id, is_start=False):
        return json.load(servers.HTTP.open(self.url, body_of(sequence_id, is_start)))["outputs"][0]["data"][0]

    def rate(self, connections, seconds):
        # wrk ends by hanging up on steps in flight, which may end their sequences, so each run starts them all.
        with ThreadPoolExecutor(16) as threads:
            assert set(threads.map(lambda i: self.step(i, is_start=True), range(1, self.sequences + 1))) == {1}
        script = CALLERS.replace("SEQUENCES", str(self.sequences))
        rate = requests_per_second(self.url, body_of(987654321), connections, seconds, script)
        assert [self.step(1, is_start=True), self.step(1), self.step(1)] == [1, 2, 3]
        return rate


def alternate(first, second, connections, options):
    """Each side's rates."""
    rates = {first: [], second: []}
    for number in range(options.rounds + 1):
        for side in list(rates)[:: 1 if number % 2 else -1]:
            rates[side].append(side.rate(connections, options.seconds))
    return [side_rates[1:] for side_rates in rates.values()]


def beside_triton(model, options):
    # Triton's Python backend does not keep implicit state, so there the model always keeps its own.
    with (
        repository_of(model) as for_us,
        repository_of("own_state") as for_triton,
        servers.inferfleet(for_us) as a,
        servers.triton(for_triton) as b,
    ):
        ours, theirs = alternate(Side(a, model, 64), Side(b, "own_state", 64), 64, options)
    print(
        f"{model}, 64 sequences: {describe([x / y for x, y in zip(ours, theirs, strict=True)])} of Triton   "
        f"inferfleet {statistics.median(ours):,.0f}/s   Triton {statistics.median(theirs):,.0f}/s",
        flush=True,
    )


def many_live(model, options):
    with repository_of(model) as repository, servers.inferfleet(repository) as a, servers.inferfleet(repository) as b:
        sides = Side(a, model, 100), Side(b, model, 10_000)
        for connections in (1, 64):
            few, many = alternate(*sides, connections, options)
            latencies = [1000 * connections / statistics.median(rates) for rates in (few, many)]
            print(
                f"{model}, {connections} callers: latency with 10,000 live is "
                f"{describe([x / y for x, y in zip(few, many, strict=True)])} of that with 100   "
                f"{latencies[1]:.2f} ms and {latencies[0]:.2f} ms",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    beside_triton("own_state", options)
    beside_triton("implicit_state", options)
    many_live("implicit_state", options)


if __name__ == "__main__":
    main()
