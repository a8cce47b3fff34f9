"""The trace is true: with one process a rank, its bytes are those that are handed to MPI."""

import json

import pytest

from tests.support import launch

pytestmark = pytest.mark.one_process

JOB = """
import json
import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
import simmesh as sm

sent, Isend = [], pkl5.Intracomm.Isend

def counting(comm, data, *args):
    sent.append(data.nbytes)
    return Isend(comm, data, *args)

pkl5.Intracomm.Isend = counting
found = {}

def measure(name, work):
    sent.clear()
    with sm.trace() as log:
        work()
    found[name] = [MPI.COMM_WORLD.allreduce(sum(sent)), log.bytes, sorted(log.counts())]

x = np.random.default_rng(0).random((23, 10))
for case in CASES:
    (mesh, source), (other, target) = (side.split(" as ") for side in case.split(" -> "))
    t = sm.shard_tensor(x, mesh, source)
    measure(case, lambda: sm.reshard(t, other, target))

rows = sm.shard_tensor(x, "dp=4", "S0")
w = sm.shard_tensor(np.ones(10), "dp=4", "R", requires_grad=True)
measure("micro-batches", lambda: sm.accumulate_gradients(w, rows, lambda w, x: (x @ w).mean(), 3))
measure("np.median", lambda: np.median(rows, axis=0))

sm.moe.Routing.of = lambda *_: None  # a look, for people: the layer must work without it
for mesh, placements in [("ep=4", "S0"), ("dp=2,ep=2", "S0,S0"), ("ep=2,mp=2", "S0,R")]:
    for gate in (sm.moe.NaiveGate(10, 4, 2), sm.moe.GShardGate(10, 4, 2, capacity=(0.3, 0.3))):
        layer = sm.moe.MoELayer(10, [sm.nn.Linear(10, 6) for _ in range(8)], gate)
        sm.ExpertParallel().apply(layer, mesh)
        tokens = sm.shard_tensor(x, mesh, placements, requires_grad=True)
        measure(f"{type(gate).__name__} on {mesh}", lambda: layer(tokens).sum().backward())
sm.process_index() or print(json.dumps(found))
"""

CASES = {
    "x=4 as S0 -> x=4 as R": ["all_gather"],
    "x=4 as S1/2 -> x=4 as R": ["all_gather"],
    "x=4 as P -> x=4 as R": ["all_reduce"],
    "x=4 as Pmax -> x=4 as R": ["all_reduce"],
    "x=4 as Pavg -> x=4 as R": ["all_reduce"],
    "x=4 as P -> x=4 as S0": ["reduce_scatter"],
    "x=4 as P -> x=4 as S1/3": ["reduce_scatter"],
    "x=4 as S0 -> x=4 as S1": ["all_to_all"],
    "x=4 as S0 -> x=4 as S0/2": ["all_to_all"],
    "x=4 as S0/3 -> x=4 as S0/2": ["all_to_all"],
    "x=4 as R -> x=4 as S0": [],
    "x=2,y=2 as P,R -> x=2,y=2 as R,R": ["all_reduce"],
    "x=2,y=2 as S0,S0 -> x=2,y=2 as S0,S0/2": ["all_to_all"],
    "x=2,y=2 as S0,P -> x=2,y=2 as R,S1": ["all_gather", "reduce_scatter"],
    "x=2 [0,1] as S0 -> x=2 [3,2] as S0": ["send_recv"],
    "x=2 [0,1] as P -> x=2 [1,2] as P": ["send_recv"],
    "x=3 as S0 -> x=2 [3,1] as S1": ["send_recv"],
    "x=2 as R -> x=4 as R": ["send_recv"],
}


@pytest.fixture(scope="module")
def measured():
    done = launch("-c", f"CASES = {list(CASES)}\n{JOB}", processes=4)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_a_reshard_moves_what_is_traced(measured, case):
    moved, traced, kinds = measured[case]
    assert (moved, kinds) == (traced, CASES[case])


@pytest.mark.parametrize("mesh", ["ep=4", "dp=2,ep=2", "ep=2,mp=2"])
@pytest.mark.parametrize("gate", ["NaiveGate", "GShardGate"])
def test_an_moe_layer_moves_what_is_traced(measured, gate, mesh):
    moved, traced, kinds = measured[f"{gate} on {mesh}"]
    assert moved == traced and "all_to_all" in kinds


@pytest.mark.parametrize(
    ("job", "kind"), [("micro-batches", "send_recv"), ("np.median", "all_gather")]
)
def test_other_moves_are_traced(measured, job, kind):
    moved, traced, kinds = measured[job]
    assert moved == traced and kind in kinds
