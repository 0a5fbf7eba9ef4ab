"""The `Prefer` header."""

import pytest

from inferfleet.gateway.grants import KEYLESS
from inferfleet.gateway.http.prefer import Preferences, as_preferred, preferences_in


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("", Preferences()),
        ("respond-async", Preferences(respond_async=True)),
        ("Respond-Async ,WAIT = 10", Preferences(respond_async=True, wait=10)),
        ('background; why="a, respond-async", wait="0"', Preferences(background=True, wait=0)),
        ('note="\\", background", wait=1, wait=2', Preferences(wait=1)),
        ("wait=-1, return=minimal,,", Preferences()),
        ("wait=" + "9" * 5000, Preferences()),
        ('note="open, background', Preferences()),
    ],
)
def test_preferences_are_read_as_the_rfc_says(header, expected):
    assert preferences_in({"prefer": header}) == expected


def test_only_the_background_preference_changes_a_grant():
    assert as_preferred(KEYLESS, {}) is as_preferred(KEYLESS, {"prefer": "respond-async"}) is KEYLESS
    assert as_preferred(KEYLESS, {"prefer": "background"}).is_background
