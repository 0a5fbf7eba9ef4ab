"""The routes of jobs."""

from ...schemas.jobs import JobStatus
from ..jobs.routes import LONGEST_PAGE, USUAL_PAGE
from .notation import JSON, NUMBER, TEXT, Operation, list_of, one_of, or_null, record, ref, said, whole

_STATUS = one_of(*(status.value for status in JobStatus))
_TIMES = {"started_at": or_null(NUMBER), "finished_at": or_null(NUMBER)}
SCHEMAS = {
    "Job": record(
        {"id": TEXT, "model": TEXT, "status": _STATUS, "created_at": said("In seconds since 1970.", NUMBER), **_TIMES},
        {"error": said("Why it has failed or expired.", TEXT)},
    )
}

JOB = {JSON: ref("Job")}
_PAGE = {JSON: record({"jobs": list_of(ref("Job")), "next": said("The next page's 'after'.", or_null(TEXT))})}
_TENANT = {"tenant": said("Another tenant than the key's own, which needs the right 'manage'.", TEXT)}
_FILTERS = {
    "limit": said(f"The most jobs on a page; {USUAL_PAGE} by default.", whole(1, LONGEST_PAGE)),
    "after": said("The last page's 'next'.", TEXT),
    "model": said("Only this model's.", TEXT),
    "status": said("Only those with this status.", _STATUS),
}
_SECRET = {JSON: record({"secret": TEXT})}
_WAIT = ("wait",)
OPERATIONS = (
    Operation("get", "/v2/jobs", "listJobs", "A tenant's jobs, oldest first", _PAGE, query=_TENANT | _FILTERS),
    Operation("get", "/v2/jobs/{job}", "getJob", "A job's record", JOB, query=_TENANT, headers=_WAIT),
    Operation(
        "get",
        "/v2/jobs/{job}/result",
        "getJobResult",
        "What the direct call would have returned",
        {"*/*": {}},
        query=_TENANT,
        headers=_WAIT,
    ),
    Operation("post", "/v2/jobs/{job}/cancel", "cancelJob", "Cancels a job that has not ended", JOB, query=_TENANT),
    Operation("delete", "/v2/jobs/{job}", "deleteJob", "Cancels a job, and removes it and its result", query=_TENANT),
    Operation(
        "get", "/v2/webhooks/secret", "getWebhookSecret", "What signs a tenant's webhooks", _SECRET, query=_TENANT
    ),
)
