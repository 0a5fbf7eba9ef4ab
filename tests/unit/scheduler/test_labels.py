import codecs
import dataclasses
import os
import re

import pytest

from inferfleet.scheduler.repository.model_folder import MAX_CONFIG_BYTES, MAX_LABEL_BYTES, read_model
from inferfleet.schemas.wire.messages import pack
from support.models import write_model

NATS_MESSAGE = 1 << 20


@pytest.fixture
def read(tmp_path):
    def read(data, filename="labels.txt", more=""):
        config = f'output {{ name: "y"\n label_filename: "{filename}" }}\n{more}'
        folder = write_model(tmp_path, "m", config, {"model.py": ""})
        (folder / "labels.txt").write_bytes(data)
        spec = read_model(folder, 60)
        assert len(pack(dataclasses.asdict(spec))) < NATS_MESSAGE
        return spec

    return read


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
def test_only_line_breaks_split_labels_however_the_file_was_saved(read, mark, encoding, newline):
    labels = ["cat", "", " Bär, brown ", "a\x0cb\x1cc\x85d\u2028e", "猫"]
    for end in ("", newline):
        assert read(mark + (newline.join(labels) + end).encode(encoding)).labels == {"y": labels}


def test_an_empty_file_has_no_labels(read):
    assert read(b"").labels == {"y": []}


@pytest.mark.parametrize(
    ("data", "filename", "problem"),
    [
        (b"", "gone.txt", "gone.txt does not exist"),
        (b"", "1", "1 is not a file"),
        (b"", "pipe", "pipe is not a file"),
        (b"", "a\\0b", "does not exist"),
        (b"", "n" * 300, "cannot read .* too long"),
        (b"", "../m/labels.txt", "must stay inside"),
        (b"", "/labels.txt", "must stay inside"),
        ("cat\nBär".encode("latin-1"), "labels.txt", "labels.txt:2 is not valid UTF-8"),
        ("cat".encode("utf-16-le"), "labels.txt", "labels.txt:1: has a zero byte.* UTF-8"),
        (b"label\n" * 140_000, "labels.txt", "over the limit of 768 KiB"),
        (b"label\n" * 1_000_000, "labels.txt", "over the limit of 768 KiB"),
    ],
    ids=range(11),
)
def test_a_bad_label_file_is_named_with_the_line_that_asks_for_it(read, tmp_path, data, filename, problem):
    (tmp_path / "m").mkdir()
    os.mkfifo(tmp_path / "m" / "pipe")
    assert re.search(rf"m/config.pbtxt:2: output\[0\].label_filename: .*{problem}", read(data, filename).error)


def test_the_limit_is_for_all_outputs_together(read):
    error = read(b"label\n" * 70_000, more='output { name: "z" label_filename: "labels.txt" }').error
    assert re.search(r"pbtxt:3: output\[1\].label_filename: .* over the limit", error)


def test_the_largest_model_fits_in_a_message_and_a_larger_one_is_refused(read):
    def padded(size):
        return f'parameters {{ key: "k" value {{ string_value: "{"v" * size}" }} }}'

    labels = b"x" * (MAX_LABEL_BYTES - 100)
    assert read(labels, more=padded(MAX_CONFIG_BYTES - 1000)).error == ""
    assert "over the limit of 192 KiB" in read(labels, more=padded(MAX_CONFIG_BYTES)).error
    assert "config.pbtxt:3: xxx" in read(b"", more="x" * NATS_MESSAGE + ": 1").error
