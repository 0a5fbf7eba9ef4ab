"""Has a sleeping model loaded for a caller who needs the configuration that only a load completes."""

import time

from ..schemas.config.ensemble import is_described
from ..schemas.fleet.catalog import State
from ..schemas.wire.messages import pack
from ..schemas.wire.names import Lane
from .core import Core, Target
from .exchange import find_target
from .grants import Grant

_ASK_AGAIN_SECONDS = 1.0


async def wait_until_described(core: Core, model: str, version: int | None, *, trusts_file: bool = False) -> None:
    """Returns at once unless the model sleeps and has never been loaded. Raises why it failed to load, if it does.

    With `trusts_file`, tensors that are written in config.pbtxt will do.
    """
    began_at, asked_at = time.monotonic(), 0.0
    while True:
        spec, resolved = core.view.resolve(model, Lane(version))
        is_known = (model, resolved) in core.view.configs or (trusts_file and is_described(spec.config))
        now = time.monotonic()
        if (
            is_known
            or core.view.status(spec, resolved).state is not State.READY
            or now > began_at + spec.default_timeout
        ):
            return
        if now > asked_at + _ASK_AGAIN_SECONDS:
            core.require_broker()
            asked_at = now
            core.role.bus.send(core.role.bus.names.internal("wake"), pack([model, resolved]))
        await core.role.catalog.next_change(_ASK_AGAIN_SECONDS)


async def find_described_target(core: Core, grant: Grant, model: str, version: int | None) -> Target:
    if (target := find_target(core, grant, model, version)).signature:
        return target
    await wait_until_described(core, model, version)
    return find_target(core, grant, model, version)
