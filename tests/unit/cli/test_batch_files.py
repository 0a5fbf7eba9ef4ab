"""How `inferfleet batch` reads rows, keeps its checkpoint and writes results, with no fleet."""

import csv
import datetime
import io
import json
from decimal import Decimal
from math import inf, nan

import pytest

from inferfleet.cli.batch.adapters.choosing import adapter_for
from inferfleet.cli.batch.cells import CellKind, CellParser
from inferfleet.cli.batch.checkpoint import CheckpointFile
from inferfleet.cli.batch.columns import Columns
from inferfleet.cli.batch.comparing import changed_rows
from inferfleet.cli.batch.reading import Csv, JsonLines
from inferfleet.cli.batch.writing import Results, write_csv
from inferfleet.cli.options import build_parser
from inferfleet.runtime.process import StartError
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.wire.messages import Answer
from inferfleet.schemas.wire.tensor import make_tensor

CLEAN = "id,size,town\n007,1.5,Zürich\n008,-2,Ely\n"
ROWS = [({"id": "007", "size": "1.5", "town": "Zürich"}, ""), ({"id": "008", "size": "-2", "town": "Ely"}, "")]


def options_of(*flags):
    return build_parser().parse_args(["batch", "model", "in", "out", *flags])


def table_of(folder, content, *flags, kind=Csv):
    (path := folder / "in").write_bytes(content.encode() if isinstance(content, str) else content)
    return kind(path, options_of(*flags))


def results_of(records, kept=("id",), **fields):
    return Results(lambda: (json.dumps(record).encode() + b"\n" for record in records), list(kept), fields)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace(",", ";").replace("\n", ";;\n\n;;;;\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\n" + CLEAN.replace(",", ", "),
    ],
)
def test_a_spreadsheets_csv_reads_as_a_clean_one(tmp_path, content):
    table = table_of(tmp_path, content)
    assert (table.columns, table.rows) == (["id", "size", "town"], 2)
    assert [({name: row[name] for name in table.columns}, fault) for row, fault in table.lines(())] == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "not valid utf-8.*--encoding"),
        ("id,x\n1,2".encode("utf-16-le"), "zero bytes"),
        ('id,x\n1,2\n2,"open\n3,4\n', "begins on line 3"),
        ("a1,0.5,2\na2,1,3\n", "first line must name the columns"),
        ("x,x\n1,2\n", "two columns named 'x'"),
        ("\n", "is empty"),
    ],
)
def test_a_csv_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(StartError, match=cause):
        table_of(tmp_path, content)


def test_a_broken_row_is_marked_and_the_rest_are_read(tmp_path):
    table = table_of(tmp_path, f"{CLEAN}009,1,5,Ely\n010,1\n".encode("cp1252"), "--encoding=windows-1252")
    *good, long, short = table.lines(())
    assert good == ROWS and "has 4 cells" in long[1] and "has 2 cells" in short[1]
    table = table_of(tmp_path, '{"a": 1}\r\n\r\n{"a":\r\n[1]\r\n{"b": 2}'.encode("utf-16"), kind=JsonLines)
    assert table.columns == ["a", "b"] and [fault[:6] for _, fault in table.lines(())] == ["", "line 3", "line 4", ""]


@pytest.mark.parametrize(
    ("text", "kind", "decimal", "value"),
    [
        ("-1,5", CellKind.NUMBER, "comma", -1.5),
        ("1.234", CellKind.NUMBER, "point", 1.234),
        ("1.234", CellKind.NUMBER, "comma", ValueError),
        ("1.000", CellKind.INTEGER, None, ValueError),
        ("1,234", CellKind.NUMBER, "point", ValueError),
        ("1_0", CellKind.NUMBER, None, ValueError),
        ("9007199254740993.0", CellKind.INTEGER, None, 9007199254740993),
        ("2.5", CellKind.INTEGER, None, ValueError),
        ("1e999999999", CellKind.INTEGER, None, ValueError),
        ("[1,5]", CellKind.NUMBER, "comma", [1, 5]),
        ("007", CellKind.ANY, None, "007"),
        ("a, b.", CellKind.ANY, "comma", "a, b."),
    ],
)
def test_a_cell_of_a_file_with_semicolons(text, kind, decimal, value):
    parser = CellParser(decimal, ";")
    if value is ValueError:
        with pytest.raises(ValueError):
            parser.parse(text, kind)
    else:
        assert parser.parse(text, kind) == value


