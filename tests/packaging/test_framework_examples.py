"""The example ensembles that mix frameworks, run as their users run them, in one fleet."""

import importlib.metadata
import io
import os
import re
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from inferfleet.client import Client, InferenceError

EXAMPLES = Path(__file__).parents[2] / "examples"
PHOTOGRAPH = "matplotlib/mpl-data/sample_data/grace_hopper.jpg"
# What timm's own model and preprocessing make of the photograph.
TIMM_SAYS = {"military uniform": 54.5, "bow tie": 4.8, "Windsor tie": 4.6, "pickelhaube": 3.9, "suit": 3.4}


def run(script, *arguments, **environment):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=150)


@pytest.fixture(scope="module")
def photograph():
    """Grace Hopper, in uniform."""
    return Path(importlib.metadata.distribution("matplotlib").locate_file(PHOTOGRAPH))


@pytest.fixture(scope="module")
def why_no_weights():
    """Fetched apart from the example, so that a fault in the example's own fetching fails instead of skipping."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
            hf_hub_download("microsoft/resnet-50", "config.json")
        except Exception as error:
            return f"cannot fetch ResNet-50: {error}"


@pytest.fixture(scope="module")
def fleet(shared_cluster, why_no_weights):
    for example in ["machine_faults"] + ([] if why_no_weights else ["images"]):
        built = run(f"{example}/build.py", shared_cluster.repository)
        assert (built.returncode, built.stderr) == (0, "")
    shared_cluster.up()
    return shared_cluster


def test_motors_are_diagnosed_by_features_and_then_trees(fleet):
    done = run("machine_faults/call.py", "--nats-url", fleet.nats_url)
    assert (done.returncode, done.stderr) == (0, "")
    counts = dict(re.findall(r"(.+): (\d+) of 50 recognised", done.stdout))
    assert list(counts) == ["healthy", "unbalanced", "misaligned", "worn bearing"]
    # Slight faults overlap with healthy motors, so a few are always missed.
    assert min(map(int, counts.values())) >= 37


def test_a_flat_recording_is_answered_and_one_with_nan_is_refused(fleet):
    with Client(fleet.nats_url) as client:
        flat = client.infer("diagnose", {"vibration": np.zeros((2, 1024), np.float32)})
        assert flat["probabilities"].sum(axis=1) == pytest.approx([1, 1])
        with pytest.raises(InferenceError, match=r"INVALID_ARGUMENT.*holds NaN"):
            client.infer("diagnose", {"vibration": np.full((1, 1024), np.nan, np.float32)})


def test_a_photograph_is_labelled_as_timm_labels_it_beside_bad_files(fleet, why_no_weights, photograph, tmp_path):
    if why_no_weights:
        pytest.skip(why_no_weights)
    data = photograph.read_bytes()
    size = struct.pack(">HH", 600, 512)
    bad = {
        "empty": (b"", "it is not a JPEG file"),
        "text": (b"not a picture", "it is not a JPEG file"),
        "cut": (data[: len(data) // 2], "image file is truncated"),
        "bomb": (data.replace(size, struct.pack(">HH", 60000, 60000), 1), "it has 60000 x 60000 pixels"),
    }
    for name, (content, _) in bad.items():
        (tmp_path / name).write_bytes(content)
    files = [tmp_path / name for name in bad]
    done = run("images/call.py", "--nats-url", fleet.nats_url, *files[:2], photograph, *files[2:])

    assert done.returncode == 1 and len(done.stderr.splitlines()) == len(bad)
    for name, (_, reason) in bad.items():
        assert re.search(f"/{name}: INVALID_ARGUMENT: .*cannot read image 0: {reason}", done.stderr), done.stderr
    classes = re.findall(r"[:,] ([\w ]+) ([\d.]+)%", done.stdout.removeprefix(str(photograph)))
    assert [label for label, _ in classes] == list(TIMM_SAYS)
    assert {label: float(percent) for label, percent in classes} == pytest.approx(TIMM_SAYS, abs=0.25)


def test_grey_cmyk_turned_and_thin_images_are_decoded(photograph, monkeypatch):
    from PIL import ExifTags, Image

    # The model changes this for its process.
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    model = runpy.run_path(str(EXAMPLES / "images/models/decode/1/model.py"))["TritonPythonModel"]()

    def pixels(image, **options):
        image.save(file := io.BytesIO(), "JPEG", quality=95, **options)
        return model.answer([[file.getvalue()]]).output_tensors()[0].as_numpy()

    image, exif = Image.open(io.BytesIO(photograph.read_bytes())), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pairs = [
        (pixels(image.convert("L")), image.convert("L").convert("RGB")),
        (pixels(image.convert("CMYK")), image),
        (pixels(image.transpose(Image.Transpose.ROTATE_90), exif=exif), image),
        (pixels(Image.new("RGB", (60000, 1), "red")), Image.new("RGB", (300, 300), "red")),
    ]
    for decoded, plain in pairs:
        assert np.abs(decoded - pixels(plain)).mean() < 0.03
