"""The routes that are our own."""

from ...scheduler.status.summary import Summary
from ...schemas.fleet.signals import QueueSignal
from .notation import JSON, TEXT, Operation, list_of, map_of, record, ref, schema_of

SCHEMAS = {"Queue": schema_of(QueueSignal), "Status": schema_of(Summary)}

_QUEUES = {JSON: record({"queues": list_of(ref("Queue"))})}
OPERATIONS = (
    Operation("get", "/v2/fleet/queues", "getQueues", "The signals for autoscalers", _QUEUES),
    Operation(
        "get", "/v2/fleet/status", "getStatus", "How the fleet stands, and its last minute", {JSON: ref("Status")}
    ),
    Operation("get", "/ui", "getPage", "The same, as a live page", {"text/html": TEXT}),
    Operation("get", "/openapi.json", "getOpenApi", "This description", {JSON: map_of({})}),
)
