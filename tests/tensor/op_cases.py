"""For each op: operand shapes, and one expression that runs on simmesh (`sm`) and NumPy alike."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import simmesh as sm
from simmesh.testing import meshes, placements
from tests.support import distribute, put_together, slope

LENGTH = st.sampled_from([4, 5, 1, 2, 3, 6, 0])
FILLED = st.sampled_from([4, 5, 1, 2, 3, 6])


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _gelu(x, approximate=False):
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf, "d")(x / math.sqrt(2)))


def _topk(x, k, axis):
    order = np.argsort(-x, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in sm.__all__ if hasattr(np, name)},
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    silu=lambda x: x / (1 + np.exp(-x)),
    nn=SimpleNamespace(gelu=_gelu),
    softmax=_softmax,
    topk=_topk,
)


def shapes(least=0, lengths=LENGTH):
    return st.lists(lengths, min_size=least, max_size=3).map(tuple)


def axis_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


@st.composite
def broadcasting(draw, arity):
    full = draw(shapes())

    def operand():
        own = full[draw(st.sampled_from([0, 0, *range(len(full) + 1)])) :]
        return tuple(draw(st.sampled_from([n, n, n, 1])) for n in own)

    return [operand() for _ in range(arity)], {}


@st.composite
def reduction(draw, lengths, several=True):
    shape = draw(shapes(1, lengths))
    axes = hnp.valid_tuple_axes(len(shape)) if several else st.nothing()
    return [shape], {
        "axis": draw(axis_of(shape) | st.none() | axes),
        "keepdims": draw(st.booleans()),
    }


@st.composite
def along_axis(draw):
    shape = draw(shapes(1))
    axis = draw(axis_of(shape))
    return [shape], {"axis": axis, "n": shape[axis] - draw(st.integers(0, shape[axis]))}


@st.composite
def matmul(draw):
    m, k, n, batch = (draw(LENGTH) for _ in range(4))
    left = draw(st.sampled_from([(m, k), (k,), (batch, m, k), (2, 1, m, k)]))
    right = draw(st.sampled_from([(k, n), (batch, k, n), (k,), (1, k, n)]))
    return [left, right], {}


@st.composite
def reshape(draw):
    factors = draw(st.lists(st.sampled_from([2, 3, 4, 1, 5, 2, 0]), max_size=4))

    def grouped():
        cuts = sorted(draw(st.lists(st.integers(0, len(factors)), max_size=2)))
        return tuple(int(np.prod(part)) for part in np.split(np.array(factors, int), cuts))

    return [grouped()], {"shape": grouped()}


@st.composite
def transpose(draw):
    shape = draw(shapes())
    return [shape], {"axes": draw(st.permutations(range(len(shape))) | st.none())}


@st.composite
def joining(draw, uneven):
    shape = draw(shapes(1))
    axis, operands = draw(axis_of(shape)), [list(shape) for _ in range(draw(st.integers(1, 3)))]
    for operand in operands if uneven else []:
        operand[axis] = draw(LENGTH)
    return list(map(tuple, operands)), {"axis": axis}


@st.composite
def sections(draw):
    parts, length = draw(st.integers(2, 3)), draw(FILLED)
    return [(parts * length,)], {"parts": parts}


@st.composite
def basic_index(draw):
    shape = draw(shapes())
    return [shape], {"key": draw(hnp.basic_indices(shape, allow_newaxis=True))}


@st.composite
def array_index(draw):
    shape, key = draw(shapes(1, FILLED)), []
    ids_shape = draw(st.sampled_from([(3,), (2, 2), (), (0,)]))
    for n in shape:
        ids = hnp.arrays(np.int64, ids_shape, elements=st.integers(-n, n - 1))
        key += [None] * draw(st.sampled_from([0, 0, 0, 1]))
        key.append(draw(ids | st.slices(n) | st.integers(-n, n - 1)))
    return [shape], {"key": tuple(key)}


@st.composite
def lookup(draw):
    return [draw(shapes(1, FILLED)), draw(shapes())], {}


@st.composite
def mask(draw):
    shape = draw(shapes())
    return [shape, shape[: len(shape) - draw(st.integers(0, len(shape)))]], {}


@st.composite
def filled_axis(draw):
    shape = draw(shapes(1, FILLED))
    return [shape], {"axis": draw(axis_of(shape))}


@st.composite
def einsum(draw):
    lengths = {letter: draw(LENGTH) for letter in "ijk"}
    terms = draw(st.lists(st.text("ijk", max_size=3), min_size=1, max_size=3))
    used = draw(st.permutations(sorted(set("".join(terms)))))
    result = "".join(used[: draw(st.integers(0, len(used)))])
    operands = [tuple(lengths[letter] for letter in term) for term in terms]
    return operands, {"subscripts": f"{','.join(terms)}->{result}"}


def numpys(names):
    return [getattr(np, name) for name in names.split()]


ANYWHERE = numpys("""
    positive conjugate reciprocal cbrt exp2 expm1 sin cos arctan sinh cosh arcsinh deg2rad radians
    rad2deg degrees fabs floor ceil trunc rint sign round isnan signbit
