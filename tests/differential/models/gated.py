"""Notes in the folder that its input names that it ran, waits there for the file `open`, and returns its process id."""

import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            folder = Path(pb_utils.get_input_tensor_by_name(request, "folder").as_numpy().item().decode())
            (folder / request.request_id()).touch()
            while not (folder / "open").exists():
                time.sleep(0.01)
        pid = pb_utils.Tensor("pid", np.array([[os.getpid()]], np.int32))
        return [pb_utils.InferenceResponse([pid]) for _ in requests]
