import pytest

from inferfleet.scheduler.policy.orphans import Detector, Reading, checks_plain_producers, settle_seconds
from inferfleet.schemas.errors import ConfigError


def alarms(reading_at, seconds=50):
    """The seconds at which it fires, with a reading each second."""
    detector = Detector(settle=20)
    return [now for now in range(seconds) if detector.is_suspicious(reading_at(now), now)]


def generating(now, **changes):
    return Reading(running=2, waiting=0, kv_use=0.1 + now / 100, prompt_tokens=7, generated_tokens=now)._replace(
        **changes
    )


@pytest.mark.parametrize(
    "kv_use",
    [lambda now: now / 100, lambda now: 0.3, lambda now: 0.3 + now % 2 / 100, lambda now: None],
    ids=["climbing", "flat", "a window's sawtooth", "unknown"],
)
def test_it_fires_after_each_settle_time_of_nothing_but_generating(kv_use):
    assert alarms(lambda now: generating(now, kv_use=kv_use(now))) == [20, 40]


@pytest.mark.parametrize(
    "change",
    [
        lambda now: {"prompt_tokens": 7 if now < 15 else 9},
        lambda now: {"prompt_tokens": 7 if now < 15 else 0},
        lambda now: {"waiting": int(now == 15)},
        lambda now: {"running": 1, "kv_use": now / 200} if now >= 15 else {},
        lambda now: {"running": 2 if now < 15 else 1, "kv_use": None},
        lambda now: {"running": int(now >= 15)},
    ],
    ids=["a prompt", "a restart", "one waits", "one ends", "one ends, with KV use unknown", "idle until then"],
)
def test_a_sign_of_serving_starts_the_settle_time_again(change):
    assert alarms(lambda now: generating(now, **change(now))) == [35]


def test_a_busy_engine_and_an_idle_one_never_fire():
    assert alarms(lambda now: generating(now, prompt_tokens=now // 10)) == []
    assert alarms(lambda now: Reading(0, 0, 0.0, 7, 9)) == []


def test_without_new_tokens_it_fires_unless_it_is_known_that_no_block_is_held():
    assert alarms(lambda now: Reading(1, 0, 0.5, 7, 9)) == [20, 40]
    assert alarms(lambda now: Reading(1, 0, None, 7, 9)) == [20, 40]
    assert alarms(lambda now: Reading(1, 0, 0.0, 7, 9)) == []


def config(**parameters):
    return {"parameters": {name: {"string_value": value} for name, value in parameters.items()}}


def test_the_settings_and_their_defaults():
    assert (settle_seconds(config()), checks_plain_producers(config())) == (20, True)
    assert settle_seconds(config(orphan_settle_seconds="0.5")) == 0.5
    assert not checks_plain_producers(config(check_plain_producers="False"))


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_setting_is_refused_by_name(text):
    with pytest.raises(ConfigError, match="orphan_settle_seconds"):
        settle_seconds(config(orphan_settle_seconds=text))
    with pytest.raises(ConfigError, match="check_plain_producers"):
        checks_plain_producers(config(check_plain_producers=text))
