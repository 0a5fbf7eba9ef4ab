"""The routes that are our own."""

from ...scheduler.status.summary import Summary
from ...scheduler.status.views import TenantSummary
from ...schemas.fleet.signals import QueueSignal
from ...schemas.fleet.usage import UsageReport
from .notation import JSON, TEXT, Operation, either, list_of, map_of, record, ref, said, schema_of

SCHEMAS = {
    "Queue": schema_of(QueueSignal),
    "Status": schema_of(Summary),
    "TenantStatus": schema_of(TenantSummary),
    "FleetUsage": schema_of(UsageReport),
}

_QUEUES = {JSON: record({"queues": list_of(ref("Queue"))})}
_STATUS = {JSON: said("A key without the right 'manage' gets the second.", either(ref("Status"), ref("TenantStatus")))}
_DAY = TEXT | {"format": "date"}
_USAGE_QUERY = {
    "first_day": said("In UTC. By default the period has 30 days.", _DAY),
    "last_day": said("In UTC, and it counts too. By default today.", _DAY),
    "tenant": said("Only this tenant. Naming another than the key's own needs the right 'manage'.", TEXT),
    "model": said("Only this model.", TEXT),
}
OPERATIONS = (
    Operation("get", "/v2/fleet/queues", "getQueues", "The signals for autoscalers", _QUEUES),
    Operation("get", "/v2/fleet/status", "getStatus", "How the fleet stands, and its last minute", _STATUS),
    Operation("get", "/ui", "getPage", "The same, as a live page", {"text/html": TEXT}),
    Operation(
        "get", "/v2/fleet/usage", "getUsage", "What tenants have used", {JSON: ref("FleetUsage")}, query=_USAGE_QUERY
    ),
    Operation("get", "/openapi.json", "getOpenApi", "This description", {JSON: map_of({})}),
)
