"""What a cached answer depends on: the request, the model that gave it, and the models that one may have called."""

import contextlib
import hashlib
import os
from operator import attrgetter
from pathlib import Path

from ...schemas.fleet.catalog import State
from ...schemas.fleet.view import FleetView
from ...schemas.wire.messages import Request, pack

# They say when a request runs, or how its answer travels.
_UNKEYED_PARAMETERS = ("timeout", "priority", "binary_data_output")


def key_of(request: Request, model: bytes) -> str:
    inputs = sorted(request.inputs, key=attrgetter("name"))
    forms = [(tensor.name, tensor.datatype, tensor.shape, len(tensor.data)) for tensor in inputs]
    parameters = sorted(item for item in request.parameters.items() if item[0] not in _UNKEYED_PARAMETERS)
    # A quick answer would show one tenant what another has asked.
    tenant = [request.tenant] if request.tenant else []
    digest = hashlib.sha256(pack([model, forms, request.outputs, parameters, *tenant]))
    for tensor in inputs:
        digest.update(tensor.data)
    return digest.hexdigest()


def digest_of_files(folder: Path, version: int) -> bytes:
    """By content, so that hosts agree. Redis can outlive a fleet, and the next one may start from other files."""
    digest, seen = hashlib.sha256(), set[str]()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        other_versions = {name for name in folders if name.isdecimal() and parent == str(folder)} - {str(version)}
        folders[:] = sorted(name for name in {*folders} - other_versions - {"__pycache__"} if name[0] != ".")
        for path in sorted(Path(parent, name) for name in files if name[0] != "."):
            # What cannot be read is no part of the model.
            with contextlib.suppress(OSError):
                if path.is_file():
                    with path.open("rb") as file:
                        content = hashlib.file_digest(file, "sha256").digest()
                    digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + content)
    return digest.digest()


def digest_of_fleet(view: FleetView) -> bytes:
    """For a model that calls others, which may call others in turn."""
    longest_serving: dict[str, str] = {}
    for member in sorted(view.members.values(), key=attrgetter("started_at", "id"), reverse=True):
        longest_serving |= {report.model: member.id for report in member.instances}
    models = [
        (
            name,
            spec.digest,
            # Where files are not followed, they change by replacing the workers.
            None if spec.fingerprints else longest_serving.get(name),
            # One that is being replaced may still give an old answer.
            sorted(r.name for v in spec.versions for r in view.instances(name, v) if r.state == State.DRAINING),
            view.draining_versions(name),
        )
        for name, spec in sorted((view.specs or {}).items())
    ]
    return hashlib.sha256(pack(models)).digest()
