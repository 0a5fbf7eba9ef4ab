from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

# Only requests of equal shape share a batch, so every sentence is padded or cut to this length.
TOKENS = 24


class TritonPythonModel:
    def initialize(self, args):
        tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        # From version 1 of tokenizers, only a compiled tokenizer encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def execute(self, requests):
        return [self.tokenize(pb_utils.get_input_tensor_by_name(request, "text").as_numpy()) for request in requests]

    def tokenize(self, texts):
        ids, mask, types = np.zeros((3, len(texts), TOKENS), np.int64)
        for row, (text,) in enumerate(texts):
            encoding = self.tokenizer.encode(text.decode())
            count = min(sum(encoding.attention_mask), TOKENS)
            ids[row, :count], mask[row, :count] = encoding.ids[:count], 1
        outputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
