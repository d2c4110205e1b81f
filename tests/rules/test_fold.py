from itertools import permutations, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toprank.problem import Problem
from toprank.rules.board import Board, BoardRecord
from toprank.rules.definition import Definition, Tiebreaker
from toprank.rules.fold import check_overflow, fold_history, fold_submission
from toprank.rules.score import MAX_INT64
from toprank.rules.submission import Submission, SubmissionStatus

OPERATORS = ["best", "sum", "latest"]

# Few values, so that equal scores and equal times are common.
submissions = st.builds(
    Submission,
    columns=st.tuples(st.integers(-1, 1), st.sampled_from([0, 0, 0, 1])),
    at=st.integers(1, 4),
    periods=st.just([0]),
    segments=st.sampled_from([None, {"region": "DE"}, {"region": "FR", "mode": "duo"}]),
    metadata=st.sampled_from([b"", b"1", b"2"]),
)
histories = st.lists(submissions, min_size=1, max_size=5)


def build_board(operator, order="desc"):
    definition = Definition(operator=operator, order=order, tiebreakers=[Tiebreaker("time", "asc")])
    return Board(BoardRecord(1, "b", 1, definition, ["all"]))


def build_submission(score, at, **fields):
    return Submission((score, 0), at, fields.pop("periods", [0]), **fields)


def fold_incrementally(board, history):
    standing = None
    for count, submission in enumerate(history, 1):
        standing = fold_submission(board, standing, submission) or fold_history(board, history[:count])[0]
    return standing


def compute_expected_standing(operator, order, history):
    """Compute the columns and the time from the full history, as a reference for the fold."""

    def get_sort_key(submission):
        return submission.columns[0] * (1 if order == "desc" else -1), -submission.columns[1]

    if operator == "best":
        best = max(history, key=lambda row: (get_sort_key(row), -row.at))
        return best.columns, best.at
    if operator == "sum":
        nonzero_times = [row.at for row in history if any(row.columns)]
        totals = tuple(sum(row.columns[index] for row in history) for index in (0, 1))
        return totals, max(nonzero_times, default=min(row.at for row in history))
    newest_first = sorted(history, key=lambda row: (row.at, get_sort_key(row)), reverse=True)
    run = list(takewhile(lambda row: row.columns == newest_first[0].columns, newest_first))
    return run[0].columns, run[-1].at


@pytest.mark.parametrize("order", ["desc", "asc"])
@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=250)
@given(history=histories)
def test_fold_matches_the_reference_in_every_arrival_order(operator, order, history):
    board = build_board(operator, order)
    standing = fold_history(board, history)[0]
    assert (standing.columns, standing.at) == compute_expected_standing(operator, order, history)
    timed_segments = sorted(
        (submission.at, *pair) for submission in history for pair in (submission.segments or {}).items()
    )
    assert (standing.get_segment_values() or {}) == {name: value for _, name, value in timed_segments}
    for permutation in permutations(history):
        assert fold_incrementally(board, permutation) == standing


@pytest.mark.parametrize(("operator", "second_score"), [("best", 5), ("latest", 5), ("sum", 0)])
def test_repeating_a_score_or_adding_zero_keeps_the_standing_time(operator, second_score):
    standing = fold_incrementally(
        build_board(operator), [build_submission(5, 1), build_submission(second_score, 2)]
    )
    assert (standing.columns, standing.at) == ((5, 0), 1)


@pytest.mark.parametrize(("operator", "metadata"), [("best", b"high"), ("sum", b"low"), ("latest", b"")])
def test_metadata_comes_from_the_submission_that_counts(operator, metadata):
    history = [
        build_submission(9, 1, metadata=b"high"),
        build_submission(1, 2, metadata=b"low"),
        build_submission(2, 3),
    ]
    assert fold_incrementally(build_board(operator), history).metadata == metadata


def test_only_accepted_versions_count_and_only_in_their_own_periods():
    history = [
        build_submission(1, 1, periods=[0, 64], earlier_versions=[build_submission(10, 1, periods=[128])]),
        build_submission(100, 2),
        build_submission(1000, 3, status=SubmissionStatus.HELD),
        build_submission(1000, 4, status=SubmissionStatus.VOIDED, periods=[192]),
    ]
    folded = fold_history(build_board("sum"), history)
    assert {period: standing.columns[0] for period, standing in folded.items()} == {0: 101, 64: 1, 128: 10}


def test_sum_that_overflows_64_bits_is_rejected():
    board = build_board("sum")
    check_overflow(
        board,
        0,
        fold_incrementally(
            board, [build_submission(MAX_INT64, 1), build_submission(1, 2), build_submission(-1, 3)]
        ).columns,
    )
    with pytest.raises(Problem, match="'all' would not fit 64 bits"):
        check_overflow(
            board,
            0,
            fold_incrementally(board, [build_submission(MAX_INT64, 1), build_submission(1, 2)]).columns,
        )
