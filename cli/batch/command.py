"""Checks the files, scores the rows that are left, and makes the output."""

import argparse
import asyncio
import dataclasses
import json
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, cast

import uvloop
from tqdm import tqdm

from ...runtime.process import StartError, raise_descriptor_limit
from ...runtime.settings import Settings
from ...schemas.config.hub import SOURCE
from ...schemas.config.model_config import Config, parameter
from ...schemas.config.predict import SCHEMAS
from ...schemas.fleet.catalog import digest_of
from ...schemas.wire.messages import Answer, Request
from ..bench.connecting import connected, read_config
from ..bench.link import Failure
from ..bench.over_http import HttpLink
from ..bench.target import Target, check_address, target_of
from .adapters.base import Adapter
from .adapters.choosing import adapter_for
from .checkpoint import CheckpointFile, digest_of_file
from .columns import Columns
from .pacing import Pacer, is_passing
from .reading import Csv, JsonLines, Record, Table
from .scoring import ModelChanged, Scorer
from .writing import Results, write_csv, write_json_lines

ROWS_FAILED = 3
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "csv", ".parquet": "parquet"}
# The flags that decide what a row's result is.
_DECIDING = ("column", "value", "id_column", "keep", "delimiter", "decimal", "encoding")
# A longer run may have seen its model reloaded. With fewer rows, looking for that would add much to the work.
_SHORT_RUN_SECONDS, _FEW_ROWS = 30.0, 100
_ANSWER_MARGIN_SECONDS, _CONFIG_SECONDS = 10.0, 10.0


def run(options: argparse.Namespace, settings: Settings) -> int:
    """Returns the exit status."""
    check_address(options)
    target = dataclasses.replace(target_of(options), is_background=True)
    if target.protocol == "grpc":
        raise StartError("--url must be http:// or https://; the gateway's HTTP port serves every model")
    if "parquet" in (_format_of(options.input), _format_of(options.output)):
        _parquet()
    raise_descriptor_limit()
    try:
        if not options.input.is_file():
            raise StartError(f"{options.input} is not a file")
        with CheckpointFile(options.output) as checkpoint:
            return _Batch(options, checkpoint).run(target, settings)
    except OSError as error:
        raise StartError(f"{error.filename or options.output}: {error.strerror or error}") from None


def _format_of(path: Path) -> str:
    if not (found := _FORMATS.get(path.suffix.lower())):
        raise StartError(f"the name {path} must end in one of {', '.join(_FORMATS)}, which says its format")
    return found


def _parquet() -> ModuleType:
    try:
        from . import parquet
    except ImportError:
        raise StartError("Parquet needs pyarrow. Install it with: pip install 'inferfleet[parquet]'") from None
    return parquet


def _say(text: str) -> None:
    # A file's or a server's text must not move the terminal's cursor.
    tqdm.write("".join(character if character.isprintable() else " " for character in text[:1000]), sys.stderr)


