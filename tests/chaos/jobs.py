"""A run of jobs and OpenAI batches, beside live callers."""

import asyncio
import contextlib
import random
import time
from collections import Counter, defaultdict

import openai

from chaos import checker
from chaos.callers import Callers
from chaos.fleet import FAULTS, TENANTS, Fleet, shuffled_rounds
from chaos.job_callers import PATIENCE_SECONDS, JobCallers
from chaos.report import costs_of_faults
from inferfleet.runtime.jobs.blobs import ABANDONED_SECONDS
from support.batch_files import embedding_lines, outcome_of, start_batch
from support.jobs import job_streams
from support.models import X_TO_Y, python_model
from support.waiting import until

JOB_FAULTS = [*FAULTS, "kill gateway", "kill everything"]
_LIVE_TIMEOUT_SECONDS, _BATCH_LINES, _BATCH_PAUSE_SECONDS = 60, 500, 15
# Only jobs have ids.
_QUICK = """
    import os, signal, time

    class TritonPythonModel:
        def initialize(self, args):
            self.runs = open(args["model_repository"] + "/../../runs", "ab", buffering=0)

        def execute(self, requests):
            now, xs = time.monotonic(), [request.inputs()[0].as_numpy() for request in requests]
            self.runs.write("".join(f"{r.request_id()} {now}\\n" for r in requests if r.request_id()).encode())
            if any(x.flat[0] < 0 for x in xs):
                os.kill(os.getpid(), signal.SIGKILL)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)]) for x in xs]
"""
_TEXT_TO_VECTOR = """
max_batch_size: 32 dynamic_batching {}
input { name: "text" data_type: TYPE_STRING dims: 1 } output { name: "vector" data_type: TYPE_FP32 dims: 1 }
"""
_EMBEDDER = """
    class TritonPythonModel:
        def execute(self, requests):
            numbers = [np.float32([[int(text)] for text in r.inputs()[0].as_numpy().flat]) for r in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("vector", one)]) for one in numbers]
"""


class JobFleet(Fleet):
    awake = (*Fleet.awake, "embedder")

    def __init__(self, cluster, retention):
        super().__init__(cluster, gateway_flags=("--job-retention", retention))
        # It runs jobs too, and as the oldest gateway it would be a janitor that never dies.
        self.parts["gateway"].append(self.observer)

    def write_models(self, repository):
        super().write_models(repository)
        python_model(repository, "quick", X_TO_Y + "max_batch_size: 32 dynamic_batching {}", _QUICK)
        python_model(repository, "embedder", _TEXT_TO_VECTOR, _EMBEDDER)

    def runs(self):
        """By a job's number, the times at which the model began it."""
        times = defaultdict(list)
        for number, at in map(str.split, (self.cluster.folder / "runs").read_text().splitlines()):
            times[int(number)].append(float(at))
        return times

    def stored(self):
        return [
            (name, state) for name, state in job_streams(self.cluster).items() if state["messages"] or state["bytes"]
        ]


def check_results(jobs, retention):
    """One that was "unseen" may have been removed in good order, before this slow a caller asked for it."""
    for job in jobs:
        is_own = (job.code, job.status, job.got) == (200, "succeeded", job.number + 1)
        if not job.ids:
            yield f"refused: {job}"
        elif len(job.ids) > 1:
            yield f"{'unseen' if job.accepted_at > job.sent_at + retention else 'accepted twice'}: {job}"
        elif job.code == 404:
            yield f"{'unseen' if job.read_at > job.sent_at + retention else 'lost'}: {job}"
        elif not job.status:
            yield f"stuck: {job}"
        elif job.kind == "killer":
            if (job.code, job.status) != (500, "failed") or "died 3 times" not in job.got:
                yield f"wrong: {job}"
        elif not is_own and (job.kind, job.code, job.status) != ("cancelled", 499, "cancelled"):
            yield f"wrong: {job}"


def check_ends(jobs, ends):
    """Every record of a job shows the end that its result has, and there is no job that nobody was told of."""
    for job in jobs:
        for job_id in job.ids:
            if job_id not in ends:
                yield f"unseen: {job} was never listed"
            elif len(seen := ends[job_id]) > 1 or (job.status and {end[0] for end in seen} - {job.status}):
                yield f"ended twice: {job} had {seen}"
    for job_id in ends.keys() - {job_id for job in jobs for job_id in job.ids}:
        yield f"unknown job: {job_id}"


