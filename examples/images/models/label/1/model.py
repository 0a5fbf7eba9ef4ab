from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

TOP = 5


class TritonPythonModel:
    def initialize(self, args):
        self.names = np.array(Path(__file__).with_name("labels.txt").read_bytes().splitlines(), dtype=object)

    def execute(self, requests):
        return [self.label(pb_utils.get_input_tensor_by_name(request, "logits").as_numpy()) for request in requests]

    def label(self, logits):
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        best = np.argsort(-logits, axis=1)[:, :TOP]
        probabilities = np.take_along_axis(odds, best, axis=1) / odds.sum(axis=1, keepdims=True)
        outputs = {"labels": self.names[best], "probabilities": probabilities}
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
