"""Asks the fleet to load or unload a model."""

from collections.abc import Mapping

from ..runtime.bus import Bus
from ..runtime.catalog import Catalog
from ..schemas.errors import Code, InferenceError

# As Triton's repository extension names them: `config`, `file:<path>` (bytes) and `unload_dependents`.
ControlParameters = Mapping[str, bool | int | str | bytes]


async def load_model(bus: Bus, catalog: Catalog, model: str, parameters: ControlParameters) -> None:
    """Returns once `catalog` shows the model ready. Raises InferenceError."""
    raise _polling_or_none()


async def unload_model(bus: Bus, catalog: Catalog, model: str, parameters: ControlParameters) -> None:
    """Returns once `catalog` no longer serves the model. Raises InferenceError."""
    raise _polling_or_none()


def _polling_or_none() -> InferenceError:
    return InferenceError(Code.UNAVAILABLE, "explicit model load / unload is not allowed if polling is enabled")