def test_columns_go_to_inputs_by_name_range_and_value_and_a_row_keeps_its_shape(tmp_path):
    config, _ = parse_config(
        b"""backend: "fil"
        input { name: "x" data_type: TYPE_FP32 dims: [ -1, 2 ] }
        input { name: "ids" data_type: TYPE_INT64 dims: [ -1, -1 ] }
        input { name: "on" data_type: TYPE_BOOL dims: [ -1, 1 ] }
        output { name: "y" data_type: TYPE_FP32 dims: [ -1, 2 ] }
        output { name: "b" data_type: TYPE_STRING dims: [ 1 ] }""",
        "config.pbtxt",
    )
    flags = ["--column=x=a..b", "--value=on=true", "--value=depth=3"]
    table = table_of(tmp_path, 'a,b,IDS\n0.5,,"[1,2,3]"\n')
    adapter = adapter_for(config, Columns(table, options_of(*flags)))
    x, ids, on = adapter.inputs(next(table.lines(()))[0], 1)
    assert x == make_tensor("x", "FP32", [1, 2], [0.5, nan]) and ids == make_tensor("ids", "INT64", [1, 3], [1, 2, 3])
    assert on.values() == [True] and adapter.parameters == {"depth": 3}
    outputs = [make_tensor("y", "FP32", [1, 2], [0.1, -inf]), make_tensor("b", "BYTES", [1], [b"\xff"])]
    assert adapter.results([Answer("1", outputs, {}, {}, 0)], 1) == [{"y": [0.1, -inf], "b": {"b64": "/w=="}}]


@pytest.mark.parametrize("flags", [(), ("--column=x=a..c",)])
def test_fields_of_json_are_never_put_into_a_tensor_in_a_guessed_order(tmp_path, flags):
    config, _ = parse_config(b'backend: "fil" input { name: "x" data_type: TYPE_FP32 dims: [ 3 ] }', "config.pbtxt")

    def last_input(rows, flags):
        lines = [json.dumps({name: {"a": 1, "b": 2, "c": 3, "id": 0}[name] for name in row.split()}) for row in rows]
        table = table_of(tmp_path, "\n".join(lines), kind=JsonLines)
        adapter = adapter_for(config, Columns(table, options_of(*flags)))
        return adapter.inputs(list(table.lines(()))[-1][0], 1)[0].values()

    assert last_input(["a c id", "id a b c", "a b c id"], flags) == [1, 2, 3]
    for rows in [["a b c", "b a c"], ["a b c", "c b a"]] + [["a c", "b c"]] * (not flags):
        with pytest.raises(StartError, match="one order"):
            last_input(rows, flags)
    assert last_input(["a c b", "c b a"], ["--column=x=a,b,c"]) == [1, 2, 3]


def test_csv_keeps_formulas_as_text_and_negative_numbers_as_numbers():
    texts = ["=A1", "+1+1", "-1+1", "@SUM(A1)", "\tx", " =1", "-5", "-2.5e-3", "a;=b"]
    records = [{"id": text, "out": {"=k": [text, -1]}, "ragged": [0] * n} for n, text in enumerate(texts)]
    write_csv(results_of(records), file := io.BytesIO(), ",")
    header, *rows = csv.reader(io.StringIO(file.getvalue().decode()))
    assert header == ["id", "out.=k.0", "out.=k.1", "ragged", "error"]
    wanted = [f"'{text}" for text in texts[:6]] + texts[6:]
    assert [row[:3] for row in rows] == [[text, text, "-1"] for text in wanted] and rows[2][3] == "[0,0]"
    assert b'"a;=b",-1,' in file.getvalue()


