"""Loads a causal language model and its tokenizer with transformers, or says why it cannot be served."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .....schemas.errors import LoadError
from ..decoding import Decoding, read_defaults
from ..libraries import loading, require_weights, torch, transformers
from .attention import register_attention
from .checkpoint import Checkpoint
from .families import check_files, check_rope, head_shape, layer_windows
from .packing import pack_linear_layers

DTYPES = ("auto", "float32", "float16", "bfloat16")
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Loaded:
    # Its attention works only under a Runner.
    model: Any
    tokenizer: Any
    context_length: int
    vocab_size: int
    eos_ids: frozenset[int]
    # For what a request leaves out.
    defaults: Decoding
    # One for each group of layers.
    windows: tuple[int | None, ...]
    # For each layer, its group.
    layer_groups: tuple[int, ...]
    # In all layers together.
    kv_bytes_per_token: int
    identity: str
    device: Any


def load_model(
    source: Path | str, revision: str | None, device: Any, dtype: str, takes_defaults: bool = True
) -> Loaded:
    """Loads from a folder or a name on the hub. `takes_defaults` says whether its generation settings count."""
    if dtype == "auto" and device.type == "cpu":
        dtype = "float32"
    with loading(source):
        return _load(Checkpoint(source, revision), device, dtype, takes_defaults)


def _load(checkpoint: Checkpoint, device: Any, dtype: str, takes_defaults: bool) -> Loaded:
    check_files(checkpoint.read("config.json"), checkpoint.read("tokenizer_config.json"))
    # Older checkpoints keep these settings in config.json, where transformers and vLLM look for them too.
    file = "generation_config.json" if (checkpoint.folder / "generation_config.json").is_file() else "config.json"
    defaults = read_defaults(checkpoint.read(file), file) if takes_defaults else Decoding()
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **_LOCAL)
    check_rope(config)
    by_layer = layer_windows(config)
    windows = tuple(sorted(set(by_layer), key=lambda window: window or 0))
    checkpoint.check_tokenizer()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, config=config, **_LOCAL)
    weights = checkpoint.weights()
    model = _read_weights(checkpoint.folder, config, dtype).to(device)
    if device.type == "cpu" and model.dtype == torch.float32:
        pack_linear_layers(model)
    heads, head_size = head_shape(config)
    return Loaded(
        model=model,
        tokenizer=tokenizer,
        context_length=config.max_position_embeddings,
        vocab_size=config.vocab_size,
        eos_ids=_eos_ids(model.generation_config, config, tokenizer),
        defaults=defaults,
        windows=windows,
        layer_groups=tuple(map(windows.index, by_layer)),
        kv_bytes_per_token=2 * len(by_layer) * heads * head_size * model.dtype.itemsize,
        identity=checkpoint.identity(weights),
        device=device,
    )


def _read_weights(folder: Path, config: Any, dtype: str) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=dtype if dtype == "auto" else getattr(torch, dtype),
        attn_implementation=register_attention(),
        weights_only=True,
        output_loading_info=True,
        # So that they are in the report, by name.
        ignore_mismatched_sizes=True,
        **_LOCAL,
    )
    require_weights(report, "config.json")
    # Older checkpoints also hold buffers, such as masks, which do no harm.
    if spare := sorted(key for key in report["unexpected_keys"] if key.endswith((".weight", "_proj.bias"))):
        raise LoadError(f"there are {len(spare)} weights that config.json has no place for, such as {spare[0]}")
    return model.eval().requires_grad_(False)


def _eos_ids(*sources: Any) -> frozenset[int]:
    named = [source.eos_token_id for source in sources if source.eos_token_id is not None]
    return frozenset(token for ids in named for token in ([ids] if isinstance(ids, int) else ids))
