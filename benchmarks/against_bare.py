"""ResNet-50 served, one image to a request, against its runtime alone at the same batch size, in alternating runs."""

import argparse
import importlib.util
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import servers
from image_callers import callers
from load import describe

from inferfleet.runtime.telemetry.kernel import count_cores

CONFIG = """
backend: "{runtime}" max_batch_size: {batch}
input {{ name: "x" data_type: TYPE_FP32 dims: [ 3, 224, 224 ] }}
output {{ name: "y" data_type: TYPE_FP32 dims: [ 1000 ] }}
dynamic_batching {{ max_queue_delay_microseconds: 500000 }}
instance_group {{ kind: {kind} }}
"""


def usable_runtimes(on_gpu):
    import onnxruntime

    has_onnx = not on_gpu or "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return [
        "pytorch",
        *["onnxruntime"] * has_onnx,
        *["tensorrt"] * bool(on_gpu and importlib.util.find_spec("tensorrt")),
    ]


def compare(runtime, repository, options):
    # Not at the top, or each caller's process would import PyTorch too.
    import bare

    batch, on_gpu = options.batch, options.gpu
    (path := repository / "resnet/1" / bare.FILES[runtime]).parent.mkdir(parents=True)
    config = CONFIG.format(runtime=runtime, batch=batch, kind="KIND_GPU" if on_gpu else "KIND_CPU")
    (repository / "resnet/config.pbtxt").write_text(config)
    bare.export(runtime, path, batch, not options.random_weights)
    images = np.random.default_rng(0).normal(size=(batch, *bare.SHAPE)).astype(np.float32)
    images *= np.linspace(0.2, 3, batch, dtype=np.float32).reshape(-1, 1, 1, 1)
    with_copies, resident = bare.load(runtime, path, images, on_gpu, count_cores())

    def repeat(run, batches):
        started = time.perf_counter()
        for _ in range(batches):
            run()
        bare.finish(on_gpu)
        return time.perf_counter() - started

    repeat(with_copies, 4)
    batches = max(4, round(options.seconds / repeat(with_copies, 2) * 2))
    with servers.inferfleet(repository) as server:
        addresses = {"NATS": f"nats://127.0.0.1:{server.nats_port}", "HTTP": server.url.removeprefix("http://")}
        while not is_loaded(server):
            time.sleep(0.1)
        with callers(addresses, "resnet", images, with_copies(), options.callers, 4 * batch) as send:
            sides = {protocol: lambda p=protocol: send(p, batches * batch) for protocol in options.protocols}
            sides["bare"] = lambda: repeat(with_copies, batches)
            sides |= {"resident": lambda: repeat(resident, batches)} if resident else {}
            rates, order = {side: [] for side in sides}, list(sides)
            for _ in range(options.rounds + 1):
                for side in order:
                    rates[side].append(batches * batch / sides[side]())
                order.reverse()
        counts = statistics_of(server)
    assert counts["inference_count"] == batch * counts["execution_count"], "a batch was not full"
    # The first round warms up.
    report(f"{runtime} on {bare.device_name(on_gpu)}, batches of {batch}", {s: r[1:] for s, r in rates.items()})


def is_loaded(server):
    (entry,) = json.load(servers.HTTP.open(f"{server.url}/v2/repository/index", b"")) or [{"state": "LOADING"}]
    assert entry["state"] != "UNAVAILABLE" or entry["reason"].startswith("no worker runs"), entry
    return entry["state"] == "READY"


def statistics_of(server):
    return json.load(servers.HTTP.open(f"{server.url}/v2/models/resnet/stats"))["model_stats"][0]


def report(title, rates):
    print(title)
    baselines = [side for side in ("bare", "resident") if side in rates]
    for side, own in rates.items():
        ratios = [
            f"{describe([a / b for a, b in zip(own, rates[baseline], strict=True)])} of {baseline}"
            for baseline in baselines
            if side not in baselines
        ]
        print(f"  {side:9}{statistics.median(own):9,.1f} images/s   {'   '.join(ratios)}".rstrip(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtimes", nargs="*", help="pytorch, onnxruntime or tensorrt; by default all that can run")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--batch", type=int, help="32 on a GPU, and 8 on a CPU")
    parser.add_argument("--callers", type=int, help="how many processes send; 8 on a GPU, and 1 on a CPU")
    parser.add_argument("--protocols", nargs="+", choices=("NATS", "HTTP"), default=["NATS", "HTTP"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=8, help="of each run")
    parser.add_argument("--random-weights", action="store_true", help="where the model hub cannot be reached")
    options = parser.parse_args()
    options.batch = options.batch or (32 if options.gpu else 8)
    options.callers = options.callers or (8 if options.gpu else 1)
    for runtime in options.runtimes or usable_runtimes(options.gpu):
        with tempfile.TemporaryDirectory() as repository:
            compare(runtime, Path(repository), options)


if __name__ == "__main__":
    main()
