"""Reads and writes Parquet, a part at a time. It needs the extra `parquet`."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ...runtime.process import StartError
from ...schemas.errors import quoted
from ...schemas.wire.arrays import dtype_of
from .columns import ERROR
from .reading import Line, Record, Table, parse_json
from .writing import Results, as_json_text

_PART_BYTES, _MOST_ROWS_READ = 4 << 20, 4096
_MOST_FIELDS = 1024
_UNFIT = (pa.ArrowException, OverflowError, ValueError, TypeError)


class Parquet(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.schema, self.rows = file.schema_arrow, file.metadata.num_rows
            size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            # pandas stores an index that has no name as such a column.
            self.columns = names = [name for name in self.schema.names if not name.startswith("__index_level_")]
        self._rows_a_part = max(1, min(_MOST_ROWS_READ, _PART_BYTES * self.rows // (size or 1)))
        if len(set(names)) < len(names):
            raise StartError(f"{path} has two columns named {quoted(max(names, key=names.count))}")

    @contextlib.contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (*_UNFIT, OSError) as error:
            raise StartError(f"{self.path} cannot be read as Parquet: {error}") from None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        # Without a buffer's size it reads whole row groups, and one may be the whole file.
        with (
            self.path.open("rb") as raw,
            self._refusing_damage(),
            pq.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False) as file,
        ):
            yield file

    def parts(self, names: list[str]) -> Iterator[Any]:
        with self._opened() as file:
            # A name also selects the columns that begin with it and a dot.
            for part in file.iter_batches(self._rows_a_part, columns=names, use_threads=False):
                yield part.select(names)

    def lines(self, wanted: Collection[str]) -> Iterator[Line]:
        names = [name for name in self.columns if name in wanted] or self.columns[:1]
        count = 0
        with self._refusing_damage():
            for part in self.parts(names):
                count += len(part)
                for cells in zip(*map(_plain, part.columns), strict=True):
                    yield dict(zip(names, cells, strict=True)), ""
            if count != self.rows:
                raise ValueError(f"it has {count} rows, and says that it has {self.rows}")


def _plain(column: Any) -> list[Any]:
    """Python's times have no nanoseconds, so times and decimals are read as their text."""
    if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type):
        column = column.cast(pa.string())
    return column.to_pylist()


def write_parquet(results: Results, file: BinaryIO, table: Table) -> None:
    """Columns that are kept from Parquet keep their types. One whose values share no type holds JSON as text."""
    copied = [name for name in results.kept if name in table.columns] if isinstance(table, Parquet) else []
    types = _types_of(results, copied)
    originals = table.parts(copied) if isinstance(table, Parquet) and copied else iter(())
    fields = {name: pa.string() if own is None else own for name, own in types.items()}
    if isinstance(table, Parquet):
        fields |= {name: table.schema.field(name).type for name in copied}
    schema, ahead = pa.schema(fields), pa.schema({name: fields[name] for name in copied}).empty_table()
    with pq.ParquetWriter(file, schema) as writer:
        for records in _parts(results):
            while copied and len(ahead) < len(records):
                ahead = pa.concat_tables([ahead, pa.Table.from_batches([next(originals)]).cast(ahead.schema)])
            arrays = [
                ahead[name][: len(records)] if name in copied else _array(records, name, own)
                for name, own in types.items()
            ]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
            ahead = ahead.slice(len(records)) if copied else ahead


def _parts(results: Results) -> Iterator[list[Record]]:
    records, size = list[Record](), 0
    for line in results.lines():
        records.append(parse_json(line))
        # A row's objects take more memory than its text.
        if (size := size + len(line) + 100) >= _PART_BYTES:
            yield records
            records, size = [], 0
    if records:
        yield records


def _array(records: list[Record], name: str, own_type: Any) -> Any:
    values = [record.get(name) for record in records]
    if own_type is None:
        return pa.array([None if value is None else as_json_text(value) for value in values], pa.string())
    return pa.array(values, own_type)


def _types_of(results: Results, copied: list[str]) -> Record:
    """The type of each column, or None for one that has none."""
    types: Record = dict.fromkeys([*results.kept, *results.fields], pa.null())
    for records in _parts(results):
        for name in dict.fromkeys(name for record in records for name in record if name not in (*copied, ERROR)):
            if (known := types.get(name, pa.null())) is None:
                continue
            try:
                found = pa.infer_type([record.get(name) for record in records])
                schemas = [pa.schema({name: own}) for own in (known, found)]
                joint = pa.unify_schemas(schemas, promote_options="permissive")[0].type
                types[name] = joint if _is_storable(joint) else None
            except _UNFIT:
                types[name] = None
    types = {name: _as_declared(own, results.fields.get(name, "")) for name, own in types.items()}
    # Inferring looks at only some of the values.
    for records in _parts(results):
        for name in types.keys() - copied:
            try:
                _array(records, name, types[name])
            except _UNFIT:
                types[name] = None
    return types | {ERROR: pa.string()}


def _as_declared(found: Any, datatype: str = "") -> Any:
    """Gives a tensor's numbers their own type, since JSON has only two."""
    if found is None or datatype in ("", "BYTES"):
        return found
    if pa.types.is_list(found):
        return pa.list_(_as_declared(found.value_type, datatype))
    return pa.float32() if datatype in ("FP16", "BF16") else pa.from_numpy_dtype(dtype_of(datatype))


def _is_storable(own: Any) -> bool:
    if pa.types.is_struct(own):
        return 0 < own.num_fields <= _MOST_FIELDS and all(_is_storable(field.type) for field in own)
    return not pa.types.is_list(own) or _is_storable(own.value_type)
