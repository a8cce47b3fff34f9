import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import simmesh as sm
from simmesh.testing import meshes
from tests.support import golden

EXAMPLES = golden("paddle_moe.json")["documented_examples"]["cases"]


@pytest.mark.parametrize("case", [case for case in EXAMPLES if case["op"].startswith("global")])
def test_paddles_documented_examples(case):
    arguments = (dict(enumerate(case[name])) for name in ("x", "local_count", "global_count"))
    output = getattr(sm.moe, case["op"])(*arguments)
    assert [rows.tolist() for rows in output.values()] == case["output"]


@given(meshes(max_ndim=1), st.integers(1, 3), st.data())
def test_rows_arrive_by_expert_then_sender_and_each_op_is_the_others_gradient(mesh, n_local, data):
    shape, ranks = (mesh.size, mesh.size, n_local), mesh.ranks
    counts = data.draw(hnp.arrays(np.int64, shape, elements=st.integers(0, 3)))
    rows = [(i, j, e, n) for (i, j, e), count in np.ndenumerate(counts) for n in range(count)]
    at_experts = sorted(rows, key=lambda row: (row[2], row[0]))

    def held(rows, column):
        return {
            r: np.reshape([x for x in rows if x[column] == p], (-1, 4)) * 1.0
            for p, r in enumerate(ranks)
        }

    local = {rank: counts[p].ravel() for p, rank in enumerate(ranks)}
    arriving = {rank: counts[:, p].ravel() for p, rank in enumerate(ranks)}
    home, away = held(rows, 0), held(at_experts, 1)
    for op, before, after in (
        (sm.moe.global_scatter, home, away),
        (sm.moe.global_gather, away, home),
    ):
        x = {rank: sm.to_tensor(array, requires_grad=True) for rank, array in before.items()}
        with sm.trace() as log:
            y = op(x, local, arriving, mesh)
        assert log.bytes == 32 * sum(i != j for i, j, _, _ in rows)
        sum((y[rank] * after[rank]).sum() for rank in ranks).backward()
        for rank in ranks:
            np.testing.assert_array_equal(y[rank].numpy(), after[rank])
            np.testing.assert_array_equal(x[rank].grad.numpy(), before[rank])


@pytest.mark.parametrize(
    ("message", "rows", "local", "arriving"),
    [
        (
            r"local_count\[1\] of rank 0 is 1, but global_count\[0\] of rank 1 is 2",
            2,
            [1, 1],
            [2, 1],
        ),
        ("x of rank 1 has 3 rows, but its local_count sums to 2", 3, [1, 1], [1, 1]),
        (r"local_count\[1\] is -1", 2, [1, -1], [1, 1]),
        ("same number of experts", 2, [1, 1, 0], [1, 1]),
    ],
)
def test_counts_that_disagree_are_refused(message, rows, local, arriving):
    x = {0: np.ones((2, 1)), 1: np.ones((rows, 1))}
    with pytest.raises(ValueError, match=message):
        sm.moe.global_scatter(x, {0: [1, 1], 1: local}, {0: [1, 1], 1: arriving})
