"""The files that `inferfleet batch` reads."""

import argparse
import contextlib
import io
from datetime import date

from fuzz.targets.base import as_json, config_of, folder_with, target
from inferfleet.cli.batch.adapters.choosing import adapter_for
from inferfleet.cli.batch.checkpoint import CheckpointFile
from inferfleet.cli.batch.columns import Columns
from inferfleet.cli.batch.reading import Csv, JsonLines
from inferfleet.cli.batch.scoring import Scorer
from inferfleet.cli.batch.writing import Results, write_csv
from inferfleet.runtime.process import StartError
from inferfleet.schemas.config.predict import describe_calls
from inferfleet.schemas.wire.generation import describe_tensors
from inferfleet.schemas.wire.messages import dump_json

OPTIONS = argparse.Namespace(
    encoding="utf-8", delimiter=None, decimal=None, column=[], value=[], id_column=None, keep=[]
)
TENSORS = config_of(
    """name: "m" backend: "python" max_batch_size: 2 output { name: "y" data_type: TYPE_FP32 dims: 1 }
    input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 2 ] }, { name: "n" data_type: TYPE_INT8 dims: 1 },
    { name: "prompt" data_type: TYPE_STRING dims: -1 optional: true } ]"""
)
FUNCTION, GENERATOR = config_of('name: "f" backend: "function"'), config_of('name: "g" backend: "llm"')
_ARGUMENTS = {"x": {"type": "array", "items": {}}, "n": {"type": "integer"}, "prompt": {}}
describe_calls(FUNCTION, {"input": {"properties": _ARGUMENTS}, "output": {}})
describe_tensors(GENERATOR)
_ROW = {"id": 7, "x": [[1.5, 2]], "n": 3, "prompt": "a", "temperature": 0.5}


def prepare_rows(name, data, read):
    """A file is refused at the start, or each of its rows gets a request or an error that can be stored."""
    with folder_with({name: data}) as folder:
        for config in (TENSORS, FUNCTION, GENERATOR):
            with contextlib.suppress(StartError):
                table = read(folder / name)
                columns = Columns(table, OPTIONS)
                scorer = Scorer(table, columns, adapter_for(config, columns), None, None, None)
                scorer.preview()
                rows = [scorer._row(*line) for line in scorer._lines()]
                assert len(rows) == table.rows
                lines = [dump_json(row.kept | {"error": row.error}) for row in rows]
                write_csv(Results(lines.__iter__, scorer.kept, scorer.fields), io.BytesIO(), ",")


@target(
    b'id,x,n,prompt,temperature\r\n007,"[1.5, 2]",3.0,"a ""b""\n",0.5\r\n\r\n',
    "sep=;\nID;x;n;prompt\n1;[[1,2]];1e1;é\n".encode("utf-16"),
)
def csv_rows(data):
    prepare_rows("in.csv", data, lambda path: Csv(path, OPTIONS))


@target(
    as_json(_ROW),
    as_json(_ROW) + b"\n\n" + as_json({"n": "1", "prompt": {"b64": "YQ=="}, "messages": [], "input_ids": [1]}),
)
def json_rows(data):
    prepare_rows("in.jsonl", data, lambda path: JsonLines(path, OPTIONS))


def _parquet():
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([_ROW | {"id": date(2030, 1, 1)}, {"prompt": "b"}])
    pyarrow.parquet.write_table(table, file := io.BytesIO(), compression="none", store_schema=False)
    return file.getvalue()


@target(_parquet, needs="pyarrow")
def parquet_rows(data):
    from inferfleet.cli.batch.parquet import Parquet

    prepare_rows("in.parquet", data, Parquet)


_HEADER = b'{"inferfleet":"batch checkpoint","format":1,"run":{"model":"m"},"token":"0123456789abcdef"}\n'


@target(_HEADER + b'["model_version","1"]\n{"id":"007","y":[0.5]}\n{"id":"8","error":"why"}\n{"id":')
def checkpoint(data):
    """One that is damaged is refused, or gives the rows before the damage."""
    with folder_with({"out.csv.checkpoint": data}) as folder, contextlib.suppress(StartError):
        with CheckpointFile(folder / "out.csv") as file:
            file.begin({"model": "m"})
            file.add([{"id": "9"}])
            assert len(list(file.lines())) == file.done
            file.publish(lambda output: write_csv(Results(file.lines, ["id"], {}), output, ","))
        assert [path.name for path in folder.iterdir()] == ["out.csv"]