""")
BELOW_ONE = numpys("log2 log10 log1p tan arcsin arccos arctanh")
OF_TWO = numpys("hypot arctan2 logaddexp logaddexp2 fmax fmin copysign heaviside greater")
REDUCTIONS = numpys("var std prod ptp average nansum nanmean nanmax nanmin")


def _of_one(xp, x):
    unit = abs(x) / 3
    results = [f(x) for f in ANYWHERE] + [f(unit) for f in BELOW_ONE]
    return np.stack([*results, np.arccosh(unit + 1), np.ldexp(x, 2)])


def _of_two(xp, x, y):
    rest = np.fmod(x, y + 2.5001), np.float_power(abs(x), y), np.clip(x, y, 1)
    return np.stack([*(f(x, y) for f in OF_TWO), *rest])


def _reduced(xp, x, axis, keepdims):
    results = [f(x, axis=axis, keepdims=keepdims) for f in (*REDUCTIONS, np.linalg.vector_norm)]
    return np.stack(results + [f(x > 0, axis, keepdims=keepdims) for f in (np.any, np.all)])


def _scanned(xp, x, axis, n):
    order = np.argsort(x, axis)
    picked = np.take_along_axis(x, np.flip(order, axis), axis)
    return np.stack([x.cumsum(axis), x.cumprod(axis), np.sort(x, axis), picked, order])


def _rearranged(xp, x, axis):
    only = np.arange(x.ndim) == axis % x.ndim
    parts = [np.pad(x, np.outer(only, (2, 1)), mode) for mode in ("constant", "reflect")]
    parts += [np.roll(x, 2, axis), np.flip(x, axis), x.repeat(2, axis), np.tile(x, 1 + only)]
    stretched = np.broadcast_to(x.sum(axis, keepdims=True), x.shape)
    return np.concatenate([*parts, np.full_like(x, 3) * stretched], axis)


ONE, TWO = broadcasting(1), broadcasting(2)

OP_CASES = {
    "add": (TWO, lambda xp, x, y: x + y),
    "subtract": (TWO, lambda xp, x, y: x - y),
    "multiply": (TWO, lambda xp, x, y: x * y),
    "divide": (TWO, lambda xp, x, y: x / y),
    "with numbers": (ONE, lambda xp, x: (2 - x) * 3 / 4 + 1 / -x),
    "with arrays": (ONE, lambda xp, x: np.full(x.shape, 2.0) * x - np.float64(3)),
    "power": (TWO, lambda xp, x, y: abs(x) ** y + x**2 + y**3 + 2**x),
    "remainder": (ONE, lambda xp, x: x % 1 + x // 1 + 2 % (x + 2.5)),
    "sqrt": (ONE, lambda xp, x: xp.sqrt(abs(x))),
    "log": (ONE, lambda xp, x: xp.log(abs(x))),
    "exp": (ONE, lambda xp, x: xp.exp(x)),
    "tanh": (ONE, lambda xp, x: xp.tanh(x)),
    "relu": (ONE, lambda xp, x: xp.relu(x)),
    "sigmoid": (ONE, lambda xp, x: xp.sigmoid(x)),
    "silu": (ONE, lambda xp, x: xp.silu(x)),
    "gelu": (ONE, lambda xp, x: xp.nn.gelu(x) + 2 * xp.nn.gelu(x, True)),
    "maximum": (TWO, lambda xp, x, y: xp.maximum(x, y) - 2 * xp.minimum(x, y)),
    "where": (broadcasting(3), lambda xp, c, x, y: xp.where(c > 0, x, y)),
    "logic": (TWO, lambda xp, x, y: ((x < y) & ~(x >= 0) | (x == y)) ^ (y != x)),
    "astype": (ONE, lambda xp, x: x.astype(np.int16)),
    "sum": (reduction(LENGTH), lambda xp, x, **how: x.sum(**how)),
    "mean": (reduction(FILLED), lambda xp, x, **how: x.mean(**how)),
    "max": (reduction(FILLED), lambda xp, x, **how: x.max(**how) - 2 * x.min(**how)),
    "argmax": (reduction(FILLED, several=False), lambda xp, x, **how: (x // 1).argmax(**how)),
    "softmax": (along_axis(), lambda xp, x, axis, n: xp.softmax(x, axis)),
    "topk": (along_axis(), lambda xp, x, axis, n: xp.topk(x, n, axis)[0]),
    "topk ties": (along_axis(), lambda xp, x, axis, n: xp.topk(x // 1, n, axis)[1]),
    "split": (
        along_axis(),
        lambda xp, x, axis, n: xp.concatenate(xp.split(x, [n // 2], axis)[::-1], axis),
    ),
    "squeeze": (along_axis(), lambda xp, x, axis, n: xp.squeeze(xp.expand_dims(x, axis))),
    "nonzero": (along_axis(), lambda xp, x, axis, n: xp.nonzero(x > 0)[axis]),
    "sections": (sections(), lambda xp, x, parts: xp.split(x, parts)[0] * x[-len(x) // parts :]),
    "matmul": (matmul(), lambda xp, x, y: x @ y),
    "reshape": (reshape(), lambda xp, x, shape: x.reshape(shape)),
    "transpose": (transpose(), lambda xp, x, axes: x.transpose(axes)),
    "concatenate": (joining(True), lambda xp, *xs, axis: xp.concatenate(xs, axis)),
    "stack": (joining(False), lambda xp, *xs, axis: xp.stack(xs, axis)),
    "basic index": (basic_index(), lambda xp, x, key: x[key]),
    "array index": (array_index(), lambda xp, x, key: x[key]),
    "lookup": (lookup(), lambda xp, x, at: x[(at * 7).astype(np.int32) % len(x)]),
    "mask": (mask(), lambda xp, x, m: x[m > 0]),
    # NumPy's own functions, a stack of them at a time. The cotangent weighs each differently.
    "ufuncs of one": (ONE, _of_one),
    "ufuncs of two": (TWO, _of_two),
    "shifts": (ONE, lambda xp, x: (x * 64).astype(np.int32) << 2 >> 1),
    "reductions": (reduction(FILLED), _reduced),
    "scans": (along_axis(), _scanned),
    "rearranging": (filled_axis(), _rearranged),
    "einsum": (einsum(), lambda xp, *xs, subscripts: np.einsum(subscripts, *xs)),
}


def values(shapes, rng):
    """Distinct odd multiples of 1/1024 in (-2, 2): clear of kinks, and exact as sums of terms."""
    sizes = [math.prod(shape) for shape in shapes]
    pool = (2 * rng.choice(np.r_[-1024:-128, 128:1024], sum(sizes), replace=False) + 1) / 1024
    return [a.reshape(s) for a, s in zip(np.split(pool, np.cumsum(sizes)), shapes, strict=False)]


@st.composite
def placed(draw, name):
    """An op's case on a mesh, with placements for each operand and for the cotangent."""
    operands, arguments = draw(OP_CASES[name][0])
    mesh, rng = draw(meshes(max_size=6)), np.random.default_rng(draw(st.integers(0, 99)))
    arrays = values(operands, rng)
    expected = np.asarray(OP_CASES[name][1](NUMPY, *arrays, **arguments))
    kinds = draw(st.sampled_from([("sum",), ("sum", "avg", "max", "min", "prod")]))
    layouts = [draw(placements(mesh, a.ndim, kinds)) for a in (*arrays, expected)]
    return name, arrays, mesh, layouts, arguments


