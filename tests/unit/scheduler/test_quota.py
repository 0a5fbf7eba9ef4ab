"""A key's limits across gateways, and what keeps one tenant's flood from another's requests in a gateway."""

import contextlib
import random

import pytest

from inferfleet.gateway.admission import Admission
from inferfleet.gateway.budget import Budget, Claim
from inferfleet.runtime.telemetry.stats import ModelStats
from inferfleet.scheduler.policy.admission import Supply
from inferfleet.scheduler.policy.quota import LAPSE_SECONDS, Quota, QuotaReport
from inferfleet.schemas.config.queue_policy import Limits, QueuePolicy
from inferfleet.schemas.errors import Code, InferenceError, QuotaExceeded


def admits(quota, now):
    if quota.refusal(now):
        return False
    quota.start(now)
    return True


@pytest.mark.parametrize(("rate", "burst"), [(10, 10), (2.5, 2), (0.1, 1)])
def test_a_rate_allows_a_seconds_requests_at_once_and_says_when_to_come_back(rate, burst):
    quota = Quota(0, rate, 0)
    assert sum(admits(quota, 100) for _ in range(50)) == burst
    wait = quota.refusal(100).retry_after
    assert not admits(quota, 100 + 0.9 * wait) and admits(quota, 100 + wait)


@pytest.mark.parametrize("gateways", [1, 2, 5])
@pytest.mark.parametrize("rate", [0.5, 20, 300])
def test_a_flood_through_any_number_of_gateways_gets_the_rate(gateways, rate):
    chance, quotas, admitted = random.Random(0), [Quota(0, rate, 0) for _ in range(gateways)], 0
    for tick in range(20_000):
        admitted += admits(chance.choice(quotas), now := tick / 1000)
        # Each reports every 20 ms, at a moment of its own.
        if (sender := tick % 20) < gateways:
            report = quotas[sender].report()
            for quota in quotas[:sender] + quotas[sender + 1 :]:
                quota.hear(str(sender), report, now)
    assert 20 * rate <= admitted <= 20 * rate + gateways * max(1, rate)


def test_others_requests_count_until_they_end_or_their_gateway_falls_silent():
    quota = Quota(3, 0, 0)
    quota.hear("a", QuotaReport(1, 1), 0)
    quota.hear("b", QuotaReport(1, 1), 0)
    assert [admits(quota, 0), admits(quota, 0)] == [True, False]
    quota.hear("a", QuotaReport(0, 0), 1)
    assert [admits(quota, 1), admits(quota, 1), admits(quota, LAPSE_SECONDS)] == [True, False, True]


def test_an_end_is_told_at_once_only_where_the_old_count_could_refuse_a_request():
    for limit, is_reported, is_urgent in (1, True, True), (1, False, False), (100, True, False), (0, True, False):
        (quota := Quota(limit, 5, 0)).start(0)
        if is_reported:
            quota.report()
        assert quota.end(0) is is_urgent


def test_requests_that_cannot_be_refused_leave_a_bounded_debt_and_then_nothing():
    quota = Quota(0, 1, 0)
    for _ in range(1000):
        quota.start(0)
        quota.end(0)
    assert quota.refusal(0).retry_after == 11 and not quota.is_idle(11)
    assert quota.report() == (0, 1000) and quota.is_idle(11)


def test_a_tenant_is_refused_only_for_its_own_requests():
    admission, terms = Admission("m"), (0, Limits(0.25), QueuePolicy(max_size=10))
    admission.supply, admission.own[0] = Supply(100, 1), 50
    admission.count("loud", 0, 50)
    admission.hear_lengths({0: 500})
    admission.check(*terms, "quiet")
    for tenant in "loud", "":
        with pytest.raises(InferenceError):
            admission.check(*terms, tenant)
    admission.count("loud", 0, -50)
    admission.check(*terms, "loud")
    assert not admission._by_tenant


def flood(budget, model, tenant):
    claims = []
    with contextlib.suppress(InferenceError):
        while True:
            budget.grow(claim := Claim(model, tenant), 1)
            claims.append(claim)
    return claims


def test_a_tenants_flood_of_every_model_leaves_others_memory_for_the_same_models():
    budget = Budget(1000)
    floods = [flood(budget, model, "loud") for model in "abcd"] + [flood(budget, "a", "quiet")]
    assert list(map(len, floods)) == [500, 250, 1, 1, 124]
    # Each tenant's first request would otherwise be a way past the whole budget.
    with pytest.raises(InferenceError):
        budget.grow(Claim("a", "third"), 200)
    for claims in floods:
        for claim in claims:
            budget.release(claim)
    assert not budget._shares and not budget._totals and len(flood(budget, "a", "third")) == 500


def test_a_quotas_refusal_counts_in_its_tenants_usage_and_not_against_the_model():
    stats, tenants = ModelStats(), []
    stats.on_failure = tenants.append
    stats.count_refusal(QuotaExceeded("over", 1), "ann")
    assert (tenants, any(stats.row)) == (["ann"], False)
    stats.count_refusal(InferenceError(Code.RESOURCE_EXHAUSTED, "overloaded"), "ben")
    assert (tenants, any(stats.row)) == (["ann", "ben"], True)
