"""Loads models with transformers, and refuses those that it would quietly fill in."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ....schemas.config.hub import TRUST_REMOTE_CODE
from ....schemas.config.model_config import Config
from ....schemas.errors import LoadError
from ..base import Context
from ..huggingface.checkpoint import Checkpoint
from ..huggingface.libraries import choose_device, loading, require_weights, torch, transformers
from ..settings import switch
from .texts import Offsets

# For a model whose files set no limit on tokens. A tokenizer's own stand-in is too large to store.
NO_LIMIT = 2**31 - 1


class Source:
    """A model's files and device, and the options with which libraries may read those files."""

    def __init__(self, config: Config, context: Context) -> None:
        torch.set_num_threads(context.threads)
        self.device, self._given = choose_device(context), context.hub_folder(config)
        self.options = {"local_files_only": True, "trust_remote_code": switch(config, TRUST_REMOTE_CODE, False)}
        # It owns the copies that it makes of files with a byte-order mark.
        self._checkpoint = Checkpoint(self._given, None) if (self._given / "config.json").is_file() else None
        self.folder = self._checkpoint.folder if self._checkpoint else self._given

    def loading(self) -> AbstractContextManager[None]:
        return loading(self._given)

    def model(self, model_class: Any, folder: Path | None = None, unused: str = "", **options: Any) -> Any:
        """Loads a model in FP32. Only weights whose names start with `unused` may be missing."""
        model, report = model_class.from_pretrained(
            folder or self.folder,
            dtype=torch.float32,
            output_loading_info=True,
            # So that they are in the report, by name.
            ignore_mismatched_sizes=True,
            **self.options,
            **options,
        )
        require_weights(report, f"a {type(model).__name__}", unused)
        return model.eval().requires_grad_(False)

    def tokenizer(self) -> Any:
        return checked_tokenizer(transformers.AutoTokenizer.from_pretrained(self.folder, **self.options))


def checked_tokenizer(tokenizer: Any) -> Any:
    """Refuses the empty tokenizer that transformers makes where the files are missing."""
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        raise LoadError("the model has no vocabulary: it needs its tokenizer's files, such as tokenizer.json")
    return tokenizer


def offsets_by(tokenizer: Any, text: str) -> Offsets:
    return tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]


def position_limit(model: Any, wanted: int) -> int:
    """The most tokens that a model takes, where its tokenizer's settings allow `wanted`."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        # RoBERTa's family counts positions from there.
        positions -= padding + 1
    return min(wanted, positions) if positions > 0 else wanted
