"""Writes small models into a repository."""

import json
import textwrap
from pathlib import Path

import onnx
import onnx.parser

from inferfleet.schemas.config.model_config import data_type_of
from inferfleet.schemas.wire.tensor import DATATYPES

X_TO_Y = """
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ -1 ] } ]
"""
_IMPORTS = "import json\nimport numpy as np\nimport triton_python_backend_utils as pb_utils\n"


def parameters(**given):
    """Entries whose names begin with `inferfleet_`."""
    return "".join(f'parameters {{ key: "inferfleet_{k}" value {{ string_value: "{v}" }} }}' for k, v in given.items())


def write_model(repository, name, config, files, versions=(1,)):
    folder = repository / name
    for version in versions:
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        for filename, content in files.items():
            (folder / str(version) / filename).write_bytes(content.encode() if isinstance(content, str) else content)
    if config is not None:
        folder.mkdir(exist_ok=True)
        (folder / "config.pbtxt").write_bytes(config.encode() if isinstance(config, str) else config)
    return folder


def python_model(repository, name, config, source, versions=(1,)):
    return write_model(repository, name, config, {"model.py": _IMPORTS + textwrap.dedent(source)}, versions)


def onnx_model(repository, name, graph, config=None, filename="model.onnx"):
    """`graph` is in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    return write_model(repository, name, config, {filename: model.SerializeToString()})


def echo_model(repository, name="echo"):
    """Has an optional input and an output for each datatype, and returns what it is given."""
    config = "".join(
        f'input {{ name: "{kind}" data_type: {data_type_of(kind)} dims: [ -1, -1 ] optional: true }}\n'
        f'output {{ name: "{kind}_out" data_type: {data_type_of(kind)} dims: [ -1, -1 ] }}\n'
        for kind in DATATYPES
    )
    source = """
        class TritonPythonModel:
            def execute(self, requests):
                return [
                    pb_utils.InferenceResponse([pb_utils.Tensor(t.name() + "_out", t.as_numpy()) for t in r.inputs()])
                    for r in requests
                ]
    """
    return python_model(repository, name, config, source)


class Puppet:
    """The model in puppet.py, and a test's hold on it."""

    def __init__(self, repository, name="puppet", config="max_batch_size: 8 dynamic_batching {}", versions=(1,)):
        tensors = X_TO_Y + 'output [ { name: "negated" data_type: TYPE_FP32 dims: [ -1 ] } ]\n'
        source = Path(__file__).parent.joinpath("model_code/puppet.py").read_text()
        self.folder = write_model(repository, name, tensors + config, {"model.py": source}, versions)

    @property
    def batches(self):
        """The request ids of each batch that has started."""
        file = self.folder / "batches"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    @property
    def started(self):
        return [request_id for batch in self.batches for request_id in batch]

    def open(self, gate):
        (self.folder / gate).touch()

    def has(self, filename):
        return (self.folder / filename).exists()
