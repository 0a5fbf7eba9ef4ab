"""Loads a model in the test's own process, which spares each case a fleet and its framework's import."""

import pytest

from inferfleet.runtime.settings import Settings
from inferfleet.scheduler.repository.choices import Choices
from inferfleet.scheduler.repository.model_folder import read_model
from inferfleet.schemas.errors import InferenceError, LoadError
from inferfleet.schemas.wire.arrays import from_array, to_array
from inferfleet.schemas.wire.messages import Request
from inferfleet.workers.launch import Launch
from inferfleet.workers.model.loaded import Model
from inferfleet.workers.placement import Slot


class Loaded:
    def __init__(self, folder, kind="CPU", may_use_cpu=True, threads=1, has_peers=False, **choices):
        spec = read_model(folder, 60, choices=Choices(**choices))
        if spec.error:
            raise LoadError(spec.error)
        slot = Slot("test", kind, 0, may_use_cpu)
        launch = Launch(Settings(), spec, spec.versions[-1], str(folder), slot, threads, "test", has_peers=has_peers)
        self.model = Model(launch, None)
        self.config = self.model.config

    def batch(self, *requests, outputs=()):
        """Each request is a dict of arrays. So is each outcome, unless it is an InferenceError."""
        checked = [Request([from_array(*item) for item in arrays.items()]) for arrays in requests]
        for request in checked:
            request.outputs = tuple(outputs)
            self.model.signature.check(request)
            self.model.prepare(request)
        self.executions = self.model.execute(checked)
        return [
            outcome if isinstance(outcome, InferenceError) else {t.name: to_array(t).copy() for t in outcome.outputs}
            for execution in self.executions
            for outcome in execution.outcomes
        ]

    def infer(self, arrays, outputs=()):
        (outcome,) = self.batch(arrays, outputs=outputs)
        if isinstance(outcome, InferenceError):
            raise outcome
        return outcome


def load_error(folder, **options):
    with pytest.raises(LoadError) as raised:
        Loaded(folder, **options)
    return str(raised.value)
