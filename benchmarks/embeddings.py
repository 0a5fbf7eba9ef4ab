"""MiniLM served by its name with no tuning, against bare ONNX Runtime and against Infinity, in alternating runs."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import servers
from load import describe, requests_per_second
from speed.work import encoder, log_normal_lengths

from inferfleet.runtime.telemetry.kernel import count_cores

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (Path(__file__).parents[1] / "examples/sentences.txt").read_text().splitlines()
# Makes wrk send the lines of its body in turn.
EACH_LINE = """
wrk.headers["Content-Type"] = "application/json"
local bodies, sent = {}, 0
for line in wrk.body:gmatch("[^\\n]+") do bodies[#bodies + 1] = line end
function request() sent = sent + 1; return wrk.format(nil, nil, nil, bodies[sent % #bodies + 1]) end
"""


def mixed_texts():
    """Texts of exactly the wanted lengths, and their tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding(), tokenizer.no_truncation()
    words = cycle(word for word in " ".join(SENTENCES).split() if len(tokenizer.encode(word)) == 3)
    texts = [" ".join(islice(words, length - 2)) for length in log_normal_lengths(128)]
    return texts, [np.array([tokenizer.encode(text).ids]) for text in texts]


def bare_rate(encoders, tokens, batch, seconds):
    """Each core runs all the texts, already tokenized and sorted, on a session of its own."""
    ordered = sorted(tokens, key=np.size)

    def run(encode):
        started, done = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for start in range(0, len(ordered), batch):
                done += len(encode(ordered[start : start + batch]))
        return done / (time.perf_counter() - started)

    with ThreadPoolExecutor(len(encoders)) as threads:
        return sum(threads.map(run, encoders))


def body_of(texts):
    return json.dumps({"model": MODEL, "input": texts, "encoding_format": "base64"}).encode()


def vectors_from(server, texts):
    body = json.dumps({"model": MODEL, "input": texts}).encode()
    request = urllib.request.Request(f"{server.url}/v1/embeddings", body, {"Content-Type": "application/json"})
    return np.array([entry["embedding"] for entry in json.load(servers.HTTP.open(request))["data"]])


def served_rate(server, texts, seconds):
    bodies = b"\n".join(body_of([text]) for text in texts)
    rate = requests_per_second(f"{server.url}/v1/embeddings", bodies, 32, seconds, EACH_LINE)
    # What wrk left behind must not run into the next side's time.
    vectors_from(server, texts[:1])
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=5, help="of each run")
    parser.add_argument("--infinity-batches", type=int, nargs="*", default=[2, 4, 8], help="the batch sizes to try")
    options = parser.parse_args()
    encoders = [encoder(threads=1) for _ in range(count_cores())]
    texts, tokens = mixed_texts()
    right = np.concatenate([encoders[0]([row])[0] for row in tokens])
    right /= np.linalg.norm(right, axis=1, keepdims=True)
    with contextlib.ExitStack() as stack:
        empty = stack.enter_context(tempfile.TemporaryDirectory())
        starts = {
            "inferfleet": servers.inferfleet(empty, "--model", MODEL),
            "inferfleet, int8": servers.inferfleet(empty, "--model", f"{MODEL},precision=int8"),
        }
        starts |= {f"Infinity, {n}": servers.infinity(MODEL, f"--batch-size={n}") for n in options.infinity_batches}
        sides = {f"bare, {n}": lambda n=n: bare_rate(encoders, tokens, n, options.seconds / 2) for n in (2, 4, 8)}
        for name, start in starts.items():
            server = stack.enter_context(start)
            cosines = (vectors_from(server, texts) * right).sum(axis=1)
            print(f"{name}: cosine to the bare runtime's vectors, mean {cosines.mean():.4f}, least {cosines.min():.4f}")
            assert cosines.min() > (0.95 if "int8" in name else 0.9999)
            sides[name] = lambda server=server: served_rate(server, texts, options.seconds)
        rates, order = {side: [] for side in sides}, list(sides)
        for _ in range(options.rounds):
            for side in order:
                rates[side].append(sides[side]())
            order.reverse()
    medians = {side: statistics.median(own) for side, own in rates.items()}
    rivals = [[side for side in sides if side.startswith(kind)] for kind in ("bare", "Infinity")]
    best = [max(group, key=medians.get) for group in rivals if group]
    for side, own in rates.items():
        ratios = [f"{describe([a / b for a, b in zip(own, rates[one], strict=True)])} of {one}" for one in best]
        print(f"{side:18}{medians[side]:6.0f} texts/s   {'   '.join(ratios) * side.startswith('inferfleet')}")


if __name__ == "__main__":
    main()
