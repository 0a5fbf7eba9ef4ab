"""Who runs next, where instances share resources."""

import pytest

from inferfleet.scheduler.policy.rate_limit import Claim, RateLimit, Resource, needs_of, parse_limits
from inferfleet.workers.instance.permit import Permit


def needs(device=0, **counts):
    return {Resource(name, device): count for name, count in counts.items()}


class Worker:
    def __init__(self, *limits, calls=None, **claims):
        """An instance's model is the first letter of its name. `calls` gives the models that each model calls."""
        self.policy, self.calls = RateLimit(parse_limits(limits)), calls or {}
        self.claims = {n: Claim(n[0], *c) if type(c) is tuple else Claim(n[0], c) for n, c in claims.items()}
        for claim in self.claims.values():
            self.policy.add(claim)

    def _do(self, action, names):
        for name in names.split():
            action(self.claims[name])
        granted = self.policy.grant(lambda claim: self.calls.get(claim.model, ""))
        return " ".join(name for name, claim in self.claims.items() if claim in granted)

    def ask(self, names):
        return self._do(self.policy.ask, names)

    def release(self, names):
        return self._do(self.policy.release, names)

    def remove(self, names):
        return self._do(self.policy.remove, names)


def test_without_limits_there_is_as_much_as_the_largest_need():
    worker = Worker(a=needs(R=4), b=needs(R=2), c=needs(R=2), d=needs(S=1))
    assert (worker.ask("a b c d"), worker.release("a")) == ("a d", "b c")
    assert (worker.remove("a"), worker.ask("b c"), worker.remove("b")) == ("", "b", "c")


def test_a_resource_is_counted_for_each_device_unless_it_is_global():
    listed = {"resources": [{"name": name, "global": name == "G", "count": 1} for name in "RG"]}
    assert needs_of(listed, 1) == {Resource("R", 1): 1, Resource("G", None): 1}
    worker = Worker("R:1", "R:2:1", a=needs(R=1), b=needs(R=1), c=needs(1, R=1), d=needs(1, R=1))
    assert worker.ask("a b c d") == "a c d"


def test_an_instance_takes_all_that_it_needs_or_nothing_and_is_not_starved():
    worker = Worker(a1=needs(R=1), a2=needs(R=1), b=needs(R=2, S=1))
    assert [worker.ask(name) for name in ("a1", "b", "a2")] == ["a1", "", ""]
    assert (worker.release("a1"), worker.release("b")) == ("b", "a2")


def turns(worker, running, count):
    return [running := worker.ask(running) for _ in range(count)]


def test_turns_go_by_priority_and_idling_earns_none():
    worker = Worker(a=(needs(R=1), 1), b=(needs(R=1), 2), c=needs(S=1))
    assert turns(worker, "a", 50) == ["a"] * 50 and turns(worker, "c", 500) and not worker.ask("b")
    taken = turns(worker, "a", 32)[2:]
    assert (taken.count("a"), taken.count("b")) == (20, 10)


def test_a_model_that_is_called_does_not_wait_for_its_callers():
    one = needs(R=1)
    worker = Worker(calls={"a": "b"}, a1=one, a2=one, b1=one, b2=one, c=one)
    assert [worker.ask(name) for name in ("a1", "c", "a2", "b1", "b2")] == ["a1", "", "", "b1", ""]
    assert (worker.release("b1"), worker.release("b2"), worker.release("a1")) == ("b2", "", "c")


def test_callers_that_share_a_resource_do_not_block_each_others_calls():
    one = needs(R=1)
    worker = Worker("R:2", calls={"a": "x", "b": "y"}, a=one, b=one, x=one, y=one)
    assert (worker.ask("a b"), worker.ask("x"), worker.ask("y"), worker.release("x")) == ("a b", "", "x", "")
    assert worker.release("a") == "y"


@pytest.mark.parametrize(
    ("limits", "wanted", "reason"),
    [
        (["R:4"], needs(R=4), ""),
        (["R:3"], needs(R=4), '"R" is limited to 3 by --rate-limit-resource, and an instance needs 4'),
        (["R:9:1"], needs(R=4), '"R" is limited to 0'),
        (["R:9:1"], needs(None, R=4), ""),
        (["S:9"], needs(R=4), '"R" is limited to 0'),
        ([], needs(None, S=1), '"S" is present as both global and device-specific'),
        ([], needs(None, R=1) | needs(R=1), '"R" is present as both'),
    ],
)
def test_a_model_that_could_never_run_is_refused(limits, wanted, reason):
    refusal = Worker(*limits, a=needs(S=1)).policy.refusal("m", [wanted])
    assert reason in refusal and bool(reason) == bool(refusal)


@pytest.mark.parametrize("texts", [["R"], ["R:-1"], [":1"], ["R:1:gpu"], ["R:1:2:3"], ["R:1", "R:2"]])
def test_a_limit_that_cannot_be_read_is_named(texts):
    with pytest.raises(ValueError, match=texts[-1]):
        parse_limits(texts)


def test_a_permit_covers_one_batch_and_ignores_a_grant_that_it_no_longer_wants():
    told = []
    permit = Permit(lambda message: told.append(message["wants_turn"]), lambda: None)

    def step(has_work, is_running=False):
        starts = has_work and permit.ask()
        permit.end_step(starts or is_running)
        return starts

    assert not any([step(True), step(True), step(False), step(True)]) and told == [1, 0, 2]
    permit.hear_grant(1)
    assert not step(True)
    permit.hear_grant(2)
    assert [step(True), step(True, is_running=True), step(True), step(False)] == [True, False, False, False]
    assert told == [1, 0, 2, 3, 0]