def test_parquet_keeps_the_types_of_ids_and_tensors(tmp_path, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    from inferfleet.cli.batch import parquet

    monkeypatch.setattr(parquet, "_PART_BYTES", 700)
    times = pa.array(range(1, 21), pa.timestamp("ns", "UTC"))
    given = {"id": times, "price": [Decimal("1.10")] * 20, "day": [datetime.date(2024, 1, 2)] * 20}
    given["kind"] = pa.array(["a", "b"] * 10).dictionary_encode()
    pq.write_table(pa.table(given), tmp_path / "in.parquet", row_group_size=7)
    table = parquet.Parquet(tmp_path / "in.parquet")
    assert list(table.lines(["price", "day"])) == [({"price": "1.10", "day": "2024-01-02"}, "")] * 20
    records = [{"error": "no"}] * 10 + [{"y": [0.1], "n": n, "mixed": {"a": n}, "empty": {}} for n in range(9)]
    records.append({"y": [-inf], "n": 0.5, "mixed": "text"})
    with (tmp_path / "out").open("wb") as file:
        parquet.write_parquet(results_of(records, given, y="FP32", n=""), file, table)
    found = pq.read_table(tmp_path / "out")
    assert found["id"].combine_chunks() == times and found["kind"].to_pylist() == ["a", "b"] * 10
    assert found["y"].type == pa.list_(pa.float32()) and found["n"].to_pylist()[-2:] == [8, 0.5]
    assert found["mixed"].to_pylist()[-2:] == ['{"a":8}', '"text"']
    assert found["error"].to_pylist() == ["no"] * 10 + [None] * 10


def test_a_checkpoint_that_is_cut_anywhere_has_the_rows_before_the_cut(tmp_path):
    records = [{"id": "é", "y": 1}, {"id": 2, "error": "a\nb"}, {"id": 3, "y": None}]
    with CheckpointFile(tmp_path / "out") as checkpoint:
        checkpoint.begin({"model": "m"})
        checkpoint.note("model_version", "1")
        checkpoint.add(records)
    whole = checkpoint.path.read_bytes()
    for length in range(len(whole) + 1):
        checkpoint.path.write_bytes(whole[:length])
        with CheckpointFile(tmp_path / "out") as again:
            again.begin({"model": "m"})
            assert again.done == max(0, whole[:length].count(b"\n") - 2)
            again.add(records[again.done :])
            assert list(map(json.loads, again.lines())) == records and again.failed == 1
    checkpoint.path.write_bytes(whole.replace(b'"format":1', b'"format":2'))
    with pytest.raises(StartError, match="has format 2"):
        CheckpointFile(tmp_path / "out")


def test_a_run_that_ended_just_after_making_its_output_is_finished_and_a_newcomer_is_kept(tmp_path):
    output = tmp_path / "out"
    with CheckpointFile(output) as checkpoint:
        checkpoint.begin({})
        checkpoint.add([{"y": 1}])
        with pytest.raises(StartError, match="is not overwritten"):
            checkpoint.publish(lambda file: (file.write(b"ours"), output.write_text("theirs")))
        assert output.read_text() == "theirs"
    output.write_text("ours")
    with CheckpointFile(output) as checkpoint:
        checkpoint.publish(lambda file: file.write(b"again"))
    assert output.read_text() == "ours" and list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    ("stored", "alone", "together", "is_changed"),
    [
        ([1, 0.0001], [1, 0.0002], [1, 0.0002], False),
        ([1, nan], [1.01, nan], [1.01, nan], True),
        ([1, 0.5], [1.02, 0.5], [1.01, 0.5], False),
        ([1, 0.5], [2, 0.5], [2.01, 0.5], True),
        ("cat", "dog", "dog", True),
        ("cat", "dog", "hen", False),
    ],
)
def test_a_model_has_changed_if_it_differs_more_than_from_itself(stored, alone, together, is_changed):
    assert changed_rows([{"y": stored}], [{"y": alone}], [{"y": together}]) == [0] * is_changed
