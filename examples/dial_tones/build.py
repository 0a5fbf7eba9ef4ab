"""Writes a recurrent ONNX model that hears telephone keys. Run: python build.py REPOSITORY

It is an RNN whose hidden state is eight damped resonators, one for each dial tone. One step's 5 ms are too short to
tell tones 73 Hz apart, so it is right only if its state is carried along.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx.numpy_helper
import onnx.parser

HERTZ = np.array([697, 770, 852, 941, 1209, 1336, 1477, 1633])
SAMPLE_RATE, DAMPING = 8000, 0.99
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
dial_tones (float[N, 40] audio, float[N, 16] ringing) => (float[N, 8] levels, float[N, 16] ringing_next)
<int64[1] first = {0}, int64[3] pairs = {-1, 2, 8}> {
    rows = Unsqueeze (audio, first)
    samples = Transpose <perm = [2, 1, 0]> (rows)
    before = Unsqueeze (ringing, first)
    every, after = RNN <hidden_size = 16, activations = ["Affine"], activation_alpha = [1.0], activation_beta = [0.0]>
        (samples, W, R, "", "", before)
    ringing_next = Squeeze (after, first)
    parts = Reshape (ringing_next, pairs)
    levels = ReduceL2 <axes = [1], keepdims = 0> (parts)
}
"""


def build(repository):
    angles = 2 * np.pi * HERTZ / SAMPLE_RATE
    cos, sin = np.diag(np.cos(angles)), np.diag(np.sin(angles))
    weights = {
        # Scaled so that a steady tone's level is its amplitude.
        "W": 2 * (1 - DAMPING) * np.repeat([1, 0], 8).reshape(1, 16, 1),
        "R": DAMPING * np.block([[cos, -sin], [sin, cos]])[None],
    }
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    (version := repository / "dial_tones" / "1").mkdir(parents=True, exist_ok=True)
    onnx.save(model, version / "model.onnx")
    shutil.copy(Path(__file__).with_name("config.pbtxt"), version.parent)


if __name__ == "__main__":
    build(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
