import codecs
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.runtime.process import StartError
from inferfleet.runtime.storage.folders import require_repositories
from inferfleet.schemas.config.model_config import blank_batching, blank_tensor
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.config.rules import check_config, ignored_fields
from inferfleet.schemas.errors import LoadError
from support.models import write_model
from support.repositories import read_repository

CONFIG = """# Größe { is not a field
max_batch_size: 8
input [
  { name: "x" data_type: TYPE_FP32 dims: [ -1 ] },
  { name: "größe#}" data_type: TYPE_INT64 dims: [ 1 ] reshape: { shape: [] } }
]
instance_group { kind: KIND_CPU }
parameters { key: "k" value { string_value: 'v' } }
"""


@pytest.fixture
def read(tmp_path):
    def read(config, files=("model.onnx",), versions=(1,)):
        write_model(tmp_path, "m", config, dict.fromkeys(files, ""), versions)
        [spec] = read_repository(tmp_path, 60)
        return spec

    return read


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy {}", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 9 } }", [0, 2, 10]),
        ("version_policy { all {} }", [0, 2, 10]),
        ("version_policy { specific { versions: [ 2, 0, 2 ] } }", [0, 2]),
    ],
)
def test_version_policy_chooses_among_the_numbered_folders(read, policy, versions):
    assert read(policy, versions=(0, 2, 10, "011", "12.bak", "v13", "-1", "warmup")).versions == versions


@pytest.mark.parametrize(
    ("config", "files", "backend", "filename"),
    [
        (None, ["model.onnx"], "onnxruntime", "model.onnx"),
        (None, ["model.py"], "python", "model.py"),
        (None, ["model.py", "model.onnx"], "onnxruntime", "model.onnx"),
        ('backend: "python"', ["model.py", "model.onnx"], "python", "model.py"),
        ('platform: "onnxruntime_onnx"', [], "onnxruntime", "model.onnx"),
        ('default_model_filename: "small.onnx"', ["model.py"], "onnxruntime", "small.onnx"),
        ('backend: "python" default_model_filename: "src/main.py"', [], "python", "src/main.py"),
    ],
)
def test_name_backend_and_filename_are_inferred(read, config, files, backend, filename):
    found = read(config, files).config
    assert (found["name"], found["backend"], found["default_model_filename"]) == ("m", backend, filename)


def test_a_model_gets_one_instance_unless_it_asks_for_more(read):
    [group] = read(None).config["instance_group"]
    assert (group["name"], group["count"], group["kind"]) == ("m", 1, "KIND_AUTO")


def test_inferred_parts_have_the_fields_of_written_ones():
    config, _ = parse_config(b'input { name: "x" } output { name: "y" } dynamic_batching {}', "")
    assert config["input"] == [blank_tensor("input", "x")]
    assert config["output"] == [blank_tensor("output", "y")]
    assert config["dynamic_batching"] == blank_batching()


WARMUP = 'model_warmup {{\n inputs {{ key: "x" value {{ {} }} }} }}'


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ("\nmax_batchsize: 8", "2: max_batchsize: .* no field named"),
        ("\nmax_batch_size: eight", "2: max_batch_size: Couldn't parse"),
        ("max_batch_size: 1\nmax_batch_size: 2", "2: max_batch_size: .* multiple"),
        ("max_batch_size: -1", "1: max_batch_size: must be 0 or more"),
        ('name: "other"', "1: name: is 'other', but the model's folder is 'm'"),
        ('input [ { name: "a" },\n{ name: "b"\ndata_type: FP32 } ]', r"3: input\[1\].data_type: .* FP32"),
        ('input { name: "a" }\ninput {\nname: "a" }', r"3: input\[1\].name: 'a' is used twice"),
        ("\noutput {\ndims: 1 }", r"2: output\[0\].name: is missing"),
        ('input {\nname: "a"', r'2: input\[0\]: Expected "}"'),
        ('input { name: "a" }\n// a comment', "2: Expected identifier"),
        ("input {\ndata_type: 99999999999 }", r"2: input\[0\].data_type: 99999999999 is not one of"),
        ("instance_group {\nkind: 7 }", r"2: instance_group\[0\].kind: 7 is not one of KIND_AUTO"),
        ('input { name: "a"\ndims: -2 }', r"2: input\[0\].dims: each size"),
        ('input { name: "a" dims: 4\nreshape { shape: 3 } }', r"2: input\[0\].reshape: \[3\] does not hold"),
        ('input { name: "a" dims: 4\nreshape { shape: [-2, -2] } }', r"2: input\[0\].reshape.shape: each size"),
        ("max_batch_size: 2 dynamic_batching {\npreferred_batch_size: 4 }", "2: dynamic_batching.preferred_batch_size"),
        ("\ndynamic_batching { priority_levels: 2 }", "2: dynamic_batching.default_priority_level: must be"),
        ("dynamic_batching { priority_levels: 33 }", "1: dynamic_batching.priority_levels: at most 32"),
        ("instance_group { count: -1 }", r"1: instance_group\[0\].count"),
        ("instance_group { gpus: -1 }", r"1: instance_group\[0\].gpus: devices are numbered from 0"),
        ("instance_group { kind: KIND_CPU gpus: 0 }", r"1: instance_group\[0\].gpus: cannot be set"),
        ("version_policy {\nspecific { versions: 2 } }", r"2: version_policy.specific.versions: .* are \[1\]"),
        ("version_policy {\nlatest {} }", "2: version_policy.latest.num_versions: must be 1 or more"),
        ('default_model_filename: "../model.onnx"', "1: default_model_filename: .* must stay inside"),
        ('backend: "python"\nplatform: "onnxruntime_onnx"', "2: platform: .* does not go with"),
        ('platform: "onnx"', "1: platform: 'onnx' is not a known platform"),
        (WARMUP.format("data_type: TYPE_FP32 dims: -1 zero_data: true"), r"2: model_warmup\[0\].inputs: .* fixed dims"),
        (WARMUP.format('data_type: TYPE_FP32 input_data_file: "/x"'), r"2: model_warmup\[0\].inputs: .* stay inside"),
        ('\ninput { name: "größe" }'.encode("latin-1"), r"2: input\[0\].name: is not valid UTF-8"),
    ],
)
def test_an_error_names_file_line_and_field(read, tmp_path, config, error):
    assert re.match(re.escape(f"{tmp_path}/m/config.pbtxt:") + error, read(config).error)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_encoding_and_line_ends_change_neither_values_nor_line_numbers(read, mark, encoding, newline):
    spec = read(mark + CONFIG.replace("\n", newline).encode(encoding))
    assert (spec.config["input"][1]["name"], spec.lines["input[1].reshape"]) == ("größe#}", 5)
    assert spec.config == read(CONFIG).config


