import random

import pytest

from poiformer.state.timers import TimerQueue


@pytest.mark.parametrize("registration_count", [0, 3, 50, 5000])
def test_each_user_expires_once_at_minimum_deadline(registration_count, tmp_path):
    rng = random.Random(registration_count)
    timers = TimerQueue(tmp_path / "timers")
    min_deadlines_ms = {}
    for now_ms in (10, 50, 99):
        for _ in range(registration_count):
            user_id = f"'é{rng.randrange(registration_count)}"
            deadline_ms = rng.randrange(100)
            timers.register_timer(user_id, deadline_ms)
            min_deadlines_ms[user_id] = min(deadline_ms, min_deadlines_ms.get(user_id, deadline_ms))
        expected_timers = sorted(
            (deadline_ms, user_id) for user_id, deadline_ms in min_deadlines_ms.items() if deadline_ms <= now_ms
        )
        assert timers.has_expired_timers(now_ms) == bool(expected_timers)
        expired_timers = []
        while user_ids := timers.pop_expired_keys(now_ms, max_count=7):
            assert len(user_ids) <= 7
            expired_timers += [(min_deadlines_ms.pop(user_id), user_id) for user_id in user_ids]
        assert expired_timers == expected_timers
        assert not timers.has_expired_timers(now_ms)
    assert not min_deadlines_ms


def test_queue_replaces_corrupt_file_and_starts_empty(tmp_path):
    (tmp_path / "timers").write_bytes(b"a truncated database page")
    timers = TimerQueue(tmp_path / "timers")
    timers.register_timer("ann", 5)
    assert timers.pop_expired_keys(2**62, 10) == ["ann"]
