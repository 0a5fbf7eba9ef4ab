"""The model in tally.py, and steps for it."""

import json
from pathlib import Path

import numpy as np

from support.models import write_model

TENSORS = """
input { name: "x" data_type: TYPE_INT32 dims: [ -1 ] }
output { name: "sum" data_type: TYPE_INT32 dims: [ 1 ] }
output { name: "pid" data_type: TYPE_INT32 dims: [ 1 ] }
"""
STATE = 'state { input_name: "sum_in" output_name: "sum_out" data_type: TYPE_INT32 dims: [ 1 ] }'
PATIENT = "max_sequence_idle_microseconds: 600000000"


def controls(start="int32_false_true: [ 0, 1 ]", end=None, ready=None, corrid="TYPE_UINT64"):
    kinds = {"START": start, "END": end or start, "READY": ready or start, "CORRID": f"data_type: {corrid}"}
    return "".join(
        f'control_input {{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}\n'
        for kind, values in kinds.items()
    )


class Tally:
    def __init__(self, repository, name, batching, rest="", max_batch_size=8, **parameters):
        config = f"{TENSORS} max_batch_size: {max_batch_size} sequence_batching {{ {batching} }} {rest}\n"
        for key, value in parameters.items():
            config += f'parameters {{ key: "inferfleet_{key}" value {{ string_value: "{value}" }} }}\n'
        self.folder = write_model(
            repository, name, config, {"model.py": Path(__file__).parent.joinpath("model_code/tally.py").read_text()}
        )

    def _lines(self, filename):
        file = self.folder / filename
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    @property
    def batches(self):
        """Each row's first value of each input."""
        return self._lines("batches")

    @property
    def ended(self):
        return [tuple(line) for line in self._lines("ended")]

    def runs_of(self, x):
        return sum(row["x"] == x for batch in self.batches for row in batch)

    def open(self, gate):
        (self.folder / gate).touch()


def step(sequence_id, x=1, start=False, end=False, **parameters):
    marks = {"sequence_id": sequence_id, "sequence_start": start, "sequence_end": end}
    return {
        "inputs": [{"name": "x", "datatype": "INT32", "shape": [1, 1], "data": [x]}],
        "parameters": marks | parameters,
    }


def output(answer, name="sum"):
    assert "error" not in answer, answer
    (data,) = [tensor["data"] for tensor in answer["outputs"] if tensor["name"] == name]
    return data[0] if isinstance(data, list) else int(np.frombuffer(data, "<i4")[0])


def cause(answer):
    return f"{answer['error']['code']}: {answer['error']['message']}"
