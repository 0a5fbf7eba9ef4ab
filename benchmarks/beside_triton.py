"""inferfleet beside real Triton, on one repository, in alternating runs. Only the ratios carry over to other days."""

import argparse
import json
import os
import statistics
import tempfile

import numpy as np
import servers
from load import describe, requests_per_second


def small():
    x = np.arange(16, dtype=np.float32).reshape(1, 16) / 4
    return "small", {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}, x + 1


def minilm():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from huggingface_hub import hf_hub_download

    os.environ["MINILM_ONNX"] = path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 32))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    expected = onnxruntime.InferenceSession(path).run(None, feeds)[0].mean(axis=1)
    return "minilm", {"name": "input_ids", "datatype": "INT64", "shape": ids.shape, "data": ids[0].tolist()}, expected


WORK = {"small": (small, 64), "one-caller": (small, 1), "minilm": (minilm, 32)}


def body_of(tensor):
    return json.dumps({"inputs": [tensor]}).encode()


def measure(server, model, body, expected, connections, seconds):
    url = f"{server.url}/v2/models/{model}/infer"
    rate = requests_per_second(url, body, connections, seconds)
    answer = json.load(servers.HTTP.open(url, body))["outputs"][0]
    np.testing.assert_allclose(np.reshape(answer["data"], answer["shape"]), expected, atol=1e-4)
    return rate


def compare(name, rounds, seconds, flags):
    prepare, connections = WORK[name]
    model, tensor, expected = prepare()
    work = (model, body_of(tensor), expected, connections)
    with (
        servers.repository_of(model) as repository,
        servers.triton(repository) as triton,
        servers.inferfleet(repository, *flags) as ours,
    ):
        rates = {"ours": [], "triton": []}
        sides = [("ours", ours), ("triton", triton)]
        for _, server in sides:
            measure(server, *work, 1)
        for _ in range(rounds):
            for side, server in sides:
                rates[side].append(measure(server, *work, seconds))
            sides.reverse()
    ratios = [a / b for a, b in zip(rates["ours"], rates["triton"], strict=True)]
    print(
        f"{name:12} {describe(ratios)} of Triton   "
        f"inferfleet {statistics.median(rates['ours']):,.0f}/s   Triton {statistics.median(rates['triton']):,.0f}/s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; all by default")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--on-disk", action="store_true", help="keep inferfleet's queues on disk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data:
        for name in options.work or WORK:
            compare(name, options.rounds, options.seconds, ["--data-dir", data] if options.on_disk else [])


if __name__ == "__main__":
    main()
