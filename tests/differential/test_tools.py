"""Triton's own programs: perf_analyzer runs against inferfleet, and `up` knows each flag of tritonserver."""

import os
import re
import subprocess

import pytest
import servers

from inferfleet.cli.options import build_parser
from inferfleet.cli.up.triton_flags import translate
from inferfleet.runtime.process import StartError

# It counts requests instead of time, and takes any spread between its windows for stable.
SHORT = ("--measurement-mode=count_windows", "--measurement-request-count=20", "--stability-percentage=100000")


@pytest.mark.parametrize(
    ("protocol", "model", "flags"),
    [
        ("http", "add", []),
        ("grpc", "add", []),
        ("grpc", "add", ["--streaming"]),
        ("http", "add", ["--shared-memory=system"]),
        ("grpc", "add", ["--shared-memory=system"]),
        ("grpc", "tally", ["--streaming"]),
        ("http", "nesting", []),
    ],
    ids=str,
)
def test_perf_analyzer_completes_and_counts_requests(ports, protocol, model, flags):
    (program, environment), (http_port, grpc_port, _) = servers.perf_analyzer(), ports[1]
    address = f"127.0.0.1:{grpc_port if protocol == 'grpc' else http_port}"
    command = [program, "-i", protocol, "-u", address, "-m", model, "--input-data=zero", "--concurrency-range=2"]
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | environment
    ended = subprocess.run([*command, *SHORT, *flags], env=environment, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    for counted in ("Request count", "Successful request count"):
        assert int(re.search(rf"{counted}: (\d+)", ended.stdout)[1]) > 0, ended.stdout


def test_up_knows_every_flag_of_tritonserver(ports):
    usage = subprocess.run([servers.tritonserver(), "--help"], capture_output=True, text=True)
    flags = set(re.findall(r"^  (--[a-z0-9-]+) <", usage.stdout + usage.stderr, re.MULTILINE))
    ours = build_parser()._subparsers._group_actions[0].choices["up"]._option_string_actions

    def is_passed_on(flag):
        try:
            return f"{flag}=1" in translate([f"{flag}=1"]).arguments
        except StartError:
            return False

    assert len(flags) > 70 and set(filter(is_passed_on, flags)) <= ours.keys()
