"""Closed-loop HTTP load, from wrk."""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile


def requests_per_second(url, body, connections, seconds, more_lua=""):
    if not shutil.which("wrk"):
        sys.exit("the benchmarks need wrk: sudo apt-get install wrk")
    with tempfile.NamedTemporaryFile() as payload, tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        payload.write(body)
        script.write(f'wrk.method = "POST"\nwrk.body = io.open("{payload.name}", "rb"):read("*a")\n{more_lua}')
        payload.flush()
        script.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", "-s", script.name, url]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"requests failed:\n{report}")
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def describe(ratios):
    low, median, high = statistics.quantiles(ratios, n=4)
    return f"{median:.2f}x (quartiles {low:.2f} and {high:.2f})"
