"""Serves a sentence-embedding model with `inferfleet up`, and calls it over HTTP and over NATS. Run: make demo"""

import contextlib
import functools
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from inferfleet.client import Client, InferenceError

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
MODEL = "minilm"
# Only requests of equal shape share a batch, so every sentence is padded to this length.
TOKENS = 24
CALLERS = 24
EXAMPLES = Path(__file__).parent


class Failed(Exception):
    pass


class Embedded(NamedTuple):
    vector: np.ndarray
    batch_size: int
    seconds: float


def fetch(filename):
    # The library reads these when it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(HUB_MODEL, filename))
    except Exception as error:  # What it raises depends on the HTTP library of its version.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Failed(f"cannot fetch {filename} of {HUB_MODEL} from Hugging Face: {reason}") from None


def tokenize(tokenizer_file, sentences):
    """The model's inputs for each sentence, as a batch of one."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    # From version 1 of tokenizers, only a compiled tokenizer encodes.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    requests = []
    for encoding in map(tokenizer.encode, sentences):
        count = min(sum(encoding.attention_mask), TOKENS)
        ids, mask, types = np.zeros((3, 1, TOKENS), np.int64)
        ids[0, :count], mask[0, :count] = encoding.ids[:count], 1
        requests.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
    return requests


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def fleet(weights, http_port, nats_port):
    with tempfile.TemporaryDirectory(prefix="inferfleet-demo-") as folder, tempfile.TemporaryFile("w+") as log:
        version = Path(folder, MODEL, "1")
        version.mkdir(parents=True)
        (version / "model.onnx").symlink_to(weights.resolve())
        shutil.copy(EXAMPLES / "minilm.pbtxt", version.parent / "config.pbtxt")

        command = [
            sys.executable,
            "-m",
            "inferfleet.cli",
            "up",
            "--model-repository",
            folder,
            "--log-format",
            "text",
            "--grpc-port",
            "0",
        ]
        command += ["--http-port", str(http_port), "--nats-port", str(nats_port), "--metrics-port", "0"]
        # Settings meant for another fleet must not reach this one.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("INFERFLEET_")}
        # In a group of its own it misses Ctrl-C, and so can answer the calls in flight before it is stopped.
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log, "process_group": 0}
        with subprocess.Popen(command, env=environment, text=True, **options) as up:
            try:
                if not any(line.startswith("inferfleet is ready") for line in up.stdout):
                    log.seek(0)
                    raise Failed(f"the fleet did not start:\n{log.read().strip()}")
                yield
            finally:
                up.terminate()
                up.communicate()


def over_http(port, inputs):
    """KServe v2: the inputs go as JSON, and the much larger output comes back as bytes after the JSON."""
    tensors = [{"name": n, "datatype": "INT64", "shape": a.shape, "data": a.tolist()} for n, a in inputs.items()]
    body = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", f"/v2/models/{MODEL}/infer", body.encode())
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        raise Failed(f"HTTP {response.status}: {json.loads(content)['error']}")
    json_length = int(response.headers["inference-header-content-length"])
    shape = json.loads(content[:json_length])["outputs"][0]["shape"]
    return np.frombuffer(content[json_length:], "<f4").reshape(shape), int(response.headers["inferfleet-batch-size"])


def over_nats(client, inputs):
    result = client.infer(MODEL, inputs)
    return result["last_hidden_state"], result.batch_size


def embed(call, inputs):
    started = time.perf_counter()
    states, batch_size = call(inputs)
    seconds = time.perf_counter() - started
    mean = states[inputs["attention_mask"] == 1].mean(axis=0)
    return Embedded(mean / np.linalg.norm(mean), batch_size, seconds)


def measure(name, call, requests, callers):
    """Prints one row of the table, and returns the embeddings."""
    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        results = list(pool.map(functools.partial(embed, call), requests))
    rate = len(results) / (time.perf_counter() - started)
    sizes = [result.batch_size for result in results]
    # A batch of n is reported by each of its n answers.
    batches = round(sum(1 / size for size in sizes))
    median = 1000 * np.median([result.seconds for result in results])
    print(f"  {name:4} {callers:9} {batches:9} {max(sizes):15} {median:13.1f} ms {rate:13.0f}")
    return np.stack([result.vector for result in results])


def show_neighbours(sentences, vectors):
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -1)
    print("\nNearest neighbours, by cosine similarity:\n")
    for index in range(0, len(sentences), 10):
        nearest = similarity[index].argmax()
        print(f"  {sentences[index]}\n    {similarity[index, nearest]:.2f}  {sentences[nearest]}")


def main():
    print(f"Fetching {HUB_MODEL} (90 MB, the first time only)", flush=True)
    weights, tokenizer_file = fetch("onnx/model.onnx"), fetch("tokenizer.json")
    sentences = (EXAMPLES / "sentences.txt").read_text().splitlines()
    requests = tokenize(tokenizer_file, sentences)

    print("Starting NATS, Redis, a gateway, a scheduler and a worker", flush=True)
    http_port, nats_port = free_ports(2)
    nats_url = f"nats://127.0.0.1:{nats_port}"
    started = time.perf_counter()
    with fleet(weights, http_port, nats_port), Client(nats_url) as client:
        print(f"Ready in {time.perf_counter() - started:.1f} s at http://127.0.0.1:{http_port} and {nats_url}")
        print(f"\nEmbedding {len(sentences)} sentences, one in each request:\n")
        print("         callers   batches   largest batch   median latency   sentences/s", flush=True)
        calls = {"HTTP": functools.partial(over_http, http_port), "NATS": functools.partial(over_nats, client)}
        runs = [measure(name, call, requests, callers) for name, call in calls.items() for callers in (1, CALLERS)]
    if not np.allclose(runs, runs[0], atol=1e-4):
        raise Failed("the four runs gave different embeddings")
    print("\nAll four runs gave the same embeddings.")
    show_neighbours(sentences, runs[-1])
    print("\nThe fleet has stopped. To keep one running: .venv/bin/inferfleet up --model-repository examples/models")


if __name__ == "__main__":
    # Each of these unwinds the stack, which stops the fleet and removes its folder.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
    except (Failed, InferenceError) as error:
        sys.exit(f"demo: {error}")
