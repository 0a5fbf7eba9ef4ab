"""Runs an embedder or a reranker with sentence-transformers: on a GPU, and where no export gives the same results."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ....runtime.storage.hub_format import module_folders
from ....schemas.config.model_config import Config
from ....schemas.errors import LoadError
from ....schemas.wire.arrays import Array
from ..base import Context
from ..huggingface.libraries import torch
from .engine import Facts, Item, Row
from .loading import NO_LIMIT, Source, checked_tokenizer, offsets_by, position_limit
from .texts import Offsets, group_by_length

# What runs at once, with its padding. Neither size has been tuned.
_GROUP_TOKENS = {"cpu": 512, "cuda": 16384}


class Original:
    overlaps = False

    def __init__(self, config: Config, context: Context, *, takes_pairs: bool) -> None:
        source, self.takes_pairs = Source(config, context), takes_pairs
        self._group_tokens = _GROUP_TOKENS[source.device.type]
        with source.loading():
            library = importlib.import_module("sentence_transformers")
            model_class = library.CrossEncoder if takes_pairs else library.SentenceTransformer
            # Half precision would make a text's vector depend on its neighbours' lengths.
            self.model = model = model_class(str(source.folder), device=str(source.device), **source.options).float()
            # Such a model would open a caller's text as a URL or a path.
            if others := set(model.modalities) - {"text", "message"}:
                raise LoadError(f"its kind is not supported: it also takes {', '.join(sorted(map(str, others)))}")
            processing = getattr(model[0], "processing_kwargs", None) or {}
            limits = [(processing.get(part) or {}).get("max_length") for part in ("text", "common")]
            limit = min(filter(None, [model.max_seq_length, *limits, NO_LIMIT]))
            if (inner := model.transformers_model) is not None:
                # sentence-transformers does not say which weights were missing, so they are read once more.
                unused = "" if takes_pairs else "pooler."
                source.model(type(inner), module_folders(source.folder)[0], unused, config=inner.config)
                checked_tokenizer(model.tokenizer)
                model.max_seq_length = limit = position_limit(inner, limit)
            size = self._call([("a", "b") if takes_pairs else "a"], "").shape[1]
        if takes_pairs and size != 1:
            raise LoadError(f"a reranker gives one score, and this model gives {size}")
        prompts = {name: text or "" for name, text in model.prompts.items()}
        self.facts = Facts(limit, size, prompts, prompts.get(model.default_prompt_name, ""))

    def prepare(self, item: Item, prompt: str, *, truncates: bool) -> Row:
        features = self.model.preprocess([item], prompt=prompt, processing_kwargs={"text": {"truncation": False}})
        tokens = features["attention_mask"].sum() if "attention_mask" in features else features["input_ids"].numel()
        return Row(int(tokens), (item, prompt))

    def offsets(self, text: str) -> Offsets:
        return offsets_by(self.model.tokenizer, text)

    def start(self, rows: list[Row]) -> Callable[[], Array]:
        results, by_prompt = np.empty((len(rows), self.facts.size), np.float32), defaultdict[str, list[int]](list)
        for index, row in enumerate(rows):
            by_prompt[row.content[1]].append(index)
        for prompt, indices in by_prompt.items():
            lengths = [min(rows[index].tokens, self.facts.limit) for index in indices]
            for group in group_by_length(lengths, self._group_tokens):
                chosen = [indices[place] for place in group]
                results[chosen] = self._call([rows[index].content[0] for index in chosen], prompt)
        return lambda: results

    def _call(self, items: list[Item], prompt: str) -> Array:
        options: dict[str, Any] = {"prompt": prompt, "batch_size": len(items), "show_progress_bar": False}
        if self.takes_pairs:
            return self.model.predict(items, activation_fn=torch.nn.Identity(), **options).reshape(len(items), -1)
        return self.model.encode(items, **options)
