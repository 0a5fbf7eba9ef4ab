"""Finds a model's kind from its files, and loads the backend for it. Only that one's libraries are imported."""

import os
from importlib.util import find_spec

from ....runtime.storage.hub_format import kind_of, refuse_pickles, refuse_remote_code
from ....schemas.config.hub import ALLOW_PICKLE, TRUST_REMOTE_CODE, Kind
from ....schemas.config.model_config import Config, parameter
from ....schemas.errors import ConfigError, LoadError, missing_extra
from ..base import Backend, Context
from ..settings import choice, switch


def _load(config: Config, context: Context) -> Backend:
    if lacking := next((name for name in ("sentence_transformers", "av", "PIL", "onnx") if not find_spec(name)), None):
        raise missing_extra(lacking, "hub")
    # Its threads would take the model's cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    folder = context.hub_folder(config)
    kind = choice(config, "kind", {kind.value: kind for kind in Kind}, None) or kind_of(folder)
    if not switch(config, TRUST_REMOTE_CODE, False):
        refuse_remote_code(folder)
    if not switch(config, ALLOW_PICKLE, False):
        refuse_pickles(folder)
    if kind in (Kind.EMBEDDING, Kind.RERANKING):
        from .encoders import Embedder, Reranker

        return (Embedder if kind is Kind.EMBEDDING else Reranker)(config, context)
    if parameter(config, "precision"):
        raise ConfigError("parameters.precision", f"is for embedding and reranking, and this model is for {kind}")
    if kind is Kind.TEXT_GENERATION:
        raise LoadError('the model generates text, so it needs backend: "llm"')
    if kind is Kind.TRANSCRIPTION:
        from .transcriber import Transcriber

        return Transcriber(config, context)
    from .classifiers import ClassifierBackend

    return ClassifierBackend(config, context, kind)


BACKEND = _load
