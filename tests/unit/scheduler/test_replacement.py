"""When an instance's process is replaced, and how long it may take to load."""

import errno
import os
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.scheduler.policy.replacement import FailureStreak, wait_after_replacing
from inferfleet.schemas.config.pbtxt import parse_config
from inferfleet.schemas.errors import Code, InferenceError
from inferfleet.workers.instance.monitoring.exhaustion import is_exhaustion
from inferfleet.workers.model.outcomes import raised
from inferfleet.workers.supervisor.health import TimeLimits
from support.models import parameters

SIZES, GAPS = st.integers(0, 1000), st.floats(0, 100)


@given(st.lists(st.lists(st.tuples(GAPS, SIZES, st.booleans()), max_size=2)))
def test_failures_between_successes_replace_nothing(runs):
    streak, now = FailureStreak(), 0
    for failures in runs:
        streak.note_success(1000)
        for gap, size, has_run_out in failures:
            streak.note_failure(now := now + gap, size, is_exhaustion=has_run_out)
            assert not streak.reason_to_replace(now)


@given(SIZES, SIZES)
def test_running_out_counts_at_once_only_for_sizes_that_were_served(served, failing):
    streak = FailureStreak()
    streak.note_success(served), streak.note_success(0)
    for _ in range(100):
        streak.note_failure(0, failing, is_exhaustion=True)
    assert bool(streak.reason_to_replace(0)) == (failing <= served)


@given(st.lists(GAPS, max_size=40))
def test_other_failures_have_to_be_both_many_and_lasting(gaps):
    streak, now = FailureStreak(), 0
    for count, gap in enumerate([0, *gaps], 1):
        streak.note_failure(now := now + gap, 1, is_exhaustion=False)
        assert bool(streak.reason_to_replace(now)) == (count >= 10 and now >= 5)


@given(st.floats(0, 10_000))
def test_replacements_that_do_not_help_take_a_tenth_of_the_time_at_most(load_seconds):
    assert wait_after_replacing(load_seconds) >= max(30, 10 * load_seconds)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError("Unable to allocate 4.77 MiB for an array"),
        RuntimeError("std::bad_alloc"),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("can't start new thread"),
        *(OSError(number, os.strerror(number)) for number in (errno.EMFILE, errno.ENOMEM, errno.EAGAIN)),
    ],
)
def test_running_out_is_known_whether_it_is_raised_or_returned(error):
    assert is_exhaustion(raised("m", error)) and is_exhaustion(InferenceError(Code.INTERNAL, str(error)))
    assert not is_exhaustion(raised("m", ValueError("no such word")))


ENVIRONMENT = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env.tar.gz" } }'
ACCELERATED = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'


@pytest.mark.parametrize(
    ("backend", "rest", "hang_timeout", "limits"),
    [
        ("python", "", 600, (600, 1800)),
        ("python", "", 1, (1, 20)),
        ("python", parameters(hang_microseconds=500_000), 600, (0.5, 1800)),
        ("python", parameters(hang_microseconds=900_000_000), 600, (900, 2700)),
        ("python", parameters(load_microseconds=2_000_000), 600, (600, 2)),
        ("python", ENVIRONMENT, 600, (600, 5400)),
        ("onnxruntime", ACCELERATED, 600, (600, 5400)),
        ("tensorrt", "", 600, (600, 5400)),
        ("", 'platform: "ensemble" ensemble_scheduling {}', 600, (600, inf)),
        ("llm", "", 600, (600, 5400)),
        ("vllm", 'parameters { key: "startup_timeout" value { string_value: "9000" } }', 600, (600, 10800)),
    ],
)
def test_time_limits(backend, rest, hang_timeout, limits):
    config, _ = parse_config(f'backend: "{backend}" {rest}'.encode(), "config.pbtxt")
    assert TimeLimits.of(config, hang_timeout) == limits
