"""A simulated worker, which runs the residency policy or plain LRU on a trace of requests."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass, field

from inferfleet.scheduler.policy.memory.demand import Need, Phase, Pool, Resident, Use, Waiter
from inferfleet.scheduler.policy.memory.residency import MemoryPlan, plan

MOST_LOADS, LOOK_SECONDS, EXIT_SECONDS = 3, 0.02, 0.005


@dataclass(eq=False)
class Model:
    name: str
    size: int
    load_seconds: float
    run_seconds: float = 0.002
    # It waits for this model in the middle of each request.
    calls: str = ""
    # Its requests are streams, which all run at once.
    streams: bool = False
    is_pinned: bool = False
    use: Use = field(default_factory=Use)
    queue: deque = field(default_factory=deque)
    waiting_since: float = 0.0


@dataclass(eq=False)
class Request:
    at: float
    model: str
    parent: "Request | None" = None
    owner: Resident | None = None


def lru(residents, waiters, pools, most_loads, now):
    """Loads in the order of arrival, and evicts the least recently used of the models that have no request."""
    steps = MemoryPlan()
    free = pools["host"].budget - sum(r.sizes["host"] for r in residents)
    coming = sum(r.sizes["host"] for r in residents if r.phase is Phase.LEAVING)
    idle = [r for r in residents if r.phase is Phase.SERVING and not r.is_working]
    idle.sort(key=lambda resident: -resident.use.last_at)
    loading = sum(resident.phase is Phase.LOADING for resident in residents)
    for waiter in sorted(waiters, key=lambda waiter: waiter.since)[: max(0, most_loads - loading)]:
        free -= waiter.sizes["host"]
        if free >= 0:
            steps.load[waiter] = waiter.sizes
        while free + coming < 0 and idle:
            steps.evict.append(idle.pop())
            coming += steps.evict[-1].sizes["host"]
    return steps


class Worker:
    def __init__(self, models, budget, policy=plan, limit=None):
        self.models, self.policy = {model.name: model for model in models}, policy
        self.pool = Pool(budget, budget, limit or budget)
        self.latencies, self.refused, self.loads, self.peak, self.now = [], [], 0, 0, 0.0
        # Each with the requests that it runs.
        self.running, self.closed = {}, []
        self._waiting, self._events, self._numbers, self._looks_at = {}, [], itertools.count(), 0.0

    def run(self, trace, until=1e4):
        """`trace` has each request's time and model. Returns whether all of them ended."""
        for at, name in trace:
            self._at(at, self._arrive, Request(at, name))
        while self._events and self.now < until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            if self._waiting or self.closed:
                self._plan()
            self._serve()
        return len(self.latencies) + len(self.refused) == len(trace)

    def _at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._numbers), action, arguments))

    def _arrive(self, request):
        model = self.models[request.model]
        model.queue.append(request)
        model.use.note(self.now)
        self._wake(model)

    def _wake(self, model):
        is_here = any(r.model == model.name and r.phase is not Phase.LEAVING for r in self.running)
        if model.queue and not is_here and model not in self._waiting:
            self._waiting[model] = self.now

    def _serve(self):
        for resident, running in self.running.items():
            model = self.models[resident.model]
            is_open = resident.phase is Phase.SERVING and resident not in self.closed
            while is_open and model.queue and (model.streams or not running):
                running.append(request := model.queue.popleft())
                request.owner = resident
                if model.calls:
                    resident.calls = {model.calls}
                    self._at(self.now, self._arrive, Request(self.now, model.calls, request))
                else:
                    self._at(self.now + model.run_seconds, self._end, request, resident, self.latencies)

    def _end(self, request, resident, outcomes):
        if resident not in self.running or request.owner is not resident:
            return
        self.running[resident].remove(request)
        request.owner = None
        resident.owes_answer, resident.use.last_at = False, self.now
        self._answer(request, outcomes)
        if resident.phase is Phase.LEAVING and not self.running[resident]:
            self._at(self.now + EXIT_SECONDS, self.running.pop, resident)

    def _answer(self, request, outcomes):
        if not (parent := request.parent):
            outcomes.append(self.now - request.at)
        elif parent.owner:
            self._at(self.now + self.models[parent.model].run_seconds, self._end, parent, parent.owner, outcomes)

    def _loaded(self, resident):
        if resident.phase is Phase.LOADING:
            resident.phase, resident.since = Phase.SERVING, self.now

    def _plan(self):
        for resident, running in self.running.items():
            model = self.models[resident.model]
            has_queue = model.queue and resident.phase is Phase.SERVING and resident not in self.closed
            resident.is_working, resident.is_held = bool(running or has_queue), bool(running) and model.streams
            resident.use.last_at = self.now if running else resident.use.last_at
        waiters = {}
        for model, since in self._waiting.items():
            sizes, need = {"host": model.size}, Need.PINNED if model.is_pinned else Need.LIVE
            deadline = model.queue[0].at + 60
            waiters[
                Waiter(model.name, sizes, sizes, model.load_seconds, since, need, True, len(model.queue), deadline)
            ] = model
        steps = self.policy(list(self.running), list(waiters), {"host": self.pool}, MOST_LOADS, self.now)
        self.closed = steps.close
        for resident in steps.evict + steps.abort:
            self._evict(resident, resident in steps.abort)
        for waiter, sizes in steps.load.items():
            del self._waiting[model := waiters[waiter]]
            resident = Resident(model.name, sizes, model.load_seconds, model.use, self.now, owes_answer=True)
            resident.is_pinned, self.running[resident], self.loads = model.is_pinned, [], self.loads + 1
            self._at(self.now + model.load_seconds, self._loaded, resident)
        for model in map(waiters.get, steps.refuse):
            del self._waiting[model]
            while model.queue:
                self._answer(model.queue.popleft(), self.refused)
        self.peak = max(self.peak, sum(self.models[resident.model].size for resident in self.running))
        if (self._waiting or self.closed) and self._looks_at <= self.now:
            self._looks_at = self.now + LOOK_SECONDS
            self._at(self._looks_at, lambda: None)

    def _evict(self, resident, is_aborted):
        assert not (resident.is_held or resident.is_pinned) and resident.phase is not Phase.LEAVING
        model, running = self.models[resident.model], self.running[resident]
        resident.phase = Phase.LEAVING
        while is_aborted and running:
            model.queue.appendleft(running.pop())
            model.queue[0].owner = None
        if not running:
            self._at(self.now + EXIT_SECONDS, self.running.pop, resident)
        self._wake(model)


