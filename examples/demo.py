"""Serves an ensemble that turns text into embeddings, and calls it over HTTP, gRPC and NATS. Run: make demo"""

import argparse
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

import numpy as np
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from inferfleet.client import Client, InferenceError

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
MODEL = "embed"
CALLERS = 24
NO_PROXY = [("grpc.enable_http_proxy", 0)]
EXAMPLES = Path(__file__).parent


class Failed(Exception):
    pass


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


def fetch_files():
    return {"minilm/1/model.onnx": fetch("onnx/model.onnx"), "tokenizer/1/tokenizer.json": fetch("tokenizer.json")}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def write_repository(files, folder):
    """`files` are the fetched ones, by their places in the repository."""
    shutil.copytree(EXAMPLES / "embedding", folder, dirs_exist_ok=True)
    for place, file in files.items():
        Path(folder, place).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, Path(folder, place))
    return folder


@contextlib.contextmanager
def fleet(files, http_port, grpc_port, nats_port):
    with tempfile.TemporaryDirectory(prefix="inferfleet-demo-") as scratch, tempfile.TemporaryFile("w+") as log:
        folder = write_repository(files, Path(scratch, "models"))
        command = [sys.executable, "-m", "inferfleet.cli", "up", "--model-repository", folder, "--log-format=text"]
        command += [f"--http-port={http_port}", f"--grpc-port={grpc_port}", f"--nats-port={nats_port}"]
        command += ["--metrics-port=0", "--data-dir", Path(scratch, "data")]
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


def ask(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body).encode())
        response = connection.getresponse()
        answer = json.load(response)
    if response.status != 200:
        raise Failed(f"HTTP {response.status}: {answer['error']}")
    return answer


def over_http(port, sentence):
    body = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [sentence]}]}
    return np.float32(ask(port, f"/v2/models/{MODEL}/infer", body)["outputs"][0]["data"])


def over_grpc(client, sentence):
    """With Triton's own client."""
    text = tritonclient.grpc.InferInput("text", [1, 1], "BYTES")
    text.set_data_from_numpy(np.array([[sentence.encode()]], dtype=object))
    return client.infer(MODEL, [text]).as_numpy("embedding")[0]


def over_nats(client, sentence):
    return client.infer(MODEL, {"text": [[sentence]]})["embedding"][0]


def measure(name, call, sentences, callers, http_port):
    """Prints one row of the table, and returns the embeddings."""

    def count_batches():
        return ask(http_port, "/v2/models/minilm/stats")["model_stats"][0]["execution_count"]

    def timed(sentence):
        started = time.perf_counter()
        return call(sentence), time.perf_counter() - started

    before, started = count_batches(), time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        vectors, seconds = zip(*pool.map(timed, sentences), strict=True)
    rate = len(vectors) / (time.perf_counter() - started)
    print(f"  {name:4} {callers:9} {count_batches() - before:16} {1000 * np.median(seconds):13.1f} ms {rate:13.0f}")
    return np.stack(vectors)


def show_neighbours(sentences, vectors):
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -1)
    print("\nNearest neighbours, by cosine similarity:\n")
    for index in range(0, len(sentences), 10):
        nearest = similarity[index].argmax()
        print(f"  {sentences[index]}\n    {similarity[index, nearest]:.2f}  {sentences[nearest]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, metavar="DIR", help="only write the model repository into this folder")
    folder = parser.parse_args().write
    print(f"Fetching {HUB_MODEL} (90 MB, the first time only)", flush=True)
    files = fetch_files()
    if folder:
        print(f"Serve it with: inferfleet up --model-repository {write_repository(files, folder)}")
        return
    sentences = (EXAMPLES / "sentences.txt").read_text().splitlines()

    print("Starting NATS, Redis, a gateway, a scheduler and a worker", flush=True)
    http_port, grpc_port, nats_port = free_ports(3)
    started = time.perf_counter()
    with (
        fleet(files, http_port, grpc_port, nats_port),
        tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}", channel_args=NO_PROXY) as grpc_client,
        Client(f"nats://127.0.0.1:{nats_port}") as nats_client,
    ):
        print(f"Ready in {time.perf_counter() - started:.1f} s")
        print(f"\nEmbedding {len(sentences)} sentences, one in each request, through tokenizer > minilm > pool:\n")
        print("         callers   MiniLM batches   median latency   sentences/s", flush=True)
        calls = {
            "HTTP": functools.partial(over_http, http_port),
            "gRPC": functools.partial(over_grpc, grpc_client),
            "NATS": functools.partial(over_nats, nats_client),
        }
        runs = [measure(name, call, sentences, n, http_port) for name, call in calls.items() for n in (1, CALLERS)]
        long_text = " ".join(sentences)
        long_runs = [call(long_text) for call in calls.values()]
        usage = ask(http_port, "/v1/embeddings", {"model": MODEL, "input": long_text})["usage"]
    if not all(np.allclose(vectors, vectors[0], atol=1e-4) for vectors in (runs, long_runs)):
        raise Failed("the runs gave different embeddings")
    print("\nEvery run gave the same embeddings.")
    print(f"So did all sentences as one text, of which the model read its limit of {usage['prompt_tokens']} tokens.")
    show_neighbours(sentences, runs[-1])
    print("\nThe fleet has stopped. To serve these models yourself: .venv/bin/python examples/demo.py --write DIR")


if __name__ == "__main__":
    # Each of these unwinds the stack, which stops the fleet and removes its folder.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)
    except (Failed, OSError, InferenceError, InferenceServerException) as error:
        sys.exit(f"demo: {error}")
