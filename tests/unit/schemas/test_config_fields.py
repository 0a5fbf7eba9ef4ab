"""No field of a configuration is dropped silently."""

import pytest

from inferfleet.scheduler.repository.model_folder import read_model
from inferfleet.schemas.config.fields import HONOURED, IGNORED, UNSUPPORTED, classify
from inferfleet.schemas.config.pbtxt import config_schema, parse_config
from inferfleet.schemas.config.rules import ignored_fields
from support.models import X_TO_Y, write_model

ITERATIVE = "sequence_batching { iterative_sequence: true %s }"
CLASSES = {"honoured": HONOURED, "ignored": IGNORED, "unsupported": UNSUPPORTED}


def is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def leaves(descriptor, prefix="", opening="", closing=""):
    """Each path in Triton's schema that has no fields of its own, with a configuration that sets only it."""
    for field in descriptor.fields:
        path, before, after = prefix + field.name, f"{opening} {field.name}", closing
        if is_map(field):
            key, field = field.message_type.fields
            key_text = '"k"' if key.type == key.TYPE_STRING else 1
            before, after = f"{before} {{ key: {key_text} value", f"}} {after}"
        if field.message_type and field.message_type.fields:
            yield from leaves(field.message_type, f"{path}.", f"{before} {{", f"}} {after}")
        else:
            value = (
                field.enum_type.values[-1].name if field.enum_type else '"v"' if field.type == field.TYPE_STRING else 1
            )
            yield path, f"{before}: {'{}' if field.message_type else value} {after}"


LEAVES = dict(leaves(config_schema().DESCRIPTOR))
CHECKSUM = 'model_repository_agents { agents { name: "checksum" parameters { key: "MD5:k" value: "v" } } }'
LEAVES |= {path: CHECKSUM for path in LEAVES if path.startswith("model_repository_agents")}


def covers(entry, path):
    return f"{path}.".startswith(f"{entry}.")


@pytest.mark.parametrize("path", LEAVES)
def test_every_field_of_the_schema_is_classified_once_and_reported_so(path):
    classes = [name for name, entries in CLASSES.items() for entry in entries if covers(entry, path)]
    assert len(classes) == 1, f"list {path} in schemas/config/fields.py"
    config, _ = parse_config(LEAVES[path].encode(), "")
    top = path.partition(".")[0]
    backend = "python" if top in ("parameters", "cc_model_filenames") else "tensorflow"
    found = [finding for finding in classify(config | {"backend": backend}) if finding.field.startswith(top)]
    assert found and (classes[0] in {finding.treatment for finding in found})
    assert classes != ["honoured"] or {finding.treatment for finding in found} == {"honoured"}


def test_only_fields_of_the_schema_are_classified_and_honoured_ones_singly():
    assert HONOURED - LEAVES.keys() == {"parameters", "model_repository_agents"}
    assert [entry for entry in (*IGNORED, *UNSUPPORTED) if not any(covers(entry, path) for path in LEAVES)] == []


def test_a_field_of_a_newer_schema_is_reported_as_ignored():
    config, _ = parse_config(b'input { name: "x" }', "")
    config["input"][0]["novelty"] = True
    assert list(ignored_fields(config | {"invention": {"size": 1}})) == ["input[0].novelty", "invention"]


@pytest.fixture
def read(tmp_path):
    return lambda config: read_model(write_model(tmp_path, "m", config, {"model.py": ""}), 60)


