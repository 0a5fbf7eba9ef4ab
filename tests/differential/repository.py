"""The one repository that both servers serve. Each model's code is in models/."""

from pathlib import Path

from inferfleet.schemas.config.model_config import data_type_of
from inferfleet.schemas.wire.tensor import DATATYPES
from support.models import write_model


def tensors(side, names, kind="INT32", dims="4", more=""):
    return "".join(
        f'{side} {{ name: "{name}" data_type: {data_type_of(kind)} dims: [ {dims} ] {more} }}\n'
        for name in names.split()
    )


def control(name, how="int32_false_true: [ 0, 1 ]"):
    return f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{name} {how} }} }}\n'


def step(model, inputs, outputs, version=-1):
    maps = [
        f'{side}_map {{ key: "{key}" value: "{value}" }}'
        for side, pairs in (("input", inputs), ("output", outputs))
        for key, value in pairs.items()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'


BATCHED = "max_batch_size: 8\n"
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
PATIENT = "max_sequence_idle_microseconds: 600000000\n"
A_AND_B = tensors("input", "a b")
ADD = BATCHED + A_AND_B + tensors("output", "sum difference")
TEXT = (
    tensors("input", "text_input", "BYTES", "1")
    + tensors("input", "times", "INT32", "1", "optional: true")
    + tensors("output", "text_output parameters_seen", "BYTES", "1")
    + tensors("output", "sizes", "INT32", "2")
)
N = tensors("input", "n", dims="1")
GATED = "max_batch_size: 1\n" + tensors("input", "folder", "BYTES", "1") + tensors("output", "pid", dims="1")
# By name: the file in models/, and the configuration.
MODELS = {
    "echo": (
        "echo",
        "".join(
            tensors("input", kind, kind, "-1, -1", "optional: true") + tensors("output", f"{kind}_out", kind, "-1, -1")
            for kind in DATATYPES
        ),
    ),
    "add": ("add", ADD + "dynamic_batching { preferred_batch_size: [ 2, 4 ] } version_policy { all {} }"),
    "counted": ("add", ADD),
    "cached": ("add", ADD + "response_cache { enable: true }"),
    "managed": ("add", ADD),
    "scores": (
        "echo",
        BATCHED
        + tensors("input", "x", "FP32", "2, 2", "reshape { shape: 4 }")
        + tensors("output", "x_out", "FP32", "4", 'label_filename: "labels.txt"'),
    ),
    "gated": ("gated", GATED + "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"),
    "fragile": ("gated", GATED),
    "inferred": ("inferred", ""),
    "tally": (
        "tally",
        f"{BATCHED}{tensors('input', 'x')}{tensors('output', 'total')}{tensors('output', 'controls', dims='3')}"
        f"sequence_batching {{ {PATIENT} oldest {{ max_candidate_sequences: 32 }} "
        f"{control('START')}{control('END')} }}",
    ),
    "count": ("count", BATCHED + N + tensors("output", "i") + DECOUPLED),
    "text": ("text", TEXT),
    "words": ("text", TEXT + DECOUPLED),
    "countdown": (
        "countdown",
        f"{N}{tensors('output', 'left', dims='1')}{DECOUPLED} sequence_batching {{ {PATIENT} iterative_sequence: true "
        f"oldest {{ max_candidate_sequences: 4 }} {control('START')}{control('CORRID', 'data_type: TYPE_UINT64')} }}",
    ),
    "probe": (
        "probe",
        tensors("input", "name", "BYTES", "1")
        + tensors("output", "json", "BYTES", "1")
        + 'parameters { key: "colour" value { string_value: "grün" } }',
    ),
}
# By name: the tensors, and the steps.
ENSEMBLES = {
    "branches": (
        A_AND_B + tensors("output", "left right"),
        step("add", {"a": "a", "b": "b"}, {"sum": "s", "difference": "d"}, version=1)
        + step("add", {"a": "s", "b": "a"}, {"sum": "left"})
        + step("add", {"a": "b", "b": "d"}, {"difference": "right"}),
    ),
    "chain": (
        A_AND_B + tensors("output", "first second"),
        step("add", {"a": "a", "b": "b"}, {"sum": "first"}) + step("add", {"a": "first", "b": "b"}, {"sum": "second"}),
    ),
    "nesting": (
        A_AND_B + tensors("output", "result"),
        step("branches", {"a": "a", "b": "b"}, {"left": "l", "right": "r"})
        + step("add", {"a": "l", "b": "r"}, {"sum": "result"}),
    ),
    "tallied": (
        A_AND_B + tensors("output", "total"),
        step("add", {"a": "a", "b": "b"}, {"sum": "s"}) + step("tally", {"x": "s"}, {"total": "total"}),
    ),
    "streamed": (
        N + tensors("output", "sum"),
        step("count", {"n": "n"}, {"i": "i"}) + step("add", {"a": "i", "b": "i"}, {"sum": "sum"}),
    ),
}


def write_repository(root):
    for name, (source, config) in MODELS.items():
        files = {"model.py": (Path(__file__).parent / "models" / f"{source}.py").read_text()}
        config = f'backend: "python" instance_group {{ kind: KIND_CPU }}\n{config}'
        write_model(root, name, config, files, (1, 2) if name == "add" else (1,))
    for name, (config, steps) in ENSEMBLES.items():
        write_model(root, name, f'platform: "ensemble" {BATCHED}{config} ensemble_scheduling {{ {steps} }}', {})
    (root / "scores" / "labels.txt").write_text("cat\ndog\nbrown bear\n")
    (root / "probe" / "1" / "beside.py").write_text('GREETING = "hello"\n')