def check_op(case, xp=np):
    name, arrays, mesh, layouts, arguments = case
    check_expression(partial(OP_CASES[name][1], **arguments), arrays, mesh, layouts, xp)


def check_expression(expression, arrays, mesh, layouts, xp=np):
    """The result equals NumPy's, and each gradient agrees with finite differences of NumPy's."""
    *layouts, cotangent_layout = layouts
    pairs = enumerate(zip(arrays, layouts, strict=True))
    tensors = [distribute(a, mesh, layout, True, seed, xp) for seed, (a, layout) in pairs]
    result, expected = expression(sm, *tensors), np.asarray(expression(NUMPY, *arrays))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(put_together(result), expected, rtol=1e-10, atol=1e-10)
    assert result.device == tensors[0].device
    assert result.requires_grad == (expected.dtype.kind == "f")
    if not result.requires_grad:
        return
    rng = np.random.default_rng(0)
    cotangent = np.asarray(rng.integers(-64, 64, expected.shape) / 32)
    result.backward(distribute(cotangent, mesh, cotangent_layout))
    for n, tensor in enumerate(tensors):
        direction = rng.normal(size=tensor.shape)
        found = 0 if tensor.grad is None else (put_together(tensor.grad) * direction).sum()
        numeric = slope(
            lambda *xs: (expression(NUMPY, *xs) * cotangent).sum(), arrays, n, direction
        )
        np.testing.assert_allclose(found, numeric, rtol=1e-6, atol=1e-6)
