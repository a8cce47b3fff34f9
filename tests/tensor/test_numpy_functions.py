"""NumPy's functions on tensors: its values and dtypes, their gradients, and what they send."""

import ml_dtypes
import numpy as np
import pytest

import simmesh as sm
from tests.support import calls
from tests.tensor.numpy_cases import AXES, function
from tests.tensor.op_cases import check_op, values

(X,) = values([(5, 3, 2)], np.random.default_rng(0))
# Over 4 ranks every axis is uneven, and has an empty shard.
MESH = sm.ProcessMesh.parse("a=4")

pytestmark = pytest.mark.one_process


def sharded(array=X, placements="S0", **options):
    return sm.shard_tensor(array, MESH, placements, **options)


@pytest.mark.parametrize("text", AXES)
def test_a_call_is_numpys_and_communicates_only_along_its_own_axes(text):
    call = function(text)
    for placement in (sm.Shard(0), sm.Shard(1), sm.Shard(2), sm.Partial()):
        check_op((lambda xp, x: call(x), [X], MESH, [[placement], [sm.Replicate()]]))
    for axis in {0, 1, 2} - set(AXES[text]):
        x = sharded(X, f"S{axis}", requires_grad=True)
        with sm.trace() as log:
            y = call(x)
            if y.requires_grad:
                y.backward(y.detach())
        assert not log.collectives and y.placements[0].is_shard()
    for dtype in ("?", "u1", "f4"):
        array = (X * 3).astype(int).astype(dtype)
        with np.errstate(all="ignore"):
            try:
                expected = np.asarray(call(array))
            except (TypeError, OverflowError):
                continue
            found = call(sharded(array, "S1")).numpy()
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
