"""NumPy calls on an array x of shape (5, 3, 2), by the axes along which each one works.

A call may communicate only if one of those axes is split. The text is the test's name too.
"""

import numpy as np

IDS = np.array([[[2, 0], [-1, 1], [0, 0], [1, 2]]])
MASK = np.arange(30).reshape(5, 3, 2) % 4 != 1
W = np.arange(-3, 9).reshape(3, 4) / 4

_ALONG = {
    "": """
        np.add(x, 1) - np.multiply(MASK, x) / np.float32(2)
        np.maximum(0, x) + np.power(2, x) + np.square(x) + np.abs(x)
        np.exp(x, dtype=np.float64) + np.sqrt(np.abs(x))
        np.logical_xor(x > 0, np.isfinite(x)) | (MASK > x) | np.logical_not(x)
        np.divmod(x, 3)[1]
        np.multiply.outer(x, W[0])
        np.clip(x, -1, 1)
        np.clip(x, None, W[:, :2])
        x.clip(0, 1000)
        x.round(1)
        np.nan_to_num(x)
        np.where(x > 1, x, 0)
        np.where(MASK, 0.5, x)
        np.tril(x)
        np.triu(x, -1)
        np.real(x) + x.imag + x.conj()
        x.copy()
        np.zeros_like(x) + np.ones_like(x, dtype=np.int8) * x
        np.full_like(x, 2.7) + x
        np.empty_like(x, shape=(2,)) * 0 + x
        np.broadcast_to(x, (2, 5, 3, 2))
        np.broadcast_arrays(x, W[:, None, :1, None])[0]
        np.expand_dims(x, (0, 2))
        np.squeeze(np.expand_dims(x, 1), axis=1)
        np.atleast_3d(x)
        np.transpose(x, (1, 2, 0))
        np.swapaxes(x, axis1=0, axis2=-1)
        np.moveaxis(x, (0, 1), (-1, 0))
        np.rollaxis(x, 2)
        x.mT
        np.stack([x, 2 * x], axis=1)
        np.stack([x, MASK], -1, dtype=np.float64)
        np.einsum("ijk->kij", x)
        np.einsum("...,...", x, x)
        np.roll(x, 3, axis=1)
        np.pad(x, 0)
    """,
    "0": """
        np.vstack([x, MASK])
        np.append(x, x, 0)
        np.flipud(x)
        np.vsplit(x, [2])[1]
        np.array_split(x, 3)[1]
        np.add.reduce(x)
        np.maximum.reduce(x, keepdims=True)
        np.add.accumulate(x)
        np.tile(x, (2, 2, 1, 1))
    """,
    "1": """
        np.sum(x, axis=1, keepdims=True)
        np.sum(x, 1, np.float64, initial=2, where=MASK)
        x.sum(axis=1, dtype=np.int16).astype(np.int64) * 0 + x.sum(1)
        np.mean(x, axis=1)
        np.mean(x, 1, where=MASK)
        np.average(x, 1, [1, 2, 4])
        np.var(x, axis=1, ddof=1)
        x.var(1, keepdims=True, where=MASK)
        np.std(x, 1, correction=1)
        x.std(-2, np.float64)
        np.prod(x, axis=1)
        x.prod(1, keepdims=True, where=MASK, initial=2)
        np.max(x, axis=1)
        np.amin(x, 1, initial=1, where=MASK)
        np.nanmax(x, 1) + np.nansum(x, 1) + np.nanprod(x, 1) + np.nanmean(x, 1)
        np.any(x > 1, axis=1)
        np.all(x, 1, keepdims=True)
        (x > 0).all(1, where=MASK)
        np.count_nonzero(x > 0, axis=1)
        np.argmax(x, axis=1, keepdims=True)
        x.argmin(1)
        np.linalg.norm(x, axis=1)
        np.linalg.norm(x, 1, 1, keepdims=True)
        np.linalg.norm(x, np.inf, 1) - 2 * np.linalg.norm(x, -np.inf, 1)
        np.linalg.norm(x, 3, 1) + np.linalg.norm(x, 0, 1)
        np.cumsum(x, axis=1)
        x.cumsum(1, dtype=np.float64)
        np.cumprod(x, 1)
        np.diff(x, 2, 1, prepend=0)
        np.sort(x, axis=1)
        np.argsort(x, 1, kind="stable")
        x.argsort(axis=1, stable=True)
        np.take_along_axis(x, IDS, axis=1)
        np.take(x, [2, -3, 0], axis=1)
        x.take([[5, -4]], 1, mode="wrap") + x.take([[5, -4]], 1, mode="clip")
        np.delete(x, 1, axis=1)
        np.roll(x, -1, axis=1)
        np.flip(x, 1)
        np.fliplr(x)
        np.repeat(x, 2, axis=1)
        x.repeat([1, 0, 3], 1)
        np.tile(x, (2, 1))
        np.pad(x, ((0, 0), (1, 2), (0, 0)), constant_values=(3, 4))
        np.pad(x, ((0, 0), (4, 1), (0, 0)), mode="edge")
        np.pad(x, ((0, 0), (4, 5), (0, 0)), "symmetric")
        np.pad(x, ((0, 0), (0, 7), (0, 0)), "wrap")
        np.concatenate([x, x], axis=1)
        np.concatenate((MASK, x), 1, dtype=np.float64)
        np.hstack([x, x])
        np.column_stack([x, x])
        np.split(x, 3, axis=1)[2]
        np.hsplit(x, [1, 1])[1]
        np.einsum("ijk,jl->ilk", x, W)
        np.einsum(x, [0, 1, 2], x, [0, 1, 2], [2, 0], optimize=True)
        np.tensordot(x, W, (1, 0))
        np.dot(W.T, x)
        W.T @ x
        np.vecdot(x, x, axis=1)
    """,
    "2": """
        np.sort(x)
        np.dstack([x, x])
        np.dsplit(x, 2)[1]
        np.matmul(x, W[:2])
        x.dot(W[0, :2])
        np.inner(x, W[:, :2])
        np.einsum("...k,lk", x, W[:, :2])
    """,
    "12": """
        np.reshape(x, (5, 6))
        np.linalg.norm(x, axis=(1, 2))
        np.linalg.norm(x, -1, (2, 1)) + np.linalg.matrix_norm(x, ord=np.inf)
        np.diagonal(x, -1, 1, 2)
        x.trace(axis1=1, axis2=2)
        np.einsum("ijj->ij", x[:, 1:])
        np.roll(x, (1, -1), (1, 2))
        np.block([[x, x], [x, MASK]])
    """,
    "012": """
        np.sum(x)
        x.std()
        np.linalg.norm(x)
        np.any(x > 1)
        np.argmin(x)
        np.cumsum(x)
        np.sort(x, axis=None)
        np.flip(x)
        np.roll(x, 7)
        np.repeat(x, 2)
        np.pad(x, (1, 2))
        np.take(x, [29, 0])
        x.flatten("F")
        np.ravel(x)
        np.append(x, [1, 2])
        np.outer(x, W)
        np.vdot(x, x)
        np.diag(x[:, 0, 0], 1)
        np.where(x > 1)[1]
        x.nonzero()[0]
    """,
}
AXES = {
    text.strip(): [int(axis) for axis in axes]
    for axes, lines in _ALONG.items()
    for text in lines.strip().splitlines()
}


def function(text):
    return eval(f"lambda x: {text}")
