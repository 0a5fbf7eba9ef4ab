"""Which models give the right answers from a paged cache, and what each of their layers attends to."""

from typing import Any

from .....schemas.errors import LoadError
from .....schemas.wire.messages import Body

_FULL_ATTENTION = ("llama", "gemma", "gpt2")
MODEL_TYPES = (*_FULL_ATTENTION, "qwen2", "qwen3", "mistral", "ministral", "gemma2", "gemma3_text")
# The others (dynamic, longrope) choose their frequencies by the longest sequence in the batch.
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _refusal(what: str) -> LoadError:
    return LoadError(f"the llm backend cannot serve {what}")


def check_files(config: Body, tokenizer_config: Body) -> None:
    """Refuses an unsupported model from its config.json and tokenizer_config.json, before transformers acts on them."""
    model_type = config.get("model_type")
    if config.get("auto_map") or tokenizer_config.get("auto_map"):
        raise _refusal("a model that needs remote code (auto_map)")
    if config.get("is_encoder_decoder") or config.get("add_cross_attention"):
        raise _refusal(f"an encoder-decoder model ('{model_type}')")
    if config.get("vision_config") or config.get("audio_config"):
        raise _refusal(f"a multimodal model ('{model_type}')")
    if model_type not in MODEL_TYPES:
        raise _refusal(f"the model type '{model_type}'; it serves {', '.join(sorted(MODEL_TYPES))}")
    if quantization := config.get("quantization_config"):
        raise _refusal(f"a quantised checkpoint ({quantization.get('quant_method', 'quantization_config')})")
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise _refusal("a model with bidirectional attention")
    for architecture in config.get("architectures") or ():
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise _refusal(f"{architecture}, which is not a causal language model")


def check_rope(config: Any) -> None:
    parameters = getattr(config, "rope_parameters", None) or {}
    # Gemma 3 has a set for each type of layer.
    for one in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if (rope_type := one.get("rope_type", "default")) not in _FIXED_ROPE_TYPES:
            raise _refusal(
                f"the RoPE type '{rope_type}'; it serves those whose frequencies do not depend on the batch's length: "
                + ", ".join(_FIXED_ROPE_TYPES)
            )


def layer_windows(config: Any) -> tuple[int | None, ...]:
    """Each layer's window, the current token included. None is full attention, or a window over the whole context."""
    if config.model_type in _FULL_ATTENTION:
        return (None,) * config.num_hidden_layers
    window = config.sliding_window
    if window is not None and window < 1:
        raise _refusal(f"a sliding_window of {window}")
    if window is not None and window >= config.max_position_embeddings:
        window = None
    if config.model_type == "mistral":
        return (window,) * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": window}
    if others := set(config.layer_types) - windows.keys():
        raise _refusal(f"layers of the type '{min(others)}'")
    return tuple(windows[layer_type] for layer_type in config.layer_types)


def head_shape(config: Any) -> tuple[int, int]:
    """How many heads a token's key has in one layer, and the size of each."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return getattr(config, "num_key_value_heads", None) or heads, size
