"""`inferfleet batch`: its share of a model's capacity, and its peak memory as the file grows."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import servers

SLOW_CAPACITY, WIDTH = 64 / 0.133, 16
# The kernel's figure for a child includes what its parent held.
REPORTING = """import atexit, sys
from inferfleet.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
main()"""


def write_network(repository, name, hidden):
    """Three dense layers, in batches of up to 64."""
    graph = f"""g (float[N, {WIDTH}] x) => (float[N, 1] y) {{
        a = MatMul(x, w0) b = Relu(a) c = MatMul(b, w1) d = Relu(c) y = MatMul(d, w2) }}"""
    model, random = (
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'),
        np.random.default_rng(0),
    )
    for index, shape in enumerate([(WIDTH, hidden), (hidden, hidden), (hidden, 1)]):
        weights = random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    Path(repository, name, "1").mkdir(parents=True)
    onnx.save(model, Path(repository, name, "1", "model.onnx"))
    Path(repository, name, "config.pbtxt").write_text("max_batch_size: 64 dynamic_batching {}")


def write_rows(path, rows, width):
    numbers = np.random.default_rng(0).random((width, rows)).round(4)
    table = pa.table({"id": [f"{n:07}" for n in range(rows)]} | {f"x{n}": own for n, own in enumerate(numbers)})
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for part in table.to_batches(10_000) for row in part.to_pylist())
    else:
        (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)


def score(server, model, rows, suffix, width=WIDTH):
    """Rows a second from the command's start to its end, and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        write_rows(source := Path(folder, f"in.{suffix}"), rows, width)
        command = [
            sys.executable,
            "-c",
            REPORTING,
            "batch",
            model,
            source,
            source.with_stem("out"),
            "--url",
            server.url,
        ]
        started = time.monotonic()
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return rows / (time.monotonic() - started), int(said.split()[-1]) / 1024


def served_capacity(server, model):
    """Rows a second for full batches that are encoded beforehand."""
    flags = ["--url", server.url, "--rows=64", "--concurrency=16", "--seconds=2", "--json"]
    printed = subprocess.check_output([sys.executable, "-m", "inferfleet.cli", "bench", model, *flags])
    return json.loads(printed)["runs"][0]["answered"] / 2 * 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", default=(rows := ["slow", "onnx", "csv", "jsonl", "parquet"]), choices=rows
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with servers.repository_of("by_rows") as repository:
        write_network(repository, "tiny", 64)
        write_network(repository, "wide", 2048)
        write_network(repository, "widest", 8192)
        with servers.inferfleet(repository) as server:
            for row in options.rows:
                if row == "slow":
                    rate, _ = score(server, "by_rows", 15_000, "csv", width=1)
                    print(f"5 ms + 2 ms a row: {rate:.0f} rows/s, {rate / SLOW_CAPACITY:.0%} of its capacity")
                elif row == "onnx":
                    for model, count in ("widest", 30_000), ("wide", 100_000), ("tiny", 300_000):
                        runs = range(options.rounds)
                        pairs = [(score(server, model, count, "csv")[0], served_capacity(server, model)) for _ in runs]
                        rate, share = map(statistics.median, zip(*[(a, a / b) for a, b in pairs], strict=True))
                        print(f"ONNX, {model}: {rate:,.0f} rows/s, {share:.0%} of what bench gets")
                else:
                    for count in 100_000, 1_000_000:
                        rate, peak = score(server, "tiny", count, row)
                        print(f"{row}, {count:,} rows: {peak:.0f} MiB, {rate:,.0f} rows/s", flush=True)


if __name__ == "__main__":
    main()
