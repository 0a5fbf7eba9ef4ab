"""Models in the Hugging Face hub's format: their kinds, and the names that the gateway and the backend share."""

from enum import StrEnum

from .model_config import Config, parameter

# An entry in `parameters`, which --model sets: NAME@COMMIT, or FROM_FOLDER. The files are then in no version folder.
SOURCE, FROM_FOLDER = "inferfleet_source", "folder"
# Each of these can run a stranger's code, so it is off unless asked for.
TRUST_REMOTE_CODE, ALLOW_PICKLE = "trust_remote_code", "allow_pickle"

# Tensors.
TEXT, EMBEDDING, PROMPT_TOKENS = "text", "embedding", "prompt_tokens"
QUERY, DOCUMENT, SCORE = "query", "document", "score"
AUDIO, SEGMENTS = "audio", "segments"


class Kind(StrEnum):
    EMBEDDING = "embedding"
    RERANKING = "reranking"
    TEXT_CLASSIFICATION = "text-classification"
    TOKEN_CLASSIFICATION = "token-classification"
    IMAGE_CLASSIFICATION = "image-classification"
    TRANSCRIPTION = "transcription"
    TEXT_GENERATION = "text-generation"


def commit_of(config: Config) -> str:
    """The commit that the scheduler chose for a model on the hub. Empty for any other model."""
    return (parameter(config, SOURCE) or "").partition("@")[2]
