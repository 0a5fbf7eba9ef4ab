"""The models that these routes can serve."""

from ...schemas.errors import unknown_model
from ...schemas.fleet.catalog import ModelSpec, State
from ...schemas.fleet.view import FleetView
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Body
from ..prompts import max_length_of
from .embeddings import Embedder
from .rerank import reranks
from .transcriptions import transcribes


def list_models(view: FleetView) -> Body:
    entries = [_entry(view, spec) for _, spec in sorted(view.require_specs().items())]
    return {"object": "list", "data": [entry for entry in entries if entry]}


def describe_model(view: FleetView, model: str) -> Body:
    if (spec := view.require_specs().get(model)) and (entry := _entry(view, spec)):
        return entry
    raise unknown_model(model)


def _entry(view: FleetView, spec: ModelSpec) -> Body | None:
    version = spec.version_for(None)
    if version is None or view.status(spec, version).state is State.FAILED:
        return None
    config = view.config_of(spec, version)
    # The fleet does not know when a model was made.
    entry = {"id": spec.name, "object": "model", "created": 0, "owned_by": "inferfleet"}
    if generates_text(config):
        return entry | {"max_model_len": max_length_of(config)}
    return entry if Embedder.of(config) or reranks(config) or transcribes(config) else None
