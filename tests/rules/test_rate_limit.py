"""Rate limiting when scores that were queued in Kafka arrive out of order."""

import pytest

from toprank.problem import Problem
from toprank.rules.rate_limit import RateLimitState
from toprank.rules.times import SECOND


def build_state(*seconds):
    state = RateLimitState()
    for second in seconds:
        state.record_request(second * SECOND)
    return state


def test_delayed_score_does_not_reset_the_current_count():
    with pytest.raises(Problem, match="limit is 2") as raised:
        build_state(1000, 1001, 400).check_rate(1002 * SECOND, 2, "a minute")
    assert raised.value.retry_after_seconds == 59


def test_delayed_score_is_rejected_only_if_some_minute_exceeds_the_limit():
    state = build_state(1100, 1000)
    state.check_rate(1050 * SECOND, 2, "a minute")
    state.record_request(1050 * SECOND)
    with pytest.raises(Problem):
        state.check_rate(1070 * SECOND, 2, "a minute")


@pytest.mark.parametrize("seconds", [range(2000), range(2000, 0, -1)], ids=["in order", "reversed"])
def test_the_counts_are_bounded(seconds):
    assert len(build_state(*seconds).counts_by_second) <= 200
