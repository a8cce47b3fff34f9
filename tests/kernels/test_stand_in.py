"""What CuPy allows and refuses. On a GPU this shows that the stand-in is true to the real one."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

pytestmark = pytest.mark.one_process

# a, b and i are float32, bfloat16 and int64 arrays on the device; h is on the host.
AS_IN_NUMPY = """
a + 1; 2 ** a; np.float32(2) * a; a @ a.T; i // 2; -a; a > 1; np.exp(a); np.add.reduce(a)
a.sum(); a.max(axis=1, keepdims=True); a.argmax(1); i.cumsum(); a.astype('f8'); a.reshape(-1)
a[0, 0]; a[i % 2, i]; a[a > 2]; a[[1, 0]]; a[h > 2]; a[:, : i[2]]; np.take(a, np.arange(2), 1)
np.concatenate([a, a]); np.split(a, [1], 1)[1]; np.where(a > 2, a, 0); np.repeat(i, i)
np.zeros_like(a, shape=(4,)); np.asarray(h, like=a); np.arange(3, like=a); np.bincount(i)
np.argsort(a, kind='stable'); np.array_equal(a, a); pickle.loads(pickle.dumps(a)); copy.deepcopy(a)
b + b; b * 2; np.sqrt(b); b.sum(0); b.max(); b.astype('f4'); b.T.copy(); np.concatenate([b, b])
"""
REFUSED = """
np.asarray(a); h[i % 2]; np.testing.assert_array_equal(a, a); memoryview(a); hash(a); range(i[1])
a + h; h + a; a + np.array(2.0); a + [1, 2, 3]; a @ h.T; np.add(a, 1, out=h); a.__setitem__(0, h[0])
np.concatenate([a, h]); np.where(h > 1, a, 0); np.repeat(i, np.arange(3)); cupy.exp(h)
np.insert(a, 0, 1); np.vecdot(a, a); cupy.errstate; a.flags.writeable; a.setflags(write=False)
a.max(initial=0); np.add(a, 1, where=a > 1); np.argsort(a, stable=True); a.argsort(kind='quicksort')
np.maximum.reduce(a); np.maximum.accumulate(a); np.add.at(a, [0], 1); a.astype('f8', casting='safe')
a.reshape(i[2], -1); np.split(a, i[1:2], 1); np.lexsort((i, i)); np.take_along_axis(a, a.argsort())
a.astype(object); a.astype(ml_dtypes.float8_e4m3fn); b.argsort(); b[None] @ b.T[None]
np.einsum('ij,kj->ik', b, b); np.add.at(b, i % 2, 1); np.add.at(a, (i % 2,), 1)
"""


def expressions(table):
    return [text for line in table.strip().splitlines() for text in line.split("; ")]


def evaluate(expression, module):
    h = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    arrays = {"a": h.copy(), "b": h.astype(ml_dtypes.bfloat16), "i": np.arange(3)}
    names = {name: module.asarray(array) for name, array in arrays.items()}
    modules = {"np": np, "cupy": module, "ml_dtypes": ml_dtypes, "pickle": pickle, "copy": copy}
    return eval(expression, {"h": h, **names, **modules})


@pytest.mark.parametrize("expression", expressions(AS_IN_NUMPY))
def test_allowed(cupy, expression):
    result, expected = evaluate(expression, cupy), np.asarray(evaluate(expression, np))
    assert isinstance(result, cupy.ndarray)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result.get().astype(float), expected.astype(float), rtol=1e-6)


@pytest.mark.parametrize("expression", expressions(REFUSED))
def test_refused(cupy, expression):
    with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError)):
        evaluate(expression, cupy)


def test_bfloat16_differs_from_numpys(cupy):
    assert evaluate("np.where(a > 1, b, b)", cupy).dtype == np.float32
    assert evaluate("b @ b.T", cupy).dtype == ml_dtypes.bfloat16
    assert float(cupy.ones(1000, ml_dtypes.bfloat16).sum()) == 1000  # NumPy sticks at 256


def test_views_share_memory_but_the_host_does_not(cupy):
    host = np.zeros((2, 2))
    array = cupy.asarray(host)
    element, row = array[0, 0], array[1]
    element += 1
    row[...] = 2
    np.add.at(array, cupy.asarray([0, 0]), 1)
    array.get()[:] = 9
    assert array.tolist() == [[3, 2], [2, 2]]
    assert not host.any()
