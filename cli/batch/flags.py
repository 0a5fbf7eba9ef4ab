"""The flags of `inferfleet batch`. Every role builds them, so this imports nothing that does the work."""

from typing import Any

from .. import values
from ..bench.flags import add_access_flags

SUMMARY = "Score a JSONL, CSV or Parquet file through a model. Run it again to go on after an interruption."


def add_flags(command: Any) -> None:
    command.argument("model", "the model's name", metavar="MODEL")
    command.argument("input", "the rows: a .jsonl, .csv, .tsv or .parquet file", type=values.path, metavar="IN")
    command.argument("output", "the results: a new file of any of those kinds", type=values.path, metavar="OUT")
    command.flag("--model-version", values.version, None, "N", "its version; the newest by default")

    command.repeatable("--column", [], "INPUT=A,B", "the columns of an input; A..B is a range")
    command.repeatable("--value", [], "NAME=VALUE", "an input or a parameter that is the same for every row")
    command.flag("--id-column", str, None, "NAME", "the column that names each row; `id` by default")
    command.flag("--keep", values.names, [], "A,B", "other columns to copy into the output")
    meaning = "what separates a CSV file's cells, or `tab`; by default what its header has"
    command.flag("--delimiter", values.delimiter, None, "CHARACTER", meaning)
    command.flag("--decimal", values.one_of("point", "comma"), None, "MARK", "point or comma, in numbers such as 1,5")
    meaning = "of an input that has no byte-order mark, such as windows-1252"
    command.flag("--encoding", str, "utf-8", "NAME", meaning)

    meaning = "rows in each request; by default 1, or several where the fleet would join them anyway"
    command.flag("--rows", values.count, None, "N", meaning)
    command.flag("--max-in-flight", values.count, 1024, "N", "the most requests under way")
    command.flag("--timeout", values.duration, "3600s", "TIME", "for each request, with its wait in the queue")
    command.flag("--patience", values.duration, "600s", "TIME", "stop once the fleet has refused everything this long")
    command.argument("--ignore-model-change", "go on although the model has changed", action="store_true")

    command.flag("--protocol", values.one_of("http", "nats"), None, "NAME", "http or nats; http by default")
    command.flag("--url", str, None, "URL", "http:// or https://; by default where `up` listens")
    command.flag("--config", values.path, None, "FILE", "a config.pbtxt to use instead of asking the server")
    add_access_flags(command)
    command.argument("--json", "print the counts as one JSON object", action="store_true")
