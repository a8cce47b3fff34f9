"""Whole jobs, launched as users launch them."""

import json
import textwrap

import pytest

from tests.support import launch

pytestmark = pytest.mark.one_process

START = """
import os, sys, time
import numpy as np
import simmesh as sm
t = sm.shard_tensor(np.ones((4, 4)), "x=3", "S0")
me = sm.process_index()
"""


def script(source, processes=3, **environment):
    return launch("-c", START + textwrap.dedent(source), processes=processes, **environment)


def test_verify_prints_the_same_on_any_number_of_processes():
    arguments = ["-m", "simmesh", "verify", "ep", "ep-shared", "moe-gshard", "--json"]
    results = {n: json.loads(launch(*arguments, processes=n).stdout) for n in (None, 3, 4)}
    assert [result["processes"] for result in results.values()] == [1, 3, 4]
    assert (
        results[None]["ok"]
        and results[None]["scenarios"] == results[3]["scenarios"] == results[4]["scenarios"]
    )


def test_large_sums_keep_their_bits_and_mpi_starts_only_under_a_launcher():
    source = """
    import hashlib
    rng, mesh = np.random.default_rng(0), "dp=3,mp=2 [5,0,3,1,4,2]"
    x = sm.shard_tensor(rng.random((300, 700), "f"), mesh, "S0,S1", requires_grad=True)
    y = sm.reshard((x.T @ x).T, mesh, "S1,R")
    (y.sum(0) @ sm.reshard(y, mesh, "R,S0/2")).sum().backward()
    bits = hashlib.sha1(y.numpy().tobytes() + x.grad.numpy().tobytes()).hexdigest()
    me or print(bits, *{"mpi4py", "ml_dtypes", "rich"} & set(sys.modules))
    """
    alone, launched = (script(source, n).stdout.split() for n in (None, 4))
    assert len(alone) == 1 and launched == [*alone, "mpi4py"]


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (
            "assert me != 1, 'oops'\nt.numpy()",
            ["process 1 raised AssertionError: oops", "process 0, 2 is in numpy()"],
        ),
        (
            "me == 2 and sys.exit()\nsm.reshard(t, 'x=3', 'R')",
            ["process 2 has exited", "all_gather over x"],
        ),
        (
            "sm.reshard(t, 'x=3', 'S1' if me else 'R')",
            ["process 0 is in all_gather", "process 1, 2 is in all_to_all"],
        ),
        ("me == 1 and time.sleep(50)\nt.numpy()", ["process 1 has not answered in 1 s"]),
        ("sm.shard_tensor([me], 'x=3', 'R')", ["different data", "seed"]),
        ("t * (1.0 + me)", ["the mesh x=3 got different data"]),
        (
            "pair = sm.shard_tensor(np.ones(2), 'x=2', 'S0')\n"
            "sm.reshard(pair, 'x=2', 'R' if me < 2 else 'S0/2')\nt.numpy()",
            ["process 0, 1 is in all_gather", "process 2 is in all_to_all"],
        ),
        (
            "meshes = ['x=2 [0,1]', 'x=2 [1,2]', 'x=2 [2,0]']\n"
            "pairs = [sm.shard_tensor(np.ones(2), mesh, 'S0') for mesh in meshes]\n"
            "sm.unshard_dtensor(pairs[me])",
            [f"process {p} is in all_gather" for p in range(3)],
        ),
        ("sm.seed(me)\nsm.optim.SGD(1, sm.nn.Linear(2, 2).parameters())", ["different data"]),
    ],
    ids=[
        "raises",
        "leaves",
        "another collective",
        "stuck",
        "unseeded data",
        "another operand",
        "a bystander differs",
        "a ring of waits",
        "unseeded weights",
    ],
)
def test_nothing_hangs(source, messages):
    done = script(source, SIMMESH_TIMEOUT="1" if "sleep" in source else "30")
    assert done.returncode not in (0, 124)
    assert all(message in done.stderr for message in messages), done.stderr


def test_a_collective_does_not_wait_for_a_process_that_takes_no_part(tmp_path):
    source = f"""
    from pathlib import Path
    pair, flag = sm.shard_tensor(np.arange(2), "x=2", "S0"), Path({str(tmp_path)!r}, "done")
    while me == 2 and not flag.exists():
        time.sleep(0.01)
    whole = sm.reshard(pair, "x=2", "R")
    flag.touch()
    assert whole.numpy().tolist() == [0, 1]
    """
    done = script(source, SIMMESH_TIMEOUT="20")
    assert done.returncode == 0, done.stderr


