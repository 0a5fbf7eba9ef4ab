"""Reads a folder in the Hugging Face hub's format, without any framework: its kind, and whether it is safe to load."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ...schemas.config.hub import ALLOW_PICKLE, TRUST_REMOTE_CODE, Kind
from ...schemas.errors import LoadError
from ...schemas.text import EncodingError, decode_text

# All that `kind_of` reads.
TELLING_FILES = ("config.json", "modules.json", "config_sentence_transformers.json", "adapter_config.json")
_WHOLE = "model.safetensors"
_INSIDE = re.compile(r"(?!/|.*\.\.)[^\0\n]{0,200}")
_BY_ENDING = {
    "ForSequenceClassification": Kind.TEXT_CLASSIFICATION,
    "ForTokenClassification": Kind.TOKEN_CLASSIFICATION,
    "ForImageClassification": Kind.IMAGE_CLASSIFICATION,
    "WhisperForConditionalGeneration": Kind.TRANSCRIPTION,
    "ForCausalLM": Kind.TEXT_GENERATION,
    "LMHeadModel": Kind.TEXT_GENERATION,
}
_BY_MODEL_TYPE = {"SentenceTransformer": Kind.EMBEDDING, "CrossEncoder": Kind.RERANKING}


def read_json(folder: Path, name: str, shape: type = dict) -> Any:
    """Reads a JSON file that holds a `shape`. Empty if there is no such file."""
    try:
        content = json.loads(decode_text((folder / name).read_bytes(), name))
        json.dumps(content, ensure_ascii=False).encode()  # Raises on half of a surrogate pair.
    except FileNotFoundError:
        return shape()
    except OSError as error:
        raise LoadError(f"cannot read {name}: {error.strerror}") from None
    except EncodingError as error:
        raise LoadError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(content, shape):
        raise LoadError(f"{name} must hold a JSON {'object' if shape is dict else 'list'}")
    return content


def kind_of(folder: Path) -> Kind:
    """The kind of model that a folder's files describe. Raises LoadError for one that cannot be served."""
    if (folder / "adapter_config.json").exists():
        raise LoadError("it is an adapter (adapter_config.json); merge it into its base model first")
    if (folder / "modules.json").exists():
        what = read_json(folder, "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
        if kind := _BY_MODEL_TYPE.get(str(what)):
            return kind
        raise _unsupported(f"a {what} of sentence-transformers")
    if not (config := read_json(folder, "config.json")):
        raise LoadError("it has no config.json or modules.json, so it is not a model of transformers")
    if "pretrained_cfg" in config:
        raise _unsupported("a model of timm")
    architectures, labels = config.get("architectures") or [], config.get("id2label") or {}
    if not (isinstance(architectures, list) and all(isinstance(name, str) for name in architectures)):
        raise LoadError("config.json: 'architectures' must be a list of names")
    if not isinstance(labels, dict | list):
        raise LoadError("config.json: 'id2label' must map numbers to labels")
    for kind in (kind for name in architectures for ending, kind in _BY_ENDING.items() if name.endswith(ending)):
        has_one_score = len(labels) == 1 or config.get("num_labels") == 1
        return Kind.RERANKING if kind is Kind.TEXT_CLASSIFICATION and has_one_score else kind
    hint = ". No modules.json says how to pool its tokens; the setting kind=embedding takes their mean"
    is_encoder = any(name.endswith(("Model", "ForMaskedLM")) for name in architectures) and "vocab_size" in config
    raise _unsupported(" or ".join(architectures) or "a model that names no architecture", hint if is_encoder else "")


def _unsupported(what: str, hint: str = "") -> LoadError:
    return LoadError(f"its kind is not supported: it is {what}, and the kinds are {', '.join(Kind)}{hint}")


def module_folders(folder: Path) -> list[Path]:
    """The folders of a sentence-transformers model's modules, in order. Any other model has only its own."""
    modules = read_json(folder, "modules.json", list)
    paths = [module.get("path") if isinstance(module, dict) else None for module in modules]
    if not all(isinstance(path, str) and _INSIDE.fullmatch(path) for path in paths):
        raise LoadError("each entry of modules.json must have a path inside the model's folder")
    return [folder / str(path) for path in paths] or [folder]


def refuse_remote_code(folder: Path) -> None:
    """Refuses a model that brings code. transformers might otherwise run a class of its own that only looks alike."""
    types = [str(module.get("type")) for module in read_json(folder, "modules.json", list) if isinstance(module, dict)]
    settings = [read_json(module_folders(folder)[0], name) for name in ("config.json", "tokenizer_config.json")]
    if any(one.get("auto_map") for one in settings) or any(not t.startswith("sentence_transformers.") for t in types):
        raise LoadError(f"it needs code of its own; if you trust its author, add the setting {TRUST_REMOTE_CODE}=true")


def safetensors_of(folder: Path) -> list[str]:
    """The safetensors that transformers would read. Empty where it would read another file, or find none."""
    if read_json(folder, "config.json").get("transformers_weights", _WHOLE) != _WHOLE:
        return []
    if os.path.isfile(folder / _WHOLE):
        return [_WHOLE]
    index = read_json(folder, f"{_WHOLE}.index.json").get("weight_map")
    shards = sorted(set(map(str, index.values()))) if isinstance(index, dict) else []
    return shards if all(name.endswith(".safetensors") and "/" not in name for name in shards) else []


def refuse_pickles(folder: Path) -> None:
    """Refuses a model unless all its weights are safetensors."""
    first, *others = module_folders(folder)
    for one in (first, *(other for other in others if any(other.glob("pytorch_model*.bin")))):
        if not safetensors_of(one):
            raise LoadError(
                f"it has no {(one / _WHOLE).relative_to(folder)}, and ONNX and GGUF files are not used. If it has "
                f"pickled weights (pytorch_model.bin), which can hold code, and you trust their author, "
                f"add the setting {ALLOW_PICKLE}=true"
            )
