"""Makes the streams that a set of models needs, and announces the models."""

from ..runtime import dead_letters, jetstream, queues
from ..runtime.queues import Storage
from ..runtime.role import Role
from ..schemas.catalog import ModelSpec


async def declare(role: Role, storage: Storage, specs: list[ModelSpec]) -> None:
    await dead_letters.ensure(role.bus, storage)
    await queues.ensure_queues(role.bus, storage, specs)
    await role.catalog.store_models(storage, specs)


async def restore(role: Role) -> None:
    """With no scheduler, a worker makes again from its own memory what an emptied broker forgot."""
    bus, catalog = role.bus, role.catalog
    index = await jetstream.read(bus, bus.names.catalog_stream, last_by_subj=bus.names.internal("catalog", "index"))
    if index is None and catalog.view.specs is not None:
        await declare(role, catalog.storage, list(catalog.view.specs.values()))