class _Batch:
    def __init__(self, options: argparse.Namespace, checkpoint: CheckpointFile) -> None:
        self._options, self._checkpoint, self._stamp = options, checkpoint, _stamp_of(options.input)
        checkpoint.is_published()
        flags = {f"--{name.replace('_', '-')}": getattr(options, name) for name in _DECIDING}
        checkpoint.begin({"input file": digest_of_file(options.input), "model": options.model, **flags})
        kind = _format_of(options.input)
        self._table: Table = (
            _parquet().Parquet(options.input)
            if kind == "parquet"
            else (Csv if kind == "csv" else JsonLines)(options.input, options)
        )

    def run(self, target: Target, settings: Settings) -> int:
        checkpoint, options = self._checkpoint, self._options
        earlier, started = checkpoint.done, time.monotonic()
        try:
            with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
                results = runner.run(self._score(target, settings))
            checkpoint.publish(lambda file: self._write(results, file))
        except ModelChanged as change:
            raise StartError(
                f"the model has changed since the first rows were scored: {change}. "
                f"Delete {checkpoint.path} to start again, or give --ignore-model-change"
            ) from None
        except (KeyboardInterrupt, StartError, OSError):
            if checkpoint.done > earlier:
                _say(f"{checkpoint.done:,} of {self._table.rows:,} rows are in {checkpoint.path}; run again to go on")
            raise
        seconds = time.monotonic() - started
        if options.json:
            print(
                json.dumps(
                    {"rows": checkpoint.done, "failed": checkpoint.failed, "resumed_at": earlier, "seconds": seconds}
                )
            )
        else:
            rows = "1 row is" if checkpoint.done == 1 else f"{checkpoint.done:,} rows are"
            print(f"{rows} in {options.output}, after {seconds:.1f} s")
        if checkpoint.failed:
            _say(f"{checkpoint.failed:,} failed, and have an 'error'. The first is {checkpoint.first_failure}")
        return ROWS_FAILED if checkpoint.failed else 0

    async def _score(self, target: Target, settings: Settings) -> Results:
        options, checkpoint, table = self._options, self._checkpoint, self._table
        columns = Columns(table, options)
        async with connected(target, settings, options) as opened:
            # NATS's link has the same methods.
            link = cast(HttpLink, opened)
            config = read_config(options.config) if options.config else await self._config(link)
            adapter = adapter_for(config, columns)

            async def send(request: Request) -> list[Answer]:
                try:
                    async with asyncio.timeout(options.timeout + _ANSWER_MARGIN_SECONDS):
                        return await link.answers(request, config)
                except TimeoutError:
                    raise Failure("connection", "no answer within --timeout") from None

            pacer = Pacer(send, options.max_in_flight, options.patience, _say)
            scorer = Scorer(table, columns, adapter, pacer, checkpoint, options.rows)
            scorer.accepts_change = options.ignore_model_change
            scorer.preview()
            for note in [*columns.notes(), *self._notes_on_rows(adapter)]:
                _say(note)
            await self._check_model(config, scorer)
            if checkpoint.done:
                _say(f"going on after row {checkpoint.done:,}")
            started = time.monotonic()
            # With `disable=None` it shows only on a terminal.
            with tqdm(total=table.rows, initial=checkpoint.done, unit=" rows", smoothing=0.02, disable=None) as bar:
                await scorer.run(lambda results: self._store(results, bar))
            if pacer.has_paused or (time.monotonic() - started > _SHORT_RUN_SECONDS and table.rows > _FEW_ROWS):
                await self._check_model(config, scorer)
        return Results(checkpoint.lines, scorer.kept, scorer.fields)

    async def _config(self, link: HttpLink) -> Config:
        """Waits for a model that is loading. A wrong address is told at once."""
        give_up_at, has_waited = time.monotonic() + self._options.patience, False
        while True:
            try:
                async with asyncio.timeout(_CONFIG_SECONDS):
                    config = await link.config()
                if not config["input"] or not config["output"]:
                    raise Failure("UNAVAILABLE", "no worker has loaded the model yet")
                return config
            except TimeoutError:
                raise Failure("timeout", f"no answer in {_CONFIG_SECONDS:g} s") from None
            except Failure as failure:
                is_wrong = not is_passing(failure) or (failure.status == "connection" and not has_waited)
                if is_wrong or time.monotonic() > give_up_at:
                    raise
                if not has_waited:
                    _say(f"waiting for the fleet: {failure}")
                has_waited = True
                await asyncio.sleep(1)

    def _notes_on_rows(self, adapter: Adapter) -> list[str]:
        rows, most = self._options.rows, adapter.most_rows
        if rows and rows > most:
            raise StartError(f"--rows: a request to this model holds at most {most}")
        if rows or most == 1 or "dynamic_batching" in adapter.config:
            return []
        return [f"each row is sent alone; if the model's rows do not affect each other, --rows {most} may be faster"]

    async def _check_model(self, config: Config, scorer: Scorer) -> None:
        checkpoint, digest = self._checkpoint, _digest_of_model(config)
        if checkpoint.done and not self._options.ignore_model_change:
            if digest != checkpoint.notes.get("model"):
                raise ModelChanged("its inputs, outputs, steps or commit differ")
            await scorer.compare_with_stored()
        if digest != checkpoint.notes.get("model"):
            checkpoint.note("model", digest)

    def _write(self, results: Results, file: BinaryIO) -> None:
        output: Path = self._options.output
        if self._checkpoint.done != self._table.rows:
            raise StartError(f"{self._checkpoint.path} has more rows than the input; delete it to start again")
        if (kind := _format_of(output)) == "parquet":
            _parquet().write_parquet(results, file, self._table)
        elif kind == "csv":
            write_csv(results, file, "," if output.suffix.lower() == ".csv" else "\t")
        else:
            write_json_lines(results, file)
        self._check_input()

    def _store(self, results: list[Record], bar: Any) -> None:
        self._check_input()
        self._checkpoint.add(results)
        bar.update(len(results))

    def _check_input(self) -> None:
        if _stamp_of(self._table.path) != self._stamp:
            raise StartError(f"{self._table.path} changed while it was read")


def _stamp_of(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _digest_of_model(config: Config) -> str:
    """Leaves out what only decides the speed, such as instances and batch sizes."""
    tensors: list[Any] = [
        [(t["name"], t["data_type"], t["dims"]) for t in config[side]] for side in ("input", "output")
    ]
    steps = [
        (step["model_name"], int(step["model_version"]))
        for step in config.get("ensemble_scheduling", {}).get("step", ())
    ]
    return digest_of([tensors, steps, [parameter(config, name) for name in (SOURCE, *SCHEMAS.values())]])