def test_utf_16_without_its_mark_is_refused_by_name(read):
    assert re.search("config.pbtxt:1: has a zero byte.* UTF-8", read(CONFIG.encode("utf-16-le")).error)


def test_a_comment_may_be_in_any_encoding(read):
    assert read("# Größe\nmax_batch_size: 8".encode("latin-1")).config["max_batch_size"] == 8


def test_stray_files_and_folders_are_neither_models_nor_versions(read, tmp_path):
    for folder in (".git/1", "__MACOSX/m/1", "lost+found", "m/.ipynb_checkpoints", "bad\nname/1", "." * 9, "é" * 26):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("README.md", ".DS_Store", "m/._config.pbtxt", "m/2"):
        (tmp_path / file).write_bytes(b"\0")
    spec = read(None)
    assert (spec.name, spec.versions, spec.error) == ("m", [1], "")


def test_a_model_without_files_says_what_is_missing(read):
    assert "has no numbered version folder" in read("", versions=()).error
    assert "has none of model.savedmodel, model.plan, model.onnx" in read("", files=["weights.bin"]).error


def test_a_config_that_links_to_nothing_is_an_error_and_not_an_empty_config(read, tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "config.pbtxt").symlink_to(tmp_path / "gone")
    assert re.search("No such file.*config.pbtxt", read(None).error)


def test_a_broken_model_leaves_the_others_readable(tmp_path):
    for name, config in [("a", bytes(range(256))), ("b", "")]:
        write_model(tmp_path, name, config, {"model.onnx": ""})
    assert [(spec.name, bool(spec.error)) for spec in read_repository(tmp_path, 60)] == [("a", True), ("b", False)]


def test_fields_without_effect_are_listed_unless_they_are_off(read):
    text = 'output { name: "y" is_shape_tensor: true } optimization { eager_batching: true }'
    expected = ["output[0].is_shape_tensor", "optimization.eager_batching"]
    assert list(ignored_fields(read(text + " response_cache { enable: false }").config)) == expected


@pytest.mark.parametrize(("config", "filename"), [(None, "model.onnx"), ("", "small.onnx")])
def test_a_model_folder_given_as_the_repository_is_recognised(tmp_path, config, filename):
    folder = write_model(tmp_path, "7", config, {filename: ""})
    require_repositories([str(tmp_path)])
    with pytest.raises(StartError, match="is one model's folder"):
        require_repositories([str(folder)])


pieces = st.sampled_from([*"{}[]<>:,\"'#\\\n\0", "-1", "77", "9" * 30, "dims", "kind: 9", "input"])


@given(st.integers(0, len(CONFIG)), st.integers(0, 10), st.lists(pieces, max_size=3))
def test_a_damaged_config_parses_or_gives_a_load_error(at, removed, inserted):
    try:
        config, _ = parse_config((CONFIG[:at] + " ".join(inserted) + CONFIG[at + removed :]).encode(), "config.pbtxt")
        check_config(config)
    except LoadError as error:
        assert re.match(r"config.pbtxt:\d+: |[\w.\[\]]+: ", str(error))
    else:
        assert config["max_batch_size"] >= 0
