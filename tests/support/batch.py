"""Runs `inferfleet batch` in this process, which spares each run the imports."""

import json

from inferfleet.cli.batch import command
from inferfleet.cli.options import build_parser
from inferfleet.runtime.settings import Settings


def run_batch(fleet, *arguments, protocol="http"):
    """Returns the exit status."""
    address = "--protocol=nats" if protocol == "nats" else f"--url=http://127.0.0.1:{fleet.http_port}"
    return command.run(build_parser().parse_args(["batch", address, *map(str, arguments)]), Settings(fleet.nats_url))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def scored(fleet, folder, model, rows, *flags, protocol="http"):
    """The results for some rows."""
    output = folder / f"{protocol}.jsonl"
    run_batch(fleet, model, write_lines(folder / "rows.jsonl", rows), output, *flags, protocol=protocol)
    return lines_of(output)
