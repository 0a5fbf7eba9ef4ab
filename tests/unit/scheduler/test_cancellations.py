from inferfleet.scheduler.policy.cancellations import Cancellations


def test_a_cancel_holds_for_its_own_reply_only():
    cancellations = Cancellations()
    cancellations.add("a", now=0)
    assert "a" in cancellations and "b" not in cancellations


def test_old_cancels_are_forgotten_and_those_of_the_last_ten_minutes_kept():
    cancellations = Cancellations()
    for reply, now in [("old", 0), ("recent", 700), ("new", 1300)]:
        cancellations.add(reply, now)
    assert [reply for reply in ("old", "recent", "new") if reply in cancellations] == ["recent", "new"]


def test_a_flood_of_cancels_pushes_out_the_oldest():
    cancellations = Cancellations()
    for number in range(150_000):
        cancellations.add(str(number), now=0)
    assert "0" not in cancellations
    assert all(str(number) in cancellations for number in range(100_000, 150_000))


def test_steady_cancels_hold_steady_memory():
    cancellations = Cancellations()
    for second in range(2000):
        cancellations.add(str(second), now=second)
        assert str(second - 632) not in cancellations and str(max(0, second - 600)) in cancellations