def check_runs(jobs, runs, episodes):
    """A job runs again only if something died under it, and not at all once it was cancelled in the queue."""
    crashes = [at for job in jobs if job.kind == "killer" for at in runs[job.number]]
    harmful = [episode for episode in episodes if episode.fault.split()[1] not in ("scheduler", "redis")]

    def is_explained(start, end):
        return any(start <= at <= end for at in crashes) or any(episode.overlaps(start, end) for episode in harmful)

    for job in jobs:
        if (times := sorted(runs[job.number])) and job.cancelled_unstarted_at:
            yield f"ran though cancelled: {job} at {times}"
        elif len(times) > 1 and not is_explained(job.sent_at, times[-1]):
            yield f"ran again without cause: {job} at {times}"


def run_batch(fleet, number):
    """Returns what is wrong with one batch. The library tries a call again for as long as a fault can last."""
    address, texts = f"http://127.0.0.1:{fleet.ports[number % 2]}/v1", [str(number + n) for n in range(_BATCH_LINES)]
    with openai.OpenAI(base_url=address, api_key=TENANTS[number // 2 % 2], max_retries=12) as client:
        try:
            batch, output, errors = outcome_of(client, start_batch(client, embedding_lines(texts)))
        except (AssertionError, openai.OpenAIError) as error:
            return [f"failed batch: {error!r}"]
    got = [(line["custom_id"], line["response"]["body"]["data"][0]["embedding"]) for line in output]
    is_right = batch.status == "completed" and got == [(text, [int(text)]) for text in texts]
    return [] if is_right else [f"wrong batch: {batch} with the errors {errors[:3]}"]


@contextlib.asynccontextmanager
async def running_batches(fleet, problems_of_each):
    async def run_all():
        while not is_over.is_set():
            problems_of_each.append(await asyncio.to_thread(run_batch, fleet, len(problems_of_each)))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_over.wait(), _BATCH_PAUSE_SECONDS)

    is_over = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        group.create_task(run_all())
        yield
        is_over.set()


async def run(cluster, seed, jobs, rounds, retention, load, faults=JOB_FAULTS):
    """Returns what went wrong, and a report."""
    fleet, dice, batches, started = JobFleet(cluster, retention), random.Random(seed), [], time.monotonic()
    live, callers = Callers(fleet, random.Random(seed), _LIVE_TIMEOUT_SECONDS), JobCallers(fleet, retention, load)
    live.enough = 0
    batching = running_batches(fleet, batches) if load.has_batches else contextlib.nullcontext()
    async with live.calling(ways=["http"]), callers.calling(), batching:
        await until(lambda: callers.jobs and callers.jobs[0].read_at, PATIENCE_SECONDS)
        chosen = shuffled_rounds(faults, dice, rounds, lambda: len(callers.jobs) < jobs)
        episodes = await fleet.storm(chosen, dice, live)
    ended = time.monotonic()
    patience = max(3 * retention, ABANDONED_SECONDS) + PATIENCE_SECONDS
    kept = await asyncio.to_thread(list, checker.check_gone("jobs", fleet.stored, patience))
    emptied, runs = time.monotonic(), fleet.runs()
    problems = [
        *kept,
        *callers.problems,
        *check_results(callers.jobs, retention),
        *check_ends(callers.jobs, callers.ends),
        *check_runs(callers.jobs, runs, episodes),
        *(problem for problems in batches for problem in problems),
        *checker.check_answers(live.outcomes, episodes),
        *checker.check_leaks(fleet, _LIVE_TIMEOUT_SECONDS),
    ]
    made = callers.jobs
    lines = [
        f"{len(made):,} jobs in {ended - started:.0f} s and {len(episodes)} faults",
        f"by their ends {dict(Counter(job.status for job in made))}",
        f"by kind {dict(Counter(job.kind for job in made))}; {callers.resubmissions:,} were submitted again",
        f"{sum(len(times) > 1 for times in runs.values()):,} ran more than once",
        f"{sum(bool(job.cancelled_unstarted_at) for job in made):,} were cancelled in the queue",
        f"the longest took {max(job.read_at - job.sent_at for job in made):.1f} s to be read",
        f"{len(batches)} batches of {_BATCH_LINES} lines, and {len(live.outcomes):,} live requests",
        f"the storage was {'not ' * bool(kept)}empty {emptied - ended:.0f} s after the last end",
        costs_of_faults(live.outcomes, episodes),
    ]
    return problems, "\n".join(lines)
