"""What a batch gives up when its results outgrow its tenant's storage.

Its output is a copy of its jobs' results, so both must fit at once. If they never can, it runs no more lines, and
drops its last results until the rest fit. Each of those lines then has `TOO_LARGE` in the error file.
"""

import asyncio

from ....runtime.jobs.service import Jobs
from ....schemas.batches import BatchProblem, BatchRecord

NO_ROOM = "storage_limit_exceeded"
TOO_LARGE = BatchProblem(
    NO_ROOM,
    "the batch's results do not fit in --max-job-storage; send the lines that have this error in smaller batches",
)
# What a job takes in the store besides its body, about. So does its result.
BYTES_A_JOB = 512
# Sizes are estimates, and another try writes the whole output again.
_MARGIN = 0.95


def can_never_fit(jobs: Jobs, tenant: str, batch: BatchRecord, results: int, result_bytes: int) -> bool:
    """Whether these results and their copy are too much, whatever else the tenant deletes."""
    needed = batch.request_bytes + 2 * (result_bytes + results * BYTES_A_JOB)
    return needed > _MARGIN * jobs.stream_of(tenant).most_with_results


async def drop_last_results(jobs: Jobs, tenant: str, batch_id: str, room: int) -> int:
    """Deletes a batch's last jobs, so that the others' copy fits in `room` and what that frees. Returns how many."""
    total = sum([job.state.size + BYTES_A_JOB async for part in jobs.groups.members(tenant, batch_id) for job in part])
    left, count = _MARGIN * (total + min(room, total)) / 2, 0
    async for part in jobs.groups.members(tenant, batch_id):
        dropped = [job for job in part if (left := left - job.state.size - BYTES_A_JOB) < 0]
        await asyncio.gather(*map(jobs.delete, dropped))
        count += len(dropped)
    return count
