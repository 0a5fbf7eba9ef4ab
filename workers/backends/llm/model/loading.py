"""Loads a causal language model and its tokenizer with transformers, or says why it cannot be served."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .....schemas.config.model_config import Config
from .....schemas.errors import ConfigError, LoadError
from ...huggingface.checkpoint import Checkpoint
from ...huggingface.libraries import loading, require_weights, torch, transformers
from ...settings import choice
from ..decoding import Decoding, read_defaults
from .conversion import convert
from .decoder import Decoder
from .families import check_files, check_rope, head_shape, layer_windows

_DTYPES = ("auto", "float32", "float16", "bfloat16")
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Loaded:
    model: Decoder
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


def read_dtype(config: Config) -> str:
    """Reads the parameters `dtype` and `precision`. "int8" means int8 weights in an otherwise FP32 model."""
    dtype = choice(config, "dtype", {name: name for name in _DTYPES}, "auto")
    precision = choice(config, "precision", {name: name for name in ("float32", "int8")}, None)
    if precision and dtype not in ("auto", "float32"):
        raise ConfigError("parameters.precision", f"cannot be combined with the dtype {dtype}")
    return precision or dtype


def load_model(
    source: Path | str,
    revision: str | None,
    device: Any,
    dtype: str,
    takes_defaults: bool = True,
    allows_pickles: bool = False,
) -> Loaded:
    """Loads from a folder or a name on the hub. `takes_defaults` says whether its generation settings count."""
    if dtype == "auto" and device.type == "cpu":
        dtype = "float32"
    if dtype == "int8" and device.type != "cpu":
        raise ConfigError("parameters.precision", "int8 is for CPUs; give the model an instance_group of KIND_CPU")
    with loading(source):
        return _load(Checkpoint(source, revision), device, dtype, takes_defaults, allows_pickles)


def _load(checkpoint: Checkpoint, device: Any, dtype: str, takes_defaults: bool, allows_pickles: bool) -> Loaded:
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
    weights = checkpoint.weights(allows_pickles)
    model = _read_weights(checkpoint.folder, config, "float32" if dtype == "int8" else dtype).to(device)
    decoder = convert(model, as_int8=dtype == "int8")
    heads, head_size = head_shape(config)
    return Loaded(
        model=decoder,
        tokenizer=tokenizer,
        context_length=config.max_position_embeddings,
        vocab_size=config.vocab_size,
        eos_ids=_eos_ids(model.generation_config, config, tokenizer),
        defaults=defaults,
        windows=windows,
        layer_groups=tuple(map(windows.index, by_layer)),
        kv_bytes_per_token=2 * len(by_layer) * heads * head_size * decoder.dtype.itemsize,
        identity=checkpoint.identity(weights),
        device=device,
    )


def _read_weights(folder: Path, config: Any, dtype: str) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=dtype if dtype == "auto" else getattr(torch, dtype),
        # It never runs, and config.json may name a kernel that is not installed.
        attn_implementation="eager",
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
