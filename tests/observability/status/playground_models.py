"""A small model of each kind that the playground has a form for."""

from support.llm.llm_models import tiny_model
from support.models import X_TO_Y, echo_model, python_model, write_model
from support.sequences import PATIENT, Tally

# It means something to HTML, to a URL and to a shell.
ODD_NAME = "<img src=x onerror=alert(1)> it's 100% #1? $(exit)"

_FUNCTIONS = """
import asyncio, datetime, enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

class Colour(enum.Enum):
    RED = "red"

@dataclass
class Tree:
    size: Annotated[int, msgspec.Meta(gt=3)]
    planted: datetime.date
    branches: "list[Tree]"

def repeat(text: str, times: int = 1):
    if times < 0:
        raise ValueError(text)
    return text * times

def kinds(
    count: int, share: Annotated[float, msgspec.Meta(gt=0, lt=1)], flag: bool, colour: Colour, tree: Tree,
    pair: tuple[int, str], array: np.ndarray, maybe: int | None,
    level: Literal[1, 2] = 2, strict: bool = True, note: str = "usual", tags: list[str] = ["usual"],
):
    return {name: value for name, value in locals().items() if name != "tree"}

def measure(image: bytes, label: str = ""):
    return [len(image), sum(image), label]

def shout(texts: list[str]):
    return [text.upper() for text in texts]

shout.max_batch_size = 4

async def drip(name: str, fails: bool = False):
    try:
        yield {"error": "only a word"}
        if fails:
            raise ValueError("ran dry")
        while True:
            yield await asyncio.sleep(0.05, "drop")
    finally:
        Path(__file__).with_name(name).touch()
"""
_ONE_BY_ONE = """
class TritonPythonModel:
    def execute(self, requests):
        answers = [answer(**{one.name(): one.as_numpy()[:, 0] for one in request.inputs()}) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor(*one) for one in each.items()]) for each in answers]
"""
_EMBEDDER = """
def answer(text):
    return {"vector": np.float32([[len(one), 0.5] for one in text])}
"""
_RERANKER = """
def answer(query, document):
    return {"score": np.float32([[one.count(word)] for word, one in zip(query, document)])}
"""
_TRANSCRIBER = """
def answer(audio):
    text = f"<b>{len(audio[0])} bytes</b>"
    segments = json.dumps([{"start": 0, "end": 1.5, "text": text}])
    return {"text": np.array([[text]], object), "segments": np.array([[segments]], object)}
"""
_SPELLER = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for value in request.inputs()[0].as_numpy():
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([value]))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def _tensors(side, data_type, *names, size=1):
    return "".join(f'{side} {{ name: "{name}" data_type: TYPE_{data_type} dims: [ {size} ] }}\n' for name in names)


def write_models(cluster):
    """Returns the flags that serve the functions."""
    repository, batches = cluster.repository, "max_batch_size: 8\n"
    config = batches + _tensors("input", "STRING", "text") + _tensors("output", "FP32", "vector", size=2)
    python_model(repository, "embedder", config, _ONE_BY_ONE + _EMBEDDER)
    config = batches + _tensors("input", "STRING", "query", "document") + _tensors("output", "FP32", "score")
    python_model(repository, "reranker", config, _ONE_BY_ONE + _RERANKER)
    config = _tensors("input", "STRING", "audio") + _tensors("output", "STRING", "text", "segments")
    python_model(repository, "transcriber", f"max_batch_size: 1 {config}", _ONE_BY_ONE + _TRANSCRIBER)
    python_model(repository, "speller", X_TO_Y + "model_transaction_policy { decoupled: true }", _SPELLER)
    echo_model(repository, ODD_NAME)
    Tally(repository, "tally", PATIENT)
    tiny_model(write_model(repository, "writer", 'backend: "llm"', {}) / "1", num_hidden_layers=1)
    (file := cluster.folder / "functions.py").write_text(_FUNCTIONS)
    return [f"--model={file}:{name}" for name in ("repeat", "kinds", "measure", "shout", "drip")]
