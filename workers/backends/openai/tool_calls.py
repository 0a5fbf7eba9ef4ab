"""Brings the pieces of an engine's tool calls into one form, however the engine cuts them."""

from dataclasses import dataclass

from ....schemas.wire.messages import Body, dump_json
from ...generation.tool_calls import call_piece, call_start


@dataclass
class _Call:
    index: int
    id: str = ""
    name: str = ""
    is_started: bool = False
    has_arguments: bool = False


class CallReader:
    """Reads one answer's calls. Each starts with its first arguments, as only then is its name sure to be whole."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._by_engines_index: dict[int | None, _Call] = {}

    def read(self, delta: Body) -> list[Body]:
        function, call_id = delta.get("function") or {}, delta.get("id") or ""
        name, arguments = function.get("name") or "", function.get("arguments")
        call = self._by_engines_index.get(delta.get("index"))
        # Some engines give all calls one index, or none. Others give each piece of a call a new id.
        if call is None or (name and call_id and call.id and call_id != call.id):
            call = self._by_engines_index[delta.get("index")] = _Call(len(self.calls))
            self.calls.append(call)
        call.id = call.id or call_id
        # A name may be repeated, come again with more of it, or come in pieces.
        call.name = name if name.startswith(call.name) else call.name + name
        if arguments is None or arguments == "":
            return []
        arguments = arguments if type(arguments) is str else dump_json(arguments).decode()
        # Clients expect calls to start in order.
        earlier = [_piece(other, "") for other in self.calls[: call.index] if not other.is_started]
        return [*earlier, _piece(call, arguments)]

    def end(self, is_cut: bool) -> list[Body]:
        """The last pieces, which are those of calls that got no arguments."""
        return [_piece(call, "" if is_cut else "{}") for call in self.calls if not call.has_arguments]


def _piece(call: _Call, arguments: str) -> Body:
    piece = (
        call_piece(call.index, arguments) if call.is_started else call_start(call.index, call.name, arguments, call.id)
    )
    call.is_started, call.has_arguments = True, bool(arguments)
    return piece
