"""Fair shares of one model version's time: which waiting requests should pass older ones, and which to refuse first.

This is start-time fair queuing. A tenant's tag is the model's time that it has had, divided by its weight, and the
lowest tag goes next. The rules:

* A request is charged its tenant's usual cost when it starts. Its real cost replaces that when it is reported.
* The clock is the tag of a tenant that has had exactly its share. Nobody falls far behind it, and a tenant that had
  nothing waiting starts from it. So time that was not wanted is not saved up.
* Requests are in lines, such as priority levels, and only pass others in their own.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

_LEAST_SECONDS = 1e-5
# What all tenants together can be owed beyond two rounds of their requests, where the order could not be kept.
_MOST_OWED_SECONDS = 0.25
_IDLE_ACCOUNTS = 1024


@dataclass(slots=True)
class _Account:
    weight: float
    # Reported seconds over its weight, and what it has been moved up by to reach the clock.
    used: float
    # Of a request, in seconds. None until one has ended.
    cost: float | None = None
    # Seconds that have been reported for requests that had not ended.
    unsettled: float = 0.0
    # Started, and not reported as ended. It is below 0 where a report has come first.
    running: int = 0
    waiting: int = 0


class _Line:
    def __init__(self) -> None:
        # By number, oldest first: each request's tenant, and each tenant's requests.
        self.order: dict[int, str] = {}
        self.by_tenant: dict[str, dict[int, None]] = {}


class Shares:
    def __init__(self, weight_of: Callable[[str], float], least_seconds: float = _LEAST_SECONDS) -> None:
        """A request costs at least `least_seconds`, whatever is reported."""
        self._least_seconds = least_seconds
        self._weight_of, self._accounts, self._lines = weight_of, dict[str, _Account](), dict[Hashable, _Line]()
        self._clock = self._waiting_weight = 0.0
        self._usual_cost: float | None = None

    def add(self, line: Hashable, number: int, tenant: str) -> None:
        """Notes a waiting request. Numbers grow."""
        account, own = self._account(tenant), self._lines.setdefault(line, _Line())
        if not account.waiting:
            account.used += max(0.0, self._clock - self._tag(account))
            self._waiting_weight += account.weight
        account.waiting += 1
        own.order[number] = tenant
        own.by_tenant.setdefault(tenant, {})[number] = None

    def remove(self, line: Hashable, number: int, *, has_started: bool) -> None:
        """Notes that a request no longer waits. It does nothing for one that did not."""
        if (own := self._lines.get(line)) is None or (tenant := own.order.pop(number, None)) is None:
            return
        account = self._accounts[tenant]
        del own.by_tenant[tenant][number]
        if not own.by_tenant[tenant]:
            del own.by_tenant[tenant]
        if has_started:
            # Instances do not report the work of no tenant, so its estimate stands.
            account.running += bool(tenant)
            account.used += 0.0 if tenant else self._step(tenant)
            self._clock += self._cost(account) / max(self._waiting_weight, account.weight)
        account.waiting -= 1
        if not account.waiting:
            account.running = max(0, account.running)
            self._waiting_weight -= account.weight

    def refund(self, tenant: str) -> None:
        """Notes that a request that counted as started has ended without reaching an instance."""
        if tenant and (account := self._accounts.get(tenant)) and account.running > 0:
            account.running -= 1

    def report(self, tenant: str, seconds: float, ended: int) -> None:
        """Notes what an instance has spent on a tenant since its last report, and how many requests it ended."""
        account = self._account(tenant)
        seconds = max(seconds, ended * self._least_seconds - account.unsettled)
        account.used += seconds / account.weight
        account.unsettled += seconds
        account.running = account.running - ended if account.waiting else max(0, account.running - ended)
        if ended:
            each, account.unsettled = account.unsettled / ended, 0.0
            account.cost, self._usual_cost = _blend(account.cost, each, ended), _blend(self._usual_cost, each, ended)

    def counts(self, apart_from: Hashable = None) -> Counter[str]:
        """How many requests each tenant has waiting, in all lines but one."""
        left_out = Counter({tenant: len(own) for tenant, own in self._line(apart_from).by_tenant.items()})
        return Counter({tenant: account.waiting for tenant, account in self._accounts.items()}) - left_out

    def is_shared(self, line: Hashable) -> bool:
        return len(self._line(line).by_tenant) > 1

    def next_up(self, line: Hashable, count: int, at_once: int = 1) -> list[int]:
        """The `count` requests that should start next, in order. `at_once` is how many may start between two calls."""
        self._settle(at_once)
        tagged = map(self._tagged, self._line(line).by_tenant.items())
        return [number for _, number in islice(heapq.merge(*tagged), count)]

    def _are_in_order(self, line: Hashable) -> bool:
        """Whether each of a line's tenants has one request waiting, and none is owed more than an older one."""
        own = self._line(line)
        if len(own.order) > len(own.by_tenant):
            return False
        tags = [self._tag(self._accounts[tenant]) for tenant in own.order.values()]
        return tags == sorted(tags)

    def overtakers(self, line: Hashable, count: int, at_once: int = 1) -> list[int]:
        """Those of `next_up` that the line's own order would not start next."""
        if not self.is_shared(line) or self._are_in_order(line):
            return []
        fair = self.next_up(line, count, at_once)
        own, places = self._line(line), {number: place for place, number in enumerate(fair)}
        in_order, last_place = set[int](), -1
        for number in takewhile(places.__contains__, own.order):
            # Small changes of order are not worth a move, except to a tenant that has no other request to wait for.
            if places[number] > last_place or len(own.by_tenant[own.order[number]]) > 1:
                in_order.add(number)
            last_place = max(last_place, places[number])
        return [number for number in fair if number not in in_order]

    def ahead_of(self, line: Hashable, tenant: str) -> int:
        """About how many of a line's requests start before this tenant's newest."""
        by_tenant = self._line(line).by_tenant
        span = (len(by_tenant[tenant]) - 1) * self._step(tenant) if tenant in by_tenant else 0.0
        return sum(min(len(numbers), round(span / self._step(other))) for other, numbers in by_tenant.items())

    def _line(self, line: Hashable) -> _Line:
        return self._lines.get(line) or _Line()

    def _tagged(self, entry: tuple[str, dict[int, None]]) -> Iterator[tuple[float, int]]:
        """A tenant's waiting requests, each with the tag that the tenant would have at its start."""
        tenant, numbers = entry
        tag, step = self._tag(self._accounts[tenant]), self._step(tenant)
        return ((tag + place * step, number) for place, number in enumerate(numbers))

    def _settle(self, at_once: int) -> None:
        """Brings the weights, the clock and the debts up to date."""
        waiting = {tenant: account for tenant, account in self._accounts.items() if account.waiting}
        for tenant, account in waiting.items():
            account.weight = self._weight_of(tenant)
        self._waiting_weight = sum(account.weight for account in waiting.values())
        self._clock = max(self._clock, min(map(self._tag, waiting.values()), default=0.0))
        for tenant, account in waiting.items():
            floor = self._clock - 2 * at_once * self._step(tenant) - _MOST_OWED_SECONDS / self._waiting_weight
            account.used += max(0.0, floor - self._tag(account))

    def _account(self, tenant: str) -> _Account:
        if (account := self._accounts.get(tenant)) is None:
            if len(self._accounts) % _IDLE_ACCOUNTS == 0:
                self._forget_idle()
            account = self._accounts[tenant] = _Account(self._weight_of(tenant), self._clock)
        return account

    def _forget_idle(self) -> None:
        """Keeps the accounts with waiting requests, and of the rest those that are furthest over their share."""
        idle = [(self._tag(account), tenant) for tenant, account in self._accounts.items() if not account.waiting]
        for _, tenant in sorted(idle)[: -_IDLE_ACCOUNTS // 2]:
            del self._accounts[tenant]

    def _cost(self, account: _Account) -> float:
        return max(self._least_seconds, (self._usual_cost or 0.0) if account.cost is None else account.cost)

    def _step(self, tenant: str) -> float:
        account = self._accounts[tenant]
        return self._cost(account) / account.weight

    def _tag(self, account: _Account) -> float:
        return account.used + account.running * self._cost(account) / account.weight


def excess(requests: Iterable[tuple[int, str, float]], amount: float, weight_of: Callable[[str], float]) -> list[int]:
    """The requests to refuse so as to free an amount of room: the newest of whoever has most for its weight.

    Each is given as its number, its tenant and its room, oldest first.
    """
    by_tenant = defaultdict[str, list[tuple[int, float]]](list)
    for number, tenant, room in requests:
        by_tenant[tenant].append((number, room))
    heap = [(-sum(room for _, room in own) / weight_of(name), -own[-1][0], name) for name, own in by_tenant.items()]
    heapq.heapify(heap)
    refused: list[int] = []
    while amount > 0 and heap:
        held, _, tenant = heapq.heappop(heap)
        number, room = (own := by_tenant[tenant]).pop()
        refused.append(number)
        amount -= room
        if own:
            heapq.heappush(heap, (held + room / weight_of(tenant), -own[-1][0], tenant))
    return refused


def _blend(known: float | None, seen: float, count: int) -> float:
    return seen if known is None else known + (seen - known) * min(1.0, count / 8)