@pytest.mark.parametrize(
    ("config", "name", "value", "is_read"),
    [
        ("", "anything", "1", True),
        ("", "EXECUTION_ENV_PATH", "env.tar.gz", True),
        ("", "FORCE_CPU_ONLY_INPUT_TENSORS", "yes", True),
        ("", "FORCE_CPU_ONLY_INPUT_TENSORS", "no", False),
        ("", "inferfleet_hang_seconds", "1", False),
        ("", "inferfleet_backlog_size", "1", False),
        ("sequence_batching {}", "inferfleet_backlog_size", "1", True),
        ('backend: "onnxruntime"', "inferfleet_hang_microseconds", "1", True),
        ('backend: "onnxruntime"', "inferfleet_load_microseconds", "1", True),
        ('backend: "onnxruntime"', "intra_op_thread_count", "1", True),
        ('backend: "onnxruntime"', "execution_style", "1", False),
    ],
)
def test_a_parameter_that_nothing_reads_is_ignored(read, config, name, value, is_read):
    spec = read(f'{config}\nparameters {{ key: "{name}" value {{ string_value: "{value}" }} }}')
    assert list(ignored_fields(spec.config)) == ([] if is_read else [f"parameters.{name}"])
    assert spec.lines[f"parameters.{name}"] == 2


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ('batch_input { target_name: "n" data_type: TYPE_INT32 source_input: "x" }', "batch_input[0].target_name"),
        (ITERATIVE % "oldest { max_queue_delay_microseconds: 5 }", "oldest.max_queue_delay_microseconds"),
        (ITERATIVE % "oldest { preferred_batch_size: 1 }", "oldest.preferred_batch_size"),
        (ITERATIVE % "direct { minimum_slot_utilization: 1 }", "direct.minimum_slot_utilization"),
    ],
)
def test_a_field_is_ignored_on_a_kind_of_model_that_does_not_use_it(read, config, field):
    assert any(name.endswith(field) for name in ignored_fields(read(f"{X_TO_Y} max_batch_size: 2 {config}").config))


@pytest.mark.parametrize("config", ["", ITERATIVE % "oldest {}", "dynamic_batching {}"])
def test_a_default_that_is_filled_in_is_not_reported(read, config):
    assert not list(ignored_fields(read(f"{X_TO_Y} max_batch_size: 2 {config}").config))


@pytest.mark.parametrize(
    "config",
    [
        'backend: "python" runtime: "libtriton_python.so"',
        'default_model_filename: "model.py" runtime: "libtriton_python.so"',
        'backend: "onnxruntime" instance_group { kind: KIND_CPU } cc_model_filenames { key: "9.0" value: "b" }',
    ],
)
def test_a_field_that_could_change_an_answer_is_only_ignored_where_it_cannot(read, config):
    assert len(list(ignored_fields(read(config).config))) == 1


def test_a_batching_library_that_triton_would_find_by_itself_is_refused(tmp_path):
    folder = write_model(tmp_path, "m", f"{X_TO_Y} dynamic_batching {{}}", {"model.py": "", "batchstrategy.so": ""})
    assert "batchstrategy.so is not supported" in read_model(folder, 60).error


def test_a_delay_is_ignored_where_nothing_can_be_batched(read):
    delay = "dynamic_batching { max_queue_delay_microseconds: 5 }"
    assert list(ignored_fields(read(X_TO_Y + delay).config)) == ["dynamic_batching.max_queue_delay_microseconds"]
    assert not list(ignored_fields(read(f"{X_TO_Y} max_batch_size: 2 {delay}").config))


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ("response_cache { enable: true } sequence_batching {}", "response_cache.enable: cannot be set for a model"),
        ("response_cache { enable: true } model_transaction_policy { decoupled: true }", "for a decoupled model"),
        ("instance_group { passive: true }", "instance_group[0].passive: is not supported"),
        (
            'model_repository_agents { agents { name: "decrypt" } }',
            "model_repository_agents.agents[0]: is not supported",
        ),
        (CHECKSUM.replace("MD5", "CRC"), "each key of the checksum agent must be MD5:<path>"),
        ('runtime: "libtriton_mine.so"', "runtime: is not supported"),
        ('backend: "pytorch" runtime: "model.py"', "runtime: is not supported"),
        ('input { name: "x" is_non_linear_format_io: true }', "is_non_linear_format_io: is not supported"),
        ('default_model_filename: "a.onnx" cc_model_filenames { key: "9.0" value: "b" }', "cc_model_filenames: is not"),
        ('parameters { key: "TRITON_BATCH_STRATEGY_PATH" value {} }', "keeps apart would be joined"),
        ('platform: "ensemble"', "platform: an ensemble needs ensemble_scheduling"),
    ],
)
def test_what_cannot_be_honoured_is_refused(read, config, error):
    assert error in read(config).error
