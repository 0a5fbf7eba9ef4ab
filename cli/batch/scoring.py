"""Sends a file's rows to a model, and stores the results in the rows' order."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from ...runtime.process import StartError, cancel, first_of, spawn
from ...schemas.errors import InferenceError
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Answer, Request
from ...schemas.wire.tensor import Tensor
from .adapters.base import Adapter
from .cells import UnknownDecimalMark
from .checkpoint import CheckpointFile
from .columns import ERROR, ROW, Columns
from .comparing import changed_rows
from .pacing import Pacer, RowFailed
from .reading import Line, Record, Table, parse_json

# What may have been read and not yet stored, as behind a slow row. These bound the memory.
_MOST_ROWS_AHEAD, _MOST_BYTES_AHEAD = 8192, 64 << 20
_LARGEST_REQUEST_BYTES = 512 << 10
# A request cannot be split, so a live caller may wait this long for it.
_REQUEST_MICROSECONDS = 10_000
_ROWS_PREVIEWED, _ROWS_COMPARED, _SECONDS_COMPARED = 1000, 8, 10.0


class _Row(NamedTuple):
    number: int
    # Its id and the other columns that are kept.
    kept: Record
    tensors: list[Tensor]
    error: str = ""


class ModelChanged(Exception):
    """The model is not the one that scored the earlier rows. The message says how that shows."""


class Scorer:
    def __init__(
        self,
        table: Table,
        columns: Columns,
        adapter: Adapter,
        pacer: Pacer,
        checkpoint: CheckpointFile,
        rows: int | None,
    ) -> None:
        """`rows` is the size of each request, where the user has chosen it."""
        self._table, self._columns, self._adapter, self._pacer = table, columns, adapter, pacer
        self._checkpoint, self._rows, self._adapts = checkpoint, rows or 1, not rows and adapter.may_join
        self._is_numbered = not columns.has_ids and ROW not in columns.kept
        self.kept = [ROW] * self._is_numbered + columns.kept
        # An output that has the name of another column is renamed.
        self._renamed = {name: f"output.{name}" for name in (*self.kept, ERROR)}
        self.fields = {self._renamed.get(name, name): datatype for name, datatype in adapter.fields.items()}
        self.accepts_change = False
        self._pending: deque[tuple[asyncio.Task[list[Record]], int]] = deque()
        self._rows_ahead = self._bytes_ahead = 0
        self._has_sent, self._has_stored = asyncio.Event(), asyncio.Event()

    def preview(self) -> None:
        """Stops at a number that could mean two things, since the flag that settles it holds for the whole file."""
        for number, (record, fault) in itertools.islice(self._lines(), _ROWS_PREVIEWED):
            with contextlib.suppress(ValueError):
                try:
                    for source in () if fault else self._columns.sources:
                        self._columns.value(record, source)
                except UnknownDecimalMark as error:
                    raise StartError(f"{self._table.path}: row {number}: {error}") from None

    async def run(self, store: Callable[[list[Record]], None]) -> None:
        """Scores the rows that the checkpoint lacks. Their results go to `store`, in order."""
        try:
            await first_of(self._send_rows(), self._store_results(store))
        finally:
            for task, _ in self._pending:
                cancel(task)
            await asyncio.gather(*(task for task, _ in self._pending), return_exceptions=True)

    async def compare_with_stored(self) -> None:
        """Scores the first rows again, and raises ModelChanged if their answers have changed."""
        rows, stored, alone = list[_Row](), list[Record](), list[Record]()
        stop_at = time.monotonic() + _SECONDS_COMPARED
        for line, result in zip(self._lines(), map(parse_json, self._checkpoint.lines()), strict=False):
            if ERROR not in result:
                rows.append(self._row(*line))
                stored.append(result)
                alone += await self._score(rows[-1:])
            if len(rows) == _ROWS_COMPARED or (rows and time.monotonic() > stop_at):
                break
        if not changed_rows(stored, alone, alone):
            return
        together = [result for [result] in await asyncio.gather(*(self._score([row]) for row in rows))]
        changed = changed_rows(stored, alone, together)
        # Rounding can turn a near tie between two tokens, and the rest of that text then differs.
        if len(changed) > (len(rows) // 2 if generates_text(self._adapter.config) else 0):
            raise ModelChanged(f"it now gives another answer for row {rows[changed[0]].number}")

    def _lines(self) -> Iterator[tuple[int, Line]]:
        wanted = {*self._columns.kept, *(name for source in self._columns.sources for name in source.columns)}
        return enumerate(self._table.lines(wanted), 1)

    def _row(self, number: int, line: Line) -> _Row:
        record, fault = line
        kept = {ROW: number} if self._is_numbered else {}
        for name in self._columns.kept:
            kept[name] = _as_json(record.get(name))
        try:
            return _Row(number, kept, [] if fault else self._adapter.inputs(record, number), fault)
        except ValueError as error:
            return _Row(number, kept, [], str(error))
        except InferenceError as error:
            return _Row(number, kept, [], error.message)

    def _chunks(self) -> Iterator[tuple[list[_Row], int]]:
        """Yields runs of rows that can share a request, and their bytes."""
        chunk, size, form = list[_Row](), 0, None
        for number, line in itertools.islice(self._lines(), self._checkpoint.done, None):
            row = self._row(number, line)
            own_form = None if row.error else [(tensor.name, tensor.shape) for tensor in row.tensors]
            if chunk and (own_form != form or len(chunk) >= self._rows or size >= _LARGEST_REQUEST_BYTES):
                yield chunk, size
                chunk, size = [], 0
            chunk.append(row)
            form = own_form
            size += sum([len(tensor.data) for tensor in row.tensors])
            size += sum([len(value) for value in row.kept.values() if type(value) in (str, list, dict)])
        if chunk:
            yield chunk, size

    async def _send_rows(self) -> None:
        for chunk, size in self._chunks():
            self._pending.append((spawn(self._score_or_fail(chunk), is_vital=False), size))
            self._rows_ahead, self._bytes_ahead = self._rows_ahead + len(chunk), self._bytes_ahead + size
            self._has_sent.set()
            # Lets the request take its turn, and answers be read.
            await asyncio.sleep(0)
            await self._pacer.wait_for_room()
            while self._rows_ahead >= _MOST_ROWS_AHEAD or self._bytes_ahead >= _MOST_BYTES_AHEAD:
                self._has_stored.clear()
                await self._has_stored.wait()
        while self._pending:
            self._has_stored.clear()
            await self._has_stored.wait()

    async def _store_results(self, store: Callable[[list[Record]], None]) -> None:
        while True:
            while not self._pending:
                self._has_sent.clear()
                await self._has_sent.wait()
            task, size = self._pending[0]
            if isinstance(results := await task, Exception):
                raise results
            store(results)
            self._pending.popleft()
            self._rows_ahead, self._bytes_ahead = self._rows_ahead - len(results), self._bytes_ahead - size
            self._has_stored.set()

    async def _score_or_fail(self, chunk: list[_Row]) -> Any:
        """Returns what ends the run instead of raising it, since the rows before it are stored first."""
        try:
            return await self._score(chunk)
        except Exception as error:
            return error

    async def _score(self, chunk: list[_Row]) -> list[Record]:
        if chunk[0].error:
            return [row.kept | {ERROR: row.error} for row in chunk]
        request = Request(_joined(chunk), parameters=self._adapter.parameters)
        try:
            answers = await self._pacer.call(request, chunk[0].number)
            results = self._adapter.results(answers, len(chunk))
        except (RowFailed, ValueError) as error:
            if len(chunk) == 1:
                return [chunk[0].kept | {ERROR: str(error)}]
            # Until the row at fault stands alone.
            middle = len(chunk) // 2
            return await self._score(chunk[:middle]) + await self._score(chunk[middle:])
        for answer in answers[:1]:
            self._learn_from(answer)
        if self._renamed.keys() & results[0].keys():
            results = [{self._renamed.get(name, name): value for name, value in one.items()} for one in results]
        return [row.kept | result for row, result in zip(chunk, results, strict=True)]

    def _learn_from(self, answer: Answer) -> None:
        if answer.model_version != (earlier := self._checkpoint.notes.get("model_version")):
            if earlier is not None and not self.accepts_change:
                raise ModelChanged(f"version {answer.model_version} answers, and not --model-version {earlier}")
            self._checkpoint.note("model_version", answer.model_version)
        if self._adapts and (rows := answer.served.get("batch_size")):
            fitting = int(_REQUEST_MICROSECONDS * rows / max(1, answer.served["compute_infer_us"]))
            # A power of two, so that requests fill a batch.
            self._rows = min(1 << (max(1, fitting).bit_length() - 1), self._adapter.most_rows, 2 * self._rows, 1024)


def _joined(chunk: list[_Row]) -> list[Tensor]:
    if len(chunk) == 1:
        return chunk[0].tensors
    return [
        Tensor(own[0].name, own[0].datatype, (len(chunk), *own[0].shape[1:]), b"".join([one.data for one in own]))
        for own in zip(*(row.tensors for row in chunk), strict=True)
    ]


def _as_json(value: Any) -> Any:
    """Parquet has values that JSON lacks, such as bytes and dates."""
    return value if type(value) in (str, int, float) else msgspec.to_builtins(value, str_keys=True, enc_hook=str)