def test_children_are_jobs_of_their_own_and_a_users_receive_gets_the_users_message():
    source = """
    import multiprocessing, subprocess
    from mpi4py import MPI

    request = MPI.COMM_WORLD.irecv(source=1 - me)
    if me == 0:
        child = "import simmesh as sm; print(sm.process_count())"
        assert subprocess.check_output([sys.executable, "-c", child]) == b"1\\n"
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(sm.process_count) == 1
    assert t.sum().item() == 16
    MPI.COMM_WORLD.send("mine", 1 - me)
    assert request.wait() == "mine"
    """
    done = script(source, processes=2)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ({"PMIX_RANK": "1"}, True),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, False),  # a batch script is one process
    ],
)
def test_several_processes_never_run_as_jobs_of_one(variables, joins):
    """No MPI job stands behind these variables, so an attempt to join one must fail."""
    done = launch("-c", "import simmesh as sm; print(sm.process_count())", **variables)
    assert (done.returncode != 0, done.stdout) == (joins, "" if joins else "1\n")


def test_a_process_that_fails_before_mpi_starts_ends_the_job():
    early = "assert sm.comm.launcher.launched_rank() == 0, 'early'"
    source = f"import simmesh as sm\n{early}\nsm.to_tensor(1)"
    done = launch("-c", source, processes=2)
    assert done.returncode not in (0, 124) and "early" in done.stderr


def test_a_launcher_of_another_mpi_is_reported():
    done = launch("-m", "simmesh", "verify", OMPI_COMM_WORLD_SIZE="4")
    assert done.returncode == 2 and "launcher and library do not match" in done.stderr


def test_a_scenario_that_raises_on_one_process_is_one_message(tmp_path):
    source = textwrap.dedent("""
        import simmesh as sm
        MESH = "x=2"
        def build(mesh):
            1 / (1 - sm.process_index())
            sm.shard_tensor(1, mesh, "R")
    """)
    (tmp_path / "job.py").write_text(source)
    done = launch("-m", "simmesh", "verify", tmp_path / "job.py", processes=2)
    ours = done.stderr.partition("-" * 40)[0]  # Open MPI adds a boxed note on the exit status
    assert (done.returncode, ours.count("\n")) == (2, 1)
    assert "ZeroDivisionError" in done.stderr and "process 1" in done.stderr


USERS_TESTS = """
import random, numpy as np, pytest
from hypothesis import assume, given, note, settings, target, strategies as st
import simmesh as sm

settings.register_profile("few", max_examples=20, derandomize=True, database=None)
settings.load_profile("few")

def total(n):
    return sm.shard_tensor(np.arange(n), "x=3", "S0").sum().item()

@given(st.integers(0, 99))
def test_shrinks(n):
    assert sm.process_index() != 2 or n < 41, "only here"
    total(n)

def test_plain():
    assert sm.process_index() != 1, "a plain one"

@pytest.fixture
def broken():
    assert sm.process_index() != 1, "in a fixture"

def test_fixture(broken):
    total(3)

@pytest.mark.parametrize("word", {"a", "b", "c"})
@given(data=st.data())
def test_goes_on(word, data):
    n = data.draw(st.integers(0, 9))
    note(n)
    assume(n != 3 or sm.process_index() != 1)
    assert total(n) == sum(range(n))

@pytest.mark.parametrize("case", list({(a, b, None) for a in "xyz" for b in "uv"}))
def test_a_set_and_the_global_generators(case):
    sm.shard_tensor([ord(case[0]), ord(case[1]), random.random(), np.random.rand()], "x=3", "R")

@given(st.tuples(st.randoms(), st.data()), st.random_module())
def test_live_draws(live, _):
    n = live[0].randint(0, 9) + live[1].draw(st.randoms()).randint(0, 9)
    target(n)
    sm.shard_tensor([n, np.random.rand()], "x=3", "R")
"""


def test_the_plugin_shrinks_reports_once_and_goes_on(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    arguments = ["-m", "pytest", "-p", "simmesh.testing.plugin", "-q", "--color=no"]
    done = launch(*arguments, processes=3, cwd=tmp_path)
    assert done.returncode == 1 and done.stdout.count("2 failed, 10 passed, 1 error") == 1
    for evidence in (
        "n=41",
        "process 2",
        "only here",
        "Failed on process 1",
        "a plain one",
        "in a fixture",
    ):
        assert evidence in done.stdout
    done = launch(*arguments, "-x", "-k", "plain or goes_on", processes=2, cwd=tmp_path)
    assert done.returncode == 1 and "1 failed, 9 deselected" in done.stdout
