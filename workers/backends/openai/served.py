"""What an engine says that it serves."""

from enum import StrEnum
from typing import Any, NamedTuple

from ....schemas.errors import InferenceError, LoadError, invalid, quoted


class Dialect(StrEnum):
    """The kind of engine, as told by a model's `owned_by`."""

    VLLM = "vllm"
    SGLANG = "sglang"
    TENSORRT_LLM = "tensorrt_llm"
    LLAMA_CPP = "llamacpp"
    OTHER = ""


_NAMES = {
    Dialect.VLLM: "vLLM",
    Dialect.SGLANG: "SGLang",
    Dialect.TENSORRT_LLM: "TensorRT-LLM",
    Dialect.LLAMA_CPP: "llama.cpp",
}


def unsupported(dialect: Dialect, what: str) -> InferenceError:
    """The refusal of something that the engine would ignore."""
    return invalid(f"this model's engine, {_NAMES.get(dialect, 'of an unknown kind')}, does not support {what}")


class Served(NamedTuple):
    name: str
    identity: str
    max_length: int
    dialect: Dialect
    # 0 where it is not known.
    vocab_size: int = 0


def choose_served(listing: Any, wanted: str | None) -> Served:
    """Picks the wanted model from `listing`, the answer of /v1/models."""
    cards = listing.get("data") if type(listing) is dict else None
    if type(cards) is not list or not all(type(card) is dict and type(card.get("id")) is str for card in cards):
        raise LoadError("its answer is not a list of models; check base_url")
    names = ", ".join(quoted(card["id"]) for card in cards[:20]) or "no model"
    if wanted:
        cards = [card for card in cards if card["id"] == wanted]
    if wanted and not cards:
        raise LoadError(f"it does not serve {quoted(wanted)}; it lists {names}")
    if not wanted and len(cards) != 1:
        raise LoadError(f"it lists {names}, so the parameter 'model' must name one")
    card = cards[0]
    # llama.cpp's.
    meta = card["meta"] if type(card.get("meta")) is dict else {}
    facts = {key: card.get(key) for key in ("root", "parent") if card.get(key) != card["id"]}
    facts |= {key: meta.get(key) for key in ("n_params", "n_vocab", "size")}
    identity = " ".join([card["id"], *(f"{key}={value}" for key, value in facts.items() if value)])
    length = card.get("max_model_len") or meta.get("n_ctx")
    dialect = next((known for known in Dialect if known == card.get("owned_by")), Dialect.OTHER)
    return Served(card["id"], identity, _count(length), dialect, _count(meta.get("n_vocab")))


def _count(value: Any) -> int:
    return value if type(value) is int and value > 0 else 0
