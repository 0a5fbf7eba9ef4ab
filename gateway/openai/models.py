"""The models that these routes can serve."""

from ...schemas.config.model_config import backend_of
from ...schemas.errors import invalid, unknown_model
from ...schemas.fleet.catalog import ModelSpec, State
from ...schemas.fleet.view import FleetView
from ...schemas.wire.generation import generates_text
from ...schemas.wire.messages import Body
from ..core import Target
from ..grants import Grant
from ..prompts import max_length_of
from .embeddings import Embedder
from .rerank import reranks
from .transcriptions import transcribes


def list_models(view: FleetView, grant: Grant) -> Body:
    entries = [_entry(view, spec) for name, spec in sorted(view.require_specs().items()) if grant.allows(name)]
    return {"object": "list", "data": [entry for entry in entries if entry]}


def describe_model(view: FleetView, grant: Grant, model: str) -> Body:
    grant.require_model(model)
    if (spec := view.require_specs().get(model)) and (entry := _entry(view, spec)):
        return entry
    raise unknown_model(model)


def only_generator(view: FleetView, grant: Grant) -> str:
    """The name of the one model that generates text, for a request that names none."""
    names = [entry["id"] for entry in list_models(view, grant)["data"] if "max_model_len" in entry]
    if len(names) != 1:
        raise invalid(f"'model' can be left out only where one model generates text, and {len(names)} do")
    return names[0]


def require_generator(target: Target) -> None:
    if not generates_text(target.config):
        raise invalid(f"'model' must be one that generates text, and '{target.spec.name}' does not")


def _entry(view: FleetView, spec: ModelSpec) -> Body | None:
    version = spec.version_for(None)
    if version is None or view.status(spec, version).state is State.FAILED:
        return None
    config = view.config_of(spec, version)
    # The fleet does not know when a model was made.
    entry = {"id": spec.name, "object": "model", "created": 0, "owned_by": "inferfleet"}
    if generates_text(config):
        return entry | {"max_model_len": max_length_of(config)}
    # What a Hugging Face model does is not known until it has first been loaded, which a call would bring about.
    is_unknown = backend_of(config) == "hub" and (spec.name, version) not in view.configs
    return entry if is_unknown or Embedder.of(config) or reranks(config) or transcribes(config) else None