def mixed_models(seed, count):
    """Of 10 to 80 units. A load takes 30 ms and 2 ms a unit, and one model in five takes five times that."""
    rng = random.Random(seed)
    sizes = [rng.choice((10, 20, 40, 80)) for _ in range(count)]
    return [Model(str(n), size, (0.03 + size / 500) * rng.choice((1, 1, 1, 1, 5))) for n, size in enumerate(sizes)]


def _poisson(rng, rate, seconds):
    return itertools.takewhile(
        lambda at: at < seconds, itertools.accumulate(rng.expovariate(rate) for _ in itertools.count())
    )


def skewed(seed, count, seconds):
    """Zipf's law with exponent 1, at 12 requests a second."""
    rng, weights = random.Random(seed), [1 / rank for rank in range(1, count + 1)]
    return [(at, str(rng.choices(range(count), weights)[0])) for at in _poisson(rng, 12, seconds)]


def bursty(seed, count, seconds):
    """Each second, on average, a model at random begins to get 20 requests over about five seconds."""
    rng, trace = random.Random(seed), []
    for start in _poisson(rng, 1, seconds):
        name, gaps = str(rng.randrange(count)), [rng.expovariate(4) for _ in range(20)]
        trace += [(start + after, name) for after in itertools.accumulate(gaps)]
    return sorted(trace)


def cyclic(_seed, count, seconds):
    """A third of the models in turn, at 8 requests a second."""
    return [(n / 8, str(n % (count // 3))) for n in range(8 * seconds)]
