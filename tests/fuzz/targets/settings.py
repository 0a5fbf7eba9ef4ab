"""What an operator gives: flags, keys, and models' configurations and files."""

import argparse
import contextlib

from fuzz.targets.base import CONFIG, as_json, folder_with, target
from inferfleet.cli import values
from inferfleet.gateway.forwarding import compile_pattern
from inferfleet.gateway.keys_format import KeysError, parse_keys
from inferfleet.runtime.process import StartError
from inferfleet.runtime.storage import hub_format, named
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.rules import check_config
from inferfleet.schemas.errors import LoadError
from inferfleet.schemas.wire import messages
from inferfleet.workers.backends.llm.decoding import read_defaults

SEQUENCE_CONFIG = b"""sequence_batching { oldest { max_candidate_sequences: 2 }
control_input { name: "S" control { kind: CONTROL_SEQUENCE_START int32_false_true: [ 0, 1 ] } }
state { input_name: "a" output_name: "b" data_type: TYPE_INT32 dims: 1 } }"""
ENSEMBLE_CONFIG = b"""platform: "ensemble" input { name: "x" data_type: 11 dims: 1 } output { name: "y" data_type: 11
dims: 1 } ensemble_scheduling { step { model_name: "a" model_version: -1 input_map { key: "x" value: "x" }
output_map { key: "y" value: "y" } } }"""


@target(b"infer s3cret tenant=a weight=2 models=m,n max_priority=1 max_concurrent=8 rate=0.5 # b\r\nmanage k tenant=a")
def keys_file(data):
    try:
        grants = parse_keys(data.decode(errors="replace"), {})
    except KeysError as error:
        assert "s3cret" not in str(error)
        return
    weights = {grant.tenant: grant.weight for grant in grants.values()}
    assert grants and all(grant.weight == weights[grant.tenant] for grant in grants.values())
    assert all(grant.tenant and 0 < grant.weight < 1e6 and 0 <= grant.rate < 1e6 for grant in grants.values())


@target(CONFIG, CONFIG.decode().encode("utf-16"), SEQUENCE_CONFIG, ENSEMBLE_CONFIG)
def pbtxt(data):
    try:
        config, lines = parse_config(data, "config.pbtxt")
        messages.pack([config, lines])
        check_config(config)
    except LoadError as error:
        str(error).encode()


_KINDS_OF_VALUE = [parse for parse in vars(values).values() if getattr(parse, "__name__", "") == "parse"]


@target(
    b"1.5 GiB", b"8Gi", b"500us", b"4-256", b"nats://u:p@a:1,tls://b", b"_INBOX.a.", b"~/a", b"(?-i)x-[[:word:]]+\\z"
)
def flag_value(data):
    # As a program gets its arguments.
    text = data.replace(b"\0", b"").decode(errors="surrogateescape")
    for parse in (*_KINDS_OF_VALUE, values.inbox_prefix, values.several(values.count), values.path):
        with contextlib.suppress(argparse.ArgumentTypeError):
            parse(text)
    with contextlib.suppress(StartError):
        compile_pattern(text, "http")


@target(b"org/name@v1,kind=embedding,allow_pickle=true", b"name,dtype=float16", b"~/app.py:price")
def model_flag(data):
    """The hub is not asked."""
    try:
        [model] = named.open_named([data.replace(b"\0", b"").decode(errors="surrogateescape")])
        content = named._config_of(None, model.place, {"kind": "text-generation"} | model.settings)
    except (StartError, LoadError):
        return
    assert parse_config(content, "")[0]["parameters"]["inferfleet_source"]["string_value"] == model.place


_HUB_FILES = ("config.json", "model.safetensors.index.json", "modules.json", "config_sentence_transformers.json")
_ENCODER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}, "auto_map": {}}
_SHARDS = {"weight_map": {"a": "model-1.safetensors"}}
_MODULES = [{"path": "", "type": "sentence_transformers.a"}, {"path": "1_Pooling", "type": "sentence_transformers.b"}]


@target(
    b"\n".join(map(as_json, (_ENCODER, _SHARDS))),
    b"\n".join(map(as_json, (_ENCODER, _SHARDS, _MODULES, {"model_type": "CrossEncoder"}))),
    as_json({"architectures": ["LlamaForCausalLM"], "temperature": 0.5, "stop_strings": ["a"], "do_sample": True}),
)
def hub_files(data):
    """Each line is a file."""
    with folder_with(dict(zip(_HUB_FILES, data.split(b"\n"), strict=False))) as folder:
        for read in (hub_format.kind_of, hub_format.refuse_remote_code, hub_format.refuse_pickles):
            try:
                read(folder)
            except LoadError as error:
                messages.pack(str(error))
        with contextlib.suppress(LoadError):
            assert all(one.is_relative_to(folder) for one in hub_format.module_folders(folder))
            read_defaults(hub_format.read_json(folder, "config.json"), "config.json")
