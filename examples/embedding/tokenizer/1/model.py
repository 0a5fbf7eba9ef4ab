import json
import math
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

# sentence-transformers' max_seq_length for this model. It keeps a longer text's first 254 tokens, and [CLS] and [SEP].
MAX_TOKENS = 256
# Only requests of equal shape share a batch, so lengths are rounded up to a multiple of this. The mask hides the rest.
LENGTH_STEP = 16


class TritonPythonModel:
    def initialize(self, args):
        settings = json.loads(Path(__file__).with_name("tokenizer.json").read_bytes())
        # As it comes, the file pads and cuts every text to 128 tokens.
        settings["padding"] = None
        settings["truncation"] = {
            "max_length": MAX_TOKENS,
            "direction": "Right",
            "strategy": "LongestFirst",
            "stride": 0,
        }
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # From version 1 of tokenizers, only a compiled tokenizer encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def execute(self, requests):
        return [self.tokenize(pb_utils.get_input_tensor_by_name(request, "text").as_numpy()) for request in requests]

    def tokenize(self, texts):
        try:
            rows = [self.tokenizer.encode(text.decode()).ids for (text,) in texts]
        except UnicodeDecodeError:
            refusal = pb_utils.TritonError("'text' is not UTF-8", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        length = math.ceil(max(map(len, rows)) / LENGTH_STEP) * LENGTH_STEP
        ids, mask, types = np.zeros((3, len(rows), length), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        counts = mask.sum(axis=1, keepdims=True)
        outputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, "prompt_tokens": counts}
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
