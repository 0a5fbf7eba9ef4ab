"""Keeps a total for each sequence, and reports its controls."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.totals = {}

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        given, key = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}, request.correlation_id()
        self.totals[key] = given["x"] + (0 if given["START"].item() else self.totals[key])
        controls = np.array([[given["START"].item(), given["END"].item(), request.flags()]], np.int32)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("total", self.totals[key]), pb_utils.Tensor("controls", controls)]
        )
