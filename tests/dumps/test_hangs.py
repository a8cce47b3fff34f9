"""What the logs of a job that was killed say of it."""

import pytest

import simmesh as sm
from simmesh.dumps.hangs import deadlocked, hang, mispairing, stalled
from simmesh.formats.recording import read_recording
from tests.dumps.journals import enter, journals

pytestmark = pytest.mark.one_process


@pytest.fixture
def job(tmp_path):
    writers = journals(tmp_path, 3)
    for journal in writers:
        enter(journal, "broadcast", 1, peer=0)
    yield writers
    for journal in writers:
        journal.close()


def logs(job):
    return read_recording(job[0].path.parent).ranks


def wait_in(journal, op, line, **more):
    enter(journal, op, line, **more)
    journal.log("state", doing="waiting", source=f"train.py:{line}", asleep=True)


def test_a_rank_that_skips_a_call_and_goes_on(job, tmp_path):
    wait_in(job[0], "all_reduce", 20)
    wait_in(job[1], "all_reduce", 20)
    wait_in(job[2], "all_to_all", 5, step=1)
    assert deadlocked(logs(job))
    found = sm.check(tmp_path, tmp_path).first
    assert (found.cause, found.ranks, found.step) == ("collective_mismatch", (2,), 0)
    assert found.source == "train.py:20"
    assert "Rank 2 entered all_to_all of float64 [4] at train.py:5 in step 1" in found.message


def test_a_rank_that_has_ended_never_comes(job):
    wait_in(job[0], "barrier", 20)
    wait_in(job[2], "barrier", 20)
    job[1].log("state", doing="exited")
    assert deadlocked(logs(job))
    assert "Rank 1 never came, having ended the script" in hang(logs(job)).message


def test_a_slow_rank_is_waited_for_and_named_if_the_job_is_killed(job):
    wait_in(job[0], "all_reduce", 20)
    wait_in(job[1], "all_reduce", 20)
    job[2].log("state", doing="idle", source="data.py:3")
    assert not deadlocked(logs(job)) and not stalled(logs(job))
    assert "Rank 2 never came, last seen at data.py:3" in hang(logs(job)).message


def test_waiting_for_a_rank_that_crashed_is_no_hang(job):
    wait_in(job[0], "all_reduce", 20)
    wait_in(job[1], "all_reduce", 20)
    assert hang(logs(job), failed=True) is None
    job[2].log("state", doing="failed")
    assert hang(logs(job)) is None


def test_groups_that_are_entered_in_a_cycle(job):
    for journal, members in zip(job, [(0, 1), (1, 2), (0, 2)], strict=True):
        wait_in(journal, "all_reduce", 20 + journal.rank, members=members)
    assert deadlocked(logs(job))
    assert "never came, waiting in all_reduce" in hang(logs(job)).message


def test_a_chain_of_waits_that_ends_in_a_rank_at_work_is_no_deadlock(job):
    wait_in(job[0], "recv", 20, peer=1)
    wait_in(job[1], "recv", 20, peer=2)
    assert not deadlocked(logs(job))
    wait_in(job[2], "recv", 20, peer=1)
    assert deadlocked(logs(job))


def test_receives_that_are_posted_early_are_no_deadlock_while_a_rank_is_awaited(job):
    for journal in job[:2]:
        enter(journal, "recv", 19, peer=1 - journal.rank)
        wait_in(journal, "all_reduce", 20)
    assert not deadlocked(logs(job))


def test_calls_of_different_sizes(job):
    for journal in job:
        wait_in(journal, "all_reduce", 20, size=4 + (journal.rank == 1))
    assert hang(logs(job)).ranks == (1,)


def test_ranks_that_all_sleep_in_calls_that_are_not_logged(job):
    for journal, line in zip(job, (7, 9, 9), strict=True):
        assert not stalled(logs(job))
        journal.log("state", doing="waiting", source=f"train.py:{line}", asleep=True)
    found = hang(logs(job))
    assert found.ranks == (0,) and "Ranks 1, 2: waiting at train.py:9" in found.message


def test_two_calls_that_one_rank_swaps(job):
    for journal in job:
        for name in "ab" if journal.rank != 1 else "ba":
            enter(journal, "all_reduce", 20, holds=f"grad.{name}")
    found, mixed = mispairing(logs(job))
    assert (found.ranks, mixed) == ((1,), {"grad.a", "grad.b"})


def test_calls_may_pair_from_different_lines(job):
    for journal in job:
        enter(journal, "all_reduce", 20 + journal.rank)
        enter(journal, "broadcast", 30 + journal.rank, step=journal.rank, peer=0)
    assert mispairing(logs(job)) is None and hang(logs(job)) is None
