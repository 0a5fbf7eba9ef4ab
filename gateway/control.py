"""Every call but inference, whatever the protocol. Results have the form of the HTTP protocol's JSON."""

import asyncio
from collections.abc import Mapping
from importlib.metadata import version as installed_version
from typing import TYPE_CHECKING, Any

from ..client import management
from ..runtime import log_settings
from ..runtime.nats.bus import BROKER_ERRORS
from ..runtime.role import Role
from ..runtime.telemetry.usage_reading import TenantSurvey
from ..schemas.config.model_config import metadata
from ..schemas.errors import Code, InferenceError, invalid, quoted
from ..schemas.fleet.usage import TenantCounts, UsageReport
from ..schemas.wire.messages import Body
from ..schemas.wire.names import Lane
from .core import Core
from .describing import wait_until_described
from .extensions.regions import not_found
from .extensions.statistics import model_statistics, tenant_statistics
from .grants import Grant, Right
from .usage import UsageRoute

if TYPE_CHECKING:
    from .status import Status

_EXTENSIONS = (
    *("classification", "sequence", "model_repository", "model_repository(unload_dependents)", "schedule_policy"),
    *("model_configuration", "binary_tensor_data", "parameters", "statistics", "logging", "generate"),
)


def _unsupported(what: str) -> InferenceError:
    return InferenceError(Code.UNIMPLEMENTED, f"{what} is not supported")


def refuse_repository_name(name: str) -> None:
    if name:
        raise _unsupported("'repository_name' specification")


class Control:
    def __init__(self, role: Role, core: Core) -> None:
        self._role, self._core = role, core
        self._changing_logs = asyncio.Lock()
        self._status: Status | None = None
        self._usage, self._tenant_surveys = UsageRoute(role), dict[str, TenantSurvey]()

    def server_metadata(self) -> Body:
        extensions = [*_EXTENSIONS, *(["system_shared_memory"] if self._core.regions.are_allowed else [])]
        return {"name": self._core.options.id, "version": installed_version("inferfleet"), "extensions": extensions}

    async def model_config(self, model: str, version: int | None) -> Body:
        await wait_until_described(self._core, model, version, trusts_file=True)
        return self._core.config(model, version)

    async def model_metadata(self, model: str, version: int | None) -> Body:
        config = await self.model_config(model, version)
        versions = self._core.view.resolve(model, Lane(version))[0].versions if version is None else [version]
        return metadata(config, versions)

    async def index(self, grant: Grant, only_ready: Any) -> list[dict[str, str]]:
        if type(only_ready) is not bool:
            raise invalid("Invalid value for 'ready': expected a boolean")
        await management.refresh_index(self._role.bus, self._role.catalog)
        entries = [entry for entry in self._core.view.index() if grant.allows(entry["name"])]
        return [entry for entry in entries if not only_ready or entry.get("state") == "READY"]

    async def change_model(
        self, action: str, repository: str, model: str, parameters: management.ControlParameters
    ) -> None:
        """Loads or unloads a model. `action` is "load" or "unload"."""
        refuse_repository_name(repository)
        self._core.require_broker()
        change = management.load_model if action == "load" else management.unload_model
        await change(self._role.bus, self._role.catalog, model, parameters)
        await self._core.spread_changes()

    async def statistics(self, grant: Grant, model: str, version: int | None) -> Body:
        """One model's statistics, or with no model those of all that the key may use."""
        self._core.require_broker()
        specs = self._core.view.require_specs()
        served = [(name, v) for name, spec in sorted(specs.items()) if not spec.error for v in spec.versions]
        served = [key for key in served if grant.allows(key[0])]
        if model and not (served := [key for key in served if key[0] == model]):
            raise invalid(f"requested model {quoted(model)} is not available")
        if model and version is not None and not (served := [key for key in served if key[1] == version]):
            raise invalid(f"requested model version is not available for model {quoted(model)}")
        if grant.right < Right.MANAGE:
            survey = self._tenant_surveys.setdefault(grant.tenant, TenantSurvey(self._role.bus, grant.tenant))
            own, nothing = await survey.take(self._core.view, model), (0, TenantCounts())
            return {"model_stats": [tenant_statistics(*key, *own.get(key, nothing)) for key in served]}
        totals = (await self._role.survey.take(models=(), is_shared=True)).totals
        return {"model_stats": [model_statistics(*key, totals[key]) for key in served]}

    async def usage(self, grant: Grant, query: str) -> UsageReport:
        self._core.require_broker()
        return await self._usage.read(grant, query)

    async def status(self, grant: Grant) -> bytes:
        """What the key may see of the fleet's summary, encoded as JSON."""
        from .status import Status

        self._status = self._status or Status(self._role, self._core.jobs)
        try:
            self._core.require_broker()
            self._core.view.require_specs()
            return await self._status.read(grant)
        except InferenceError:
            # A broker that is stuck on a write answers nothing else, and that is the better cause.
            self._core.require_storage()
            raise

    async def log_settings(self, changes: Mapping[str, Any]) -> Body:
        if changes := log_settings.checked(changes):
            self._core.require_broker()
            try:
                async with self._changing_logs:
                    await log_settings.change(self._role.bus, changes)
            except BROKER_ERRORS:
                raise InferenceError(Code.UNAVAILABLE, "NATS did not store the log settings") from None
            await self._core.spread_changes()
        return log_settings.current(self._role.settings)

    def trace_settings(self, changes: Mapping[str, Any]) -> dict[str, list[str]]:
        """Returns the trace settings. They are fixed at the start, so a change may only repeat or clear one."""
        settings = {"trace_level": ["TIMESTAMPS" if self._core.tracer else "OFF"]}
        if any(value and value != settings.get(name) for name, value in changes.items()):
            message = "changing tracing is not supported; --otlp-endpoint and --trace-ratio set it at the start"
            raise InferenceError(Code.UNIMPLEMENTED, message)
        return settings

    def cuda_memory(self, action: str, region: str) -> list[Body]:
        """Answers calls about CUDA shared memory, of which there is never a region to list or unregister."""
        if action == "register":
            raise _unsupported("CUDA shared memory")
        if action == "status" and region:
            raise not_found("cuda shared memory", region)
        return []
