"""Picks the adapter for a model."""

from ....runtime.process import StartError
from ....schemas.config.model_config import Config
from ....schemas.config.predict import takes_json
from ....schemas.config.sequences import has_sequences
from ....schemas.wire.generation import generates_text
from ..columns import Columns
from .base import Adapter
from .functions import FunctionAdapter
from .generators import GeneratorAdapter
from .tensors import TensorAdapter


def adapter_for(config: Config, columns: Columns) -> Adapter:
    if has_sequences(config):
        raise StartError("the model has sequence_batching, so a row's answer would depend on the rows before it")
    if generates_text(config):
        return GeneratorAdapter(config, columns)
    return (FunctionAdapter if takes_json(config) else TensorAdapter)(config, columns)
