"""Repeats `text_input` in capitals: all at once, or word by word if it is decoupled."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.streams = pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))

    def execute(self, requests):
        if not self.streams:
            return [response_of(" ".join(words_of(request)), request) for request in requests]
        for request in requests:
            sender = request.get_response_sender()
            for word in words_of(request):
                sender.send(response_of(word, request))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def words_of(request):
    given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
    return given["text_input"].decode().upper().split() * given.get("times", 1)


def response_of(text, request):
    if text == "FAIL":
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("asked to fail"))
    texts = {"text_output": text, "parameters_seen": json.dumps(json.loads(request.parameters()), sort_keys=True)}
    tensors = [pb_utils.Tensor(name, np.array([value.encode()], object)) for name, value in texts.items()]
    return pb_utils.InferenceResponse([*tensors, pb_utils.Tensor("sizes", np.array([len(text), 0], np.int32))])
