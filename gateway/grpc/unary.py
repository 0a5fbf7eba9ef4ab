"""One ModelInfer call. It goes by callbacks, since a task would cost as much as all the rest."""

from ...schemas.errors import InferenceError
from ...schemas.wire.messages import Answer
from ...schemas.wire.tensor import Buffer
from ..budget import BYTES_EACH
from ..core import Core
from ..exchange import Exchange, find_target
from . import codec
from .call import Call
from .incoming import Forms, Incoming
from .metadata import trailers_of_answer


class Unary(Exchange):
    __slots__ = ("_rpc",)

    def __init__(self, core: Core, forms: Forms, rpc: Call, data: Buffer) -> None:
        incoming = Incoming(data, forms, core.settings.limits)
        version = codec.version_in(incoming.version) if incoming.version else None
        target = find_target(core, rpc.metadata.grant, incoming.model, version, "ModelInfer RPC")
        Exchange.__init__(self, core, target, rpc.metadata.grant, "grpc", rpc.metadata.trace)
        self._rpc = rpc
        try:
            core.budget.grow(self, BYTES_EACH + len(data))
            request = incoming.take_request(self)
            if rpc.metadata.forwarded:
                request.parameters |= rpc.metadata.forwarded
            if rpc.deadline:
                codec.apply_deadline(request, rpc.deadline)
            call = self.submit(request, on_end=self._finish)
        except Exception as error:
            rpc.fail(self.end_with(error))
        else:
            if not call.has_ended:
                rpc.cancel = self.cancel

    def _finish(self, outcome: Answer | InferenceError) -> None:
        if isinstance(outcome, InferenceError):
            self._rpc.fail(self.end_with(outcome))
            return
        self.end()
        if not (self.classes or self.spans):
            self._respond(outcome)
        elif self._rpc.is_open:
            self._rpc.run(lambda _: self._extend(outcome))

    async def _extend(self, answer: Answer) -> None:
        self._respond(await self.apply_extensions(answer))

    def _respond(self, answer: Answer) -> None:
        try:
            parts = codec.encode_answer(self.model, str(self.call.request.id), answer)
            self._rpc.answer(parts, trailers_of_answer(answer), self.model)
            self.note_answer(answer)
        except Exception as error:
            self._rpc.fail(error)
